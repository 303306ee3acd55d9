"""A store in a folder, which several hosts may have mounted."""

import os
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import layout
from tunefleet_common.store.base import Store, is_within
from tunefleet_common.system.capacity import require_room
from tunefleet_common.system.files import link_or_copy, remove, replacing


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.url, self.workspace = str(root), root
        self._root = root

    def read(self, location: str, start: int = 0) -> bytes:
        with self.reading(location) as file:
            file.seek(start)
            return file.read()

    def reading(self, location: str) -> AbstractContextManager[IO[bytes]]:
        return (self._root / location).open("rb")

    def local_file(self, location: str) -> AbstractContextManager[Path]:
        return nullcontext((self._root / location).resolve(strict=True))

    def local_folder(self, location: str) -> Path:
        return (self._root / location).resolve(strict=True)

    def exists(self, location: str) -> bool:
        return (self._root / location).exists()

    def names(self, location: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path.name for path in (self._root / location).iterdir())
        return []

    def files(self, location: str) -> dict[str, int]:
        folder = self._root / location
        return {
            str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()
        }

    def size(self, location: str, without: Collection[str] = ()) -> int:
        """Counts a file once, however many links it has."""
        sizes = {}
        for folder, _, names in os.walk(self._root / location):
            place = Path(folder).relative_to(self._root).as_posix()
            for name in [name for name in names if not is_within(f"{place}/{name}", without)]:
                with suppress(FileNotFoundError):  # The fleet has just replaced it.
                    found = Path(folder, name).stat()
                    sizes[found.st_ino] = found.st_size
        return sum(sizes.values())

    def writing(self, location: str) -> AbstractContextManager[Path]:
        return replacing(self._root / location)

    def put(self, file: Path, location: str) -> None:
        require_room(self._root, file.stat().st_size)
        with self.writing(location) as partial:
            shutil.copyfile(file, partial)

    def copy(self, source: str, destination: str) -> None:
        self.remove(destination)
        with self.writing(destination) as partial:
            if (path := self._root / source).is_dir():
                shutil.copytree(path, partial, copy_function=link_or_copy)
            else:
                link_or_copy(path, partial)

    def remove(self, location: str) -> None:
        remove(self._root / location)

    def log_path(self, run: RunKey, piece: str) -> Path:
        """All tasks append to one file, whose name sorts after any pieces copied from a remote store."""
        return self._root / layout.logs(run) / "log.txt"

    def publish(self, file: Path) -> None:
        """Does nothing, because the workspace is the store."""
