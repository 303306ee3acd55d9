"""Reads a spec's local data, checks it row by row, and converts it to JSON Lines."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from tunefleet import datafiles
from tunefleet.datafiles.base import Located, Reading, too_large
from tunefleet.datafiles.objects import read_objects
from tunefleet.datafiles.paths import is_file
from tunefleet_common.data.chat_traits import left_to_the_template
from tunefleet_common.data.oddities import oddities
from tunefleet_common.data.rows import KNOWN_COLUMNS, DataRow, Shape
from tunefleet_common.errors import InputError, KeyPath
from tunefleet_common.limits import MAX_ROW_BYTES


@dataclass
class Source:
    """A source of rows: a list of files, or else a Python object."""

    key: KeyPath
    files: list[Path]
    rows: Any = None
    shapes: list[Shape] = field(default_factory=list)
    """The row shapes that the runs need. A run with a `format` function adds none, since only workers call it."""
    notes: list[str] = field(default_factory=list)
    left_to_template: set[str] = field(default_factory=set)
    """What the rows hold that only the chat template can show to be trained on."""
    first_rows: dict[Shape, DataRow] = field(default_factory=dict)
    """The first row in each of `shapes`, once `check_first_rows` has passed."""

    @classmethod
    def of(cls, key: KeyPath, value: Any, folder: Path) -> "Source | None":
        """Returns None if `value` is neither files nor rows, as with an eval share or a Hub name."""
        if isinstance(value, Mapping):
            if any(hasattr(split, "features") for split in value.values()):
                raise InputError(f"this has the splits {', '.join(value)}. Give one, as in dataset['train'].")
            return None
        names = [value] if isinstance(value, str | os.PathLike) else value
        if isinstance(names, list | tuple) and names and all(isinstance(name, str | os.PathLike) for name in names):
            return cls(key, [file for name in names for file in datafiles.matching(folder, name)])
        if isinstance(value, Iterable):
            return cls(key, [], value)
        return None

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 3} more" if len(self.files) > 3 else ""
        names = ", ".join(os.fsencode(file.name).decode(errors="replace") for file in self.files[:3])
        if self.files:
            return names + more
        if isinstance(position := self.key[-1], int):
            return f"entry {position} of the {self.key[-2]} data"
        return f"the {self.key[-1]} data"

    @property
    def size_on_disk(self) -> int:
        return sum(file.stat().st_size for file in self.files if is_file(file))

    def _parts(self, rows: Any) -> list[Located]:
        self.notes = []
        reading = Reading(KNOWN_COLUMNS.union(*(shape.expected for shape in self.shapes)), self.notes)
        return [datafiles.read_file(file, reading) for file in self.files] or [read_objects(rows, self.name)]

    def check_first_rows(self) -> None:
        rows = self.rows
        if isinstance(rows, Iterator):  # An iterator can be read only once, and may be too long to hold.
            head = list(itertools.islice(rows, 1))
            rows, self.rows = head, itertools.chain(head, rows)
        for part in self._parts(rows):
            first = next(part)
            for shape in self.shapes:
                self.first_rows.setdefault(shape, shape.checker()(*first))

    def read(self) -> Iterator[tuple[bytes, list[DataRow]]]:
        """Yields each row as a line of JSON, together with the row converted to each of `shapes`."""
        checkers = [shape.checker() for shape in self.shapes]
        found: dict[str, tuple[str, int]] = {}
        for part in self._parts(self.rows):
            for where, row in part:
                shaped = [check(where, row) for check in checkers]
                for oddity in {each for pair in zip(self.shapes, shaped, strict=True) for each in oddities(*pair)}:
                    first, count = found.get(oddity, (where, 0))
                    found[oddity] = first, count + 1
                for pair in zip(self.shapes, shaped, strict=True):
                    self.left_to_template.update(left_to_the_template(*pair))
                yield json_line(where, row), shaped
        for oddity, (first, count) in sorted(found.items()):
            self.notes.append(f"{oddity} in {count} of the rows, which are kept. The first is {first}.")


def json_line(where: str, row: DataRow) -> bytes:
    try:
        line = to_json(row, serialize_unknown=True, bytes_mode="base64", inf_nan_mode="null") + b"\n"
    except ValueError as error:
        raise InputError(f"{where}: this row cannot be stored ({error}). Correct or remove it.") from None
    if len(line) > MAX_ROW_BYTES:
        raise too_large(where)
    return line
