"""Reads JSON and JSON Lines, under either file extension. Lines and array items are read one at a time."""

import itertools
import json
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading, as_row, lines_of, too_deep
from tunefleet.datafiles.jsonstream import JsonStream, invalid
from tunefleet.datafiles.text_files import open_text
from tunefleet_common.data.rows import fold
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_ROW_BYTES


def read_json(path: Path, reading: Reading) -> Located:
    with open_text(path) as file:
        reading.note_encoding(path, file)
        is_lines = _has_a_row_per_line(file)
        file.seek(0)
        yield from _read_lines(file, path) if is_lines else _read_document(JsonStream(file, path), path, reading)


def _has_a_row_per_line(file: TextIOWrapper) -> bool:
    lines = (line for line in iter(partial(file.readline, MAX_ROW_BYTES), "") if not line.isspace())
    first = next(lines, "")
    return first.endswith("\n") and first.lstrip().startswith("{") and first.rstrip().endswith("}") and any(lines)


def _read_lines(file: TextIOWrapper, path: Path) -> Located:
    for number, line in enumerate(lines_of(file, path), 1):
        if not line.isspace():
            where = f"{path}, line {number}"
            try:
                value = json.loads(line)
            except ValueError as error:
                raise invalid(where, error) from None
            except RecursionError:
                raise too_deep(where) from None
            yield as_row(where, value)


def _read_document(stream: JsonStream, path: Path, reading: Reading) -> Located:
    is_object, values = stream.peek() == "{", stream.values()
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and is_object and (rows := _unwrap(head[0][1], path, reading)) is not None:
        yield from (as_row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        return
    for number, (line, value) in enumerate(itertools.chain(head, values), 1):
        yield as_row(f"{path}, line {line}" if line > 1 else f"{path}, row {number}", value)


def _unwrap(document: dict[str, Any], path: Path, reading: Reading) -> list[Any] | None:
    """Returns the rows that a JSON object holds under a key, or by column as pandas writes them.

    Returns None if the object is itself a row.
    """
    columns = list(document.values())
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if all(key.isdigit() for key in columns[0]):
            return [{name: column[index] for name, column in document.items()} for index in columns[0]]
        return columns
    even = columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if even and all(isinstance(cell, str) for column in columns for cell in column):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if not set(map(fold, reading.expected)).isdisjoint(map(fold, document)):
        return None
    tables = [
        key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(tables) > 1:
        raise InputError(f"{path} holds rows under {' and '.join(map(repr, tables))}. Save each in a file of its own.")
    return document[tables[0]] if tables else None
