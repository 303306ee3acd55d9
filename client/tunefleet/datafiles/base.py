"""Types, errors and helpers that the readers of all file formats share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tunefleet_common.data.conversations import TOO_DEEP, is_too_deep
from tunefleet_common.data.rows import KNOWN_COLUMNS, DataRow
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_ROW_BYTES

Located = Iterator[tuple[str, DataRow]]


@dataclass
class Reading:
    """The options and the warnings of one pass over a data source."""

    expected: frozenset[str] = KNOWN_COLUMNS
    """Column names that distinguish a header row from a title."""
    notes: list[str] = field(default_factory=list)
    """The guesses that a reader had to make, for the user to check."""

    def note_encoding(self, path: Path, file: TextIOWrapper) -> None:
        if not file.encoding.lower().startswith(("utf", "ascii")):
            self.notes.append(f"{path} was read as {file.encoding}. If that is wrong, save it as UTF-8.")


def too_large(where: str, fix: str = "Shorten, split or remove it.") -> InputError:
    return InputError(f"{where}: this row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. {fix}")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: {TOO_DEEP}")


def lines_of(file: TextIOWrapper, path: Path) -> Iterator[str]:
    """Yields the file's lines. Refuses a line that is too long for a row, without reading the rest of the line."""
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{path}, line {number}")
        yield line


def as_row(where: str, value: Any) -> tuple[str, DataRow]:
    if is_too_deep(value if isinstance(value, dict) else {"": value}):
        raise too_deep(where)
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected a mapping of columns to values, but got {str(value)[:60]!r}.")
    return where, value
