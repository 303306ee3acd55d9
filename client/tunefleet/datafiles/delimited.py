"""Reads CSV, TSV and plain text files. Cells stay text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading, lines_of, too_large
from tunefleet.datafiles.cell_grid import SAMPLE_RECORDS, Layout, Record, find_layout, not_empty, read_grid
from tunefleet.datafiles.text_files import open_text
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_ROW_BYTES

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_SAMPLE_LINES = 5000
_SAMPLE_CHARACTERS = 8 << 20
_SAMPLE_CELLS = 1000
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


class _BrokenQuote(InputError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class _Dialect:
    separator: str
    spaced: bool = False
    stray_quote: int | None = None
    """The number of a line whose quotes cannot be CSV quoting. If set, all quotes in the file are read as text."""

    def records(self, lines: Iterable[str], path: Path, strict: bool) -> Iterator[Record]:
        line, size = 1, 0

        def measured() -> Iterator[str]:
            nonlocal size
            for text in lines:
                if (size := size + len(text)) > MAX_ROW_BYTES and strict:
                    error = too_large(f"{path}, line {line}", "Close its quote if that is open, or else shorten it.")
                    raise _BrokenQuote(str(error), line)
                yield text

        csv.field_size_limit(2**31 - 1)  # The most that Windows takes.
        quoting: Any = csv.QUOTE_NONE if self.stray_quote else csv.QUOTE_MINIMAL
        reader = csv.reader(
            measured(), delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=strict
        )
        try:
            for cells in reader:
                yield line, cells
                line, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise _BrokenQuote(
                f"{path}, line {line}: this row is broken: a quote in it is stray or never closed ({error}). "
                "Put quotes around the cell, and double those within it.",
                line,
            ) from None

    def sample(self, lines: list[str], path: Path) -> list[Record]:
        records = self.records(_content(lines), path, strict=False)
        return list(
            itertools.islice(not_empty((line, cells[:_SAMPLE_CELLS]) for line, cells in records), SAMPLE_RECORDS)
        )


def _content(file: Iterable[str]) -> Iterator[str]:
    """Yields the lines. Excel's `sep=` line becomes an empty line, so that the line numbers stay right."""
    for number, line in enumerate(file):
        yield "\n" if number == 0 and _SEP_LINE.fullmatch(line) else line


def _first_lines(path: Path) -> list[str]:
    lines, size = [], 0
    with open_text(path) as file:
        for line in itertools.islice(lines_of(file, path), _SAMPLE_LINES):
            lines.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS:
                break
    return lines


def _sniff(path: Path, reading: Reading) -> tuple[Layout, _Dialect]:
    lines = _first_lines(path)
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    options = []
    for separator in declared[1] if declared else "\t" * (".tsv" in path.name.lower()) + _SEPARATORS:
        sample = _Dialect(separator).sample(lines, path)
        layout = find_layout(sample, reading)
        line, (first, *later) = sample[layout.header] if sample else (0, [""])
        if later and not first.startswith(" ") and all(name.startswith(" ") for name in later):
            spaced = _Dialect(separator, spaced=True)
            options.append((find_layout(spaced.sample(lines, path), reading), spaced, line))
        else:
            # If the header has a single name, every separator in a row is part of the row's text.
            options.append((layout, _Dialect(separator if later else _NO_SEPARATOR), line))
    layout, dialect, header_line = max(
        options,
        key=lambda option: (option[0].recognized, option[0].regular, -option[0].header, option[0].share_fitting),
    )
    if dialect.separator == "\t" and (stray := _stray_quote(path, dialect, lines[header_line - 1 :])):
        return layout, replace(dialect, spaced=False, stray_quote=stray)
    return layout, dialect


def _stray_quote(path: Path, dialect: _Dialect, table: list[str]) -> int | None:
    """Returns the number of a line with a stray quote in a tab-separated file, or None.

    Programs that join cells with tabs do not escape quotes. Read as CSV quoting, such quotes break or swallow rows.
    `table` is the file's first lines, from the header on. If these lines show real quoting, a broken quote is an error.
    """
    if _shows_quoting(table):
        return None
    with open_text(path) as file:
        records = dialect.records(_content(lines_of(file, path)), path, strict=True)
        try:
            for line, cells in records:
                if len(cells) > 1 and any("\t" in cell.partition("\n")[2] for cell in cells):
                    return line if _has_equal_tabs_per_line(path) else None
        except _BrokenQuote as error:
            return error.line
    return None


def _shows_quoting(table: list[str]) -> bool:
    """Whether the header's names are in quotes, or a quote ends a cell that began on an earlier line."""
    names = table[0].rstrip("\n").split("\t")
    return all(len(name) > 1 and name[0] == name[-1] == '"' for name in names) or any(
        line.count("\t") < len(names) - 1 and line.count('"') % 2 for line in table
    )


def _has_equal_tabs_per_line(path: Path) -> bool:
    with open_text(path) as file:
        return len({line.count("\t") for line in lines_of(file, path) if line.strip()}) == 1


def read_delimited(path: Path, reading: Reading) -> Located:
    _, dialect = _sniff(path, reading)
    if dialect.stray_quote:
        reading.notes.append(
            f"{path}: a quote in line {dialect.stray_quote} is stray or never closed, so all quotes are read as text. "
            "If the file's cells are quoted, correct that line."
        )
    with open_text(path) as file:
        reading.note_encoding(path, file)
        records = dialect.records(_content(lines_of(file, path)), path, strict=True)
        yield from read_grid(records, reading, str(path), "line")


def read_lines(path: Path, reading: Reading) -> Located:
    """Yields a row for each line that has text, unless the file is a table, such as Excel's "Unicode text" format."""
    layout, dialect = _sniff(path, reading)
    if layout.recognized and layout.regular and (dialect.separator == "\t" or layout.recognized > 1):
        yield from read_delimited(path, reading)
        return
    with open_text(path) as file:
        reading.note_encoding(path, file)
        for number, line in enumerate(lines_of(file, path), 1):
            if line.strip():
                yield f"{path}, line {number}", {"text": line.removesuffix("\n")}
