"""Reads rows from users' data files. Each row comes with its location, for error messages."""

from collections.abc import Callable
from pathlib import Path

from tunefleet.datafiles.base import Located, Reading
from tunefleet.datafiles.delimited import read_delimited, read_lines
from tunefleet.datafiles.jsonfiles import read_json
from tunefleet.datafiles.objects import read_parquet
from tunefleet.datafiles.paths import is_file, is_folder, neighbours, resolve
from tunefleet.datafiles.workbooks import read_workbook
from tunefleet_common.errors import InputError, shortened, suggest

_TEXT_READERS: dict[str, Callable[[Path, Reading], Located]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".txt": read_lines,
}
_READERS = (
    _TEXT_READERS
    | {".parquet": read_parquet, ".xlsx": read_workbook, ".xlsm": read_workbook}
    | {f"{suffix}.gz": reader for suffix, reader in _TEXT_READERS.items()}
)


def _reader(path: Path) -> Callable[[Path, Reading], Located] | None:
    return next((reader for suffix, reader in _READERS.items() if path.name.lower().endswith(suffix)), None)


def matching(folder: Path, name: str | Path) -> list[Path]:
    """Returns the file `name`. If no such file exists, returns the files that match `name` as a glob pattern."""
    path = resolve(folder, name)
    if is_file(path) or not set("*?[") & set(path.name):
        return [path]
    return neighbours(path, path.name) or [path]


def read_file(path: Path, reading: Reading) -> Located:
    if not is_file(path):
        others = [other.name for other in neighbours(path, "*") if _reader(other)]
        hint = suggest(path.name, others, "data files there") if others else "Check the path."
        problem = "a folder, not a file" if is_folder(path) else "not there"
        raise InputError(f"{shortened(str(path))} is {problem}. {hint}")
    if (reader := _reader(path)) is None:
        kinds = ", ".join(suffix for suffix in _READERS if not suffix.endswith(".gz"))
        raise InputError(f"{path}: this kind of file cannot be read. Save it as one of {kinds}.")
    empty = True
    for located in reader(path, reading):
        empty = False
        yield located
    if empty:
        raise InputError(f"{path} has no rows. Give data that has some.")
