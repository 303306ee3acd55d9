"""Helpers for paths that users give.

pathlib raises for a path that is too long, or whose `~user` does not exist. These helpers just find no file there.
"""

import os
from pathlib import Path

from tunefleet_common.errors import InputError, excerpt


def resolve(folder: Path, name: str | os.PathLike[str]) -> Path:
    try:
        if b"\0" not in os.fsencode(name):
            return folder / os.path.expanduser(name)  # noqa: PTH111
    except UnicodeError:
        pass
    raise InputError(f"{excerpt(os.fspath(name))} has a character that no path can have. Remove it.")


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def neighbours(path: Path, pattern: str) -> list[Path]:
    """Returns the paths that match `pattern` in the folder that holds `path`."""
    try:
        return sorted(path.parent.glob(pattern))
    except (OSError, ValueError):
        return []
