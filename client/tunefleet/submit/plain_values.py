"""Converts a spec's values to the form that workers take: plain JSON, with absolute paths."""

import enum
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefleet.datafiles.paths import resolve
from tunefleet.submit.config_objects import args_fields, lora_fields, warn_of_overruled_defaults
from tunefleet_common.errors import Fault, KeyPath, SpecError
from tunefleet_common.spec import key_paths, space
from tunefleet_common.spec.config_dumps import without_derived
from tunefleet_common.spec.key_patterns import MODEL_KEYS

_NAMES_OF_MODELS = ("model_name", "model_name_or_path", "pretrained_model_name_or_path", "tokenizer_name_or_path")
"""Pasted keys that may hold a path."""
_PATH_KEYS = [
    *(f"{model}.{key}" for model in MODEL_KEYS for key in ("name", "adapter", "tokenizer", *_NAMES_OF_MODELS)),
    *(f"args.{key}" for key in ("chat_template_path", "teacher_model_name_or_path", *_NAMES_OF_MODELS)),
]


def make_plain(spec: space.Tree, folder: Path) -> space.Tree:
    warn_of_overruled_defaults(spec)
    has_class = any(path[-1] == "trainer_class" and value for path, value in key_paths.walk(spec))
    spec = space.rewrite(spec, "args", lambda args: args_fields(args, spec.get("trainer"), has_class))
    spec = space.rewrite_all(spec, _PATH_KEYS, lambda name: _absolute(name, folder))
    spec = _plain(space.rewrite(spec, "lora", lora_fields), ())
    return space.rewrite(spec, "args", without_derived)


def _absolute(name: Any, folder: Path) -> Any:
    """Makes a path absolute. Any other value, such as a Hub name, is returned unchanged."""
    if not isinstance(name, str | os.PathLike) or not name:
        return name
    path = resolve(folder, name)
    written = name if isinstance(name, str) else Path(name).as_posix()
    if written.startswith("/"):  # It is the workers' path, to which Windows would add a drive and backslashes.
        return posixpath.normpath(written)
    is_path = not isinstance(name, str) or name.startswith((".", "~")) or os.path.exists(path)  # noqa: PTH110
    return os.path.abspath(path) if is_path else name  # noqa: PTH100 - Workers may resolve a symlink differently.


def _plain(value: Any, path: KeyPath) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "quant_method"):
        value = value.to_dict()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value).__name__ == "dtype":
        value = str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        items = sorted(value) if isinstance(value, set) else value
        return [_plain(item, (*path, index)) for index, item in enumerate(items)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise SpecError([Fault(path, f"a {type(value).__name__} cannot be sent to the workers. Give plain values.")])
