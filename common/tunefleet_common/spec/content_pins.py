"""Pins a model's folder or an installed module, which have no Hub revision, by a checksum of their files."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import ModelSpec
from tunefleet_common.spec.strict import digest
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.source_files import sources_of

_PREFIX = "files-"
_TOKENIZER_FILES = (
    "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*", "*.model",
    "*.tiktoken", "tokenization_*.py",
)  # fmt: skip
_MODEL_FILES = (
    "*.safetensors", "*.gguf", "*_model*.bin", "*.index.json", "config.json", "adapter_config.json",
    "generation_config.json", "modeling_*.py", "configuration_*.py",
)  # fmt: skip
_LARGE = 1 << 20
"""From this size on, a file's checksum is cached for as long as its inode, size and times stay the same."""
_READERS = 8


def is_content_pin(revision: object) -> bool:
    return isinstance(revision, str) and revision.startswith(_PREFIX)


def subfolders_of(model: ModelSpec) -> list[str]:
    """The subfolders from which Transformers is told to load the weights or the tokenizer."""
    return [str(options["subfolder"]) for options in (model.kwargs, model.tokenizer_kwargs) if options.get("subfolder")]


def module_pin(module: str) -> str | None:
    """A checksum of the module's source files. None if this process cannot find the source."""
    try:
        sources = {name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for name, path in sources_of(module).items()}
    except (InputError, OSError, ValueError):  # Importing the module will report the error.
        return None
    return _PREFIX + digest(sources) if sources else None


class FolderPins:
    """Computes the pins of folders. `on_progress` is called periodically while a large file is read."""

    def __init__(self, cache_dir: Path, on_progress: Callable[[], None] = lambda: None) -> None:
        self._cache, self._on_progress = cache_dir / "checksums", on_progress

    def pin(self, folder: Path, only_tokenizer: bool = False, subfolders: Iterable[str] = ()) -> str | None:
        """A checksum of the folder's model files, or None if there are none. A README or a log does not count."""
        patterns = _TOKENIZER_FILES if only_tokenizer else (*_TOKENIZER_FILES, *_MODEL_FILES)
        files = {
            Path(subfolder, path.name).as_posix(): path
            for subfolder in ("", *subfolders)
            if not subfolder or (folder / subfolder).is_dir()
            for path in (folder / subfolder).iterdir()
            if any(map(path.match, patterns)) and path.is_file()
        }
        checksums = {name: self._known_checksum(path) for name, path in files.items()}
        if unread := [name for name in files if checksums[name] is None]:
            with ThreadPoolExecutor(_READERS) as readers:
                checksums.update(zip(unread, readers.map(self._read, [files[name] for name in unread]), strict=True))
        return _PREFIX + digest(checksums) if files else None

    def changed(self, model: ModelSpec) -> Iterator[str]:
        """The model's pinned folders whose files have changed. An unreachable folder counts as unchanged."""
        for folder, pinned, only_tokenizer, subfolders in (
            (model.name, model.revision, False, subfolders_of(model)),
            (model.adapter, model.adapter_revision, False, []),
            (model.tokenizer, model.tokenizer_kwargs.get("revision"), True, subfolders_of(model)),
        ):
            if not (folder and is_content_pin(pinned)):
                continue
            with suppress(OSError):
                if self.pin(Path(folder), only_tokenizer, subfolders) not in (pinned, None):
                    yield folder

    def _entry(self, path: Path) -> Path:
        status = path.stat()
        return self._cache / digest(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _known_checksum(self, path: Path) -> str | None:
        if path.stat().st_size < _LARGE:
            return xxhash.xxh3_128_hexdigest(path.read_bytes())
        return entry.read_text() if (entry := self._entry(path)).exists() else None

    def _read(self, path: Path) -> str:
        entry, checksum = self._entry(path), xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(8 * _LARGE):
                checksum.update(block)
                self._on_progress()
        with suppress(OSError):  # On a full disk, the file is just read again next time.
            write_atomically(entry, checksum.hexdigest().encode())
        return checksum.hexdigest()


def folder_has_changed(folder: str) -> str:
    return (
        f"the weights or the tokenizer in {folder} have changed since the sweep was submitted. Put the earlier files "
        "back, or submit the spec with --replace to train on the new ones. A bundle needs its original's files."
    )
