"""CSV, TSV and plain text. Cells stay text."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading
from tunefleet.datafiles.grid import SAMPLE_RECORDS, Layout, Record, find_layout, not_empty, read_grid
from tunefleet.text import open_text
from tunefleet_common.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_SAMPLE_LINES = 5000
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    spaced: bool = False
    quoted: bool = True

    def records(self, lines: Iterable[str], path: Path, strict: bool) -> Iterator[Record]:
        csv.field_size_limit(sys.maxsize)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=strict
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: this row is broken: a quote in it is stray or never closed ({error}). "
                "Put quotes around the cell, and double those within it."
            ) from None


def _content(file: Iterable[str]) -> Iterator[str]:
    """The lines, with Excel's `sep=` line made an empty one, so that the numbers stay."""
    for number, line in enumerate(file):
        yield "\n" if number == 0 and _SEP_LINE.fullmatch(line) else line


def _sniff(path: Path, reading: Reading) -> tuple[Layout, _Dialect]:
    with open_text(path) as file:
        lines = list(itertools.islice(file, _SAMPLE_LINES))
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    options = []
    for separator in declared[1] if declared else "\t" * (".tsv" in path.name.lower()) + _SEPARATORS:
        records = _Dialect(separator).records(_content(lines), path, strict=False)
        sample = list(itertools.islice(not_empty(records), SAMPLE_RECORDS))
        layout = find_layout(sample, reading)
        first, *later = sample[layout.header][1] if sample else [""]
        if later and not first.startswith(" ") and all(name.startswith(" ") for name in later):
            records = _Dialect(separator, spaced=True).records(_content(lines), path, strict=False)
            layout = find_layout(list(itertools.islice(not_empty(records), SAMPLE_RECORDS)), reading)
            options.append((layout, _Dialect(separator, spaced=True)))
        else:
            # Under a header of one name, every separator in a row is part of its text.
            options.append((layout, _Dialect(separator if later else _NO_SEPARATOR)))
    layout, dialect = max(
        options,
        key=lambda option: (option[0].recognized, option[0].regular, -option[0].header, option[0].share_fitting),
    )
    if dialect.separator == "\t" and _quotes_are_text(path, dialect):
        return layout, _Dialect("\t", quoted=False)
    return layout, dialect


def _quotes_are_text(path: Path, dialect: _Dialect) -> bool:
    """Programs that join cells with tabs leave quotes as they are. Read as quoting, those break or swallow rows."""
    with open_text(path) as file:
        try:
            records = dialect.records(_content(file), path, strict=True)
            return any(
                "\t" in cell.partition("\n")[2] and len(cells) > 1 for _, cells in records for cell in cells
            ) and _is_even(path)
        except InputError:
            return True


def _is_even(path: Path) -> bool:
    with open_text(path) as file:
        return len({line.count("\t") for line in file if line.strip()}) == 1


def read_delimited(path: Path, reading: Reading) -> Located:
    _, dialect = _sniff(path, reading)
    with open_text(path) as file:
        reading.note_encoding(path, file)
        yield from read_grid(dialect.records(_content(file), path, strict=True), reading, str(path), "line")


def read_lines(path: Path, reading: Reading) -> Located:
    """A row for each line that has text, unless the file is a table, as Excel's "Unicode text" is."""
    layout, dialect = _sniff(path, reading)
    if layout.recognized and layout.regular and (dialect.separator == "\t" or layout.recognized > 1):
        yield from read_delimited(path, reading)
        return
    with open_text(path) as file:
        reading.note_encoding(path, file)
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"{path}, line {number}", {"text": line.removesuffix("\n")}
