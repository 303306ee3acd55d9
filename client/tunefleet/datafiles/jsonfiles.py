"""JSON and JSON Lines, whichever the file's name says. JSON Lines are read a line at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading, as_row
from tunefleet.text import open_text
from tunefleet_common.errors import InputError
from tunefleet_common.rows import fold

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def read_json(path: Path, reading: Reading) -> Located:
    with open_text(path) as file:
        reading.note_encoding(path, file)
        lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
        head = list(itertools.islice(lines, 2))
        if len(head) == 2 and head[0][1].lstrip().startswith("{") and head[0][1].rstrip().endswith("}"):
            for number, line in itertools.chain(head, lines):
                try:
                    yield as_row(f"{path}, line {number}", json.loads(line))
                except (ValueError, RecursionError) as error:
                    raise _invalid(path, number, error) from None
            return
        file.seek(0)
        text = file.read()
    try:
        yield from _read_document(text, path, reading)
    except (ValueError, RecursionError) as error:
        raise _invalid(path, getattr(error, "lineno", 1), error) from None


def _invalid(path: Path, line: int, error: Exception) -> InputError:
    return InputError(f"{path}, line {line}: this is not valid JSON: {getattr(error, 'msg', error)}. Correct it.")


def _read_document(text: str, path: Path, reading: Reading) -> Located:
    line, counted = 1, 0
    values = _values(text)
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and text.lstrip().startswith("{") and (rows := _unwrap(head[0][1], path, reading)) is not None:
        yield from (as_row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        return
    for number, (position, value) in enumerate(itertools.chain(head, values), 1):
        line, counted = line + text.count("\n", counted, position), position
        yield as_row(f"{path}, line {line}" if line > 1 else f"{path}, row {number}", value)


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or values that follow one another, each with its position."""

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip(0)
    in_array = text.startswith("[", position)
    position = skip(position + in_array)
    while in_array or position < len(text):
        if in_array and text.startswith("]", position):
            if skip(position + 1) < len(text):
                raise json.JSONDecodeError("There is more after the array's end", text, skip(position + 1))
            return
        value, end = _DECODER.raw_decode(text, position)
        yield position, value
        position = skip(end)
        if text.startswith(",", position):
            position = skip(position + 1)
        elif in_array and not text.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)


def _unwrap(document: dict[str, Any], path: Path, reading: Reading) -> list[Any] | None:
    """The rows of a document that is no row itself: one that holds them under a key, or by column as pandas does."""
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
