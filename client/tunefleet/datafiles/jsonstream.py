"""Reads the values of a JSON text in turn, holding little more than one value in memory.

`ijson` would do most of this, but it gives no line number for an error or a row, and it refuses the `NaN` that Python
writes.
"""

import json
import re
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import too_deep, too_large
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES

_BLOCK = 1 << 20
_LONGEST_TOKEN = 16
"""If a block ends inside `-Infinity` or an escaped surrogate pair, `json` reports the error at the token's start."""
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")


def invalid(where: str, problem: object) -> InputError:
    return InputError(f"{where}: this is not valid JSON: {getattr(problem, 'msg', problem)}. Correct it.")


class JsonStream:
    def __init__(self, file: TextIOWrapper, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yields an array's items, or else the consecutive top-level values, each with its line number."""
        in_array = self._skip("[")
        may_hold_rows = not in_array and not {".jsonl", ".ndjson"} & set(map(str.lower, self._path.suffixes))
        while self.peek() or in_array:
            if in_array and self._skip("]"):
                if self.peek():
                    raise invalid(self._where(), "There is more after the array's end")
                return
            yield self._line, self._value(may_hold_rows)
            may_hold_rows = False
            if not self._skip(",") and in_array and self.peek() != "]":
                raise invalid(self._where(), "Expecting ',' or ']'")

    def peek(self) -> str:
        """Skips white space and returns the next character, or an empty string at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read(_BLOCK):
                return ""
        self._advance(found.start())
        return found[0]

    def _skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read(self, size: int) -> bool:
        more = self._file.read(size)
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"

    def _value(self, may_hold_rows: bool) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                offset, unread = error.pos - self._position, len(self._text) - error.pos
                is_cut = unread < _LONGEST_TOKEN or error.msg.startswith("Unterminated string")
                if is_cut and self._read_on(may_hold_rows and unread <= MAX_ROW_BYTES):
                    continue
                self._advance(self._position + offset)
                raise invalid(self._where(), error) from None
            except ValueError as error:
                raise invalid(self._where(), error) from None
            except RecursionError:
                raise too_deep(self._where()) from None
            self._advance(end)
            return value

    def _read_on(self, may_hold_rows: bool) -> bool:
        """Reads more of an incomplete value, unless the value is already too large. Returns False at end of file."""
        held = len(self._text) - self._position
        if held <= MAX_ROW_BYTES:
            return self._read(min(max(_BLOCK, 3 * held), MAX_ROW_BYTES + _BLOCK - held))
        if not may_hold_rows:
            raise too_large(self._where())
        if max(held, self._path.stat().st_size) > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{self._path}: this JSON object is larger than the limit of {MAX_DOCUMENT_BYTES >> 30} GiB. "
                "Save its rows as JSON Lines, or as an array."
            )
        return self._read(min(3 * held, MAX_DOCUMENT_BYTES + 1 - held))
