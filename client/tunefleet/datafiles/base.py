"""What all the readers share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tunefleet_common.errors import InputError
from tunefleet_common.rows import KNOWN_COLUMNS, DataRow

Located = Iterator[tuple[str, DataRow]]


@dataclass
class Reading:
    expected: frozenset[str] = KNOWN_COLUMNS
    """Column names by which a header can be told from a title."""
    notes: list[str] = field(default_factory=list)
    """What a reader had to decide, for the user to check."""

    def note_encoding(self, path: Path, file: TextIOWrapper) -> None:
        if not file.encoding.lower().startswith(("utf", "ascii")):
            self.notes.append(f"{path} was read as {file.encoding}. If that is wrong, save it as UTF-8.")


def as_row(where: str, value: Any) -> tuple[str, DataRow]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected a mapping of columns to values, but got {str(value)[:60]!r}.")
    return where, value
