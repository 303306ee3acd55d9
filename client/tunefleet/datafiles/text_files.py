"""Opens users' text files, in whatever encoding they were saved."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from tunefleet.datafiles.unpack_limits import check_gzip
from tunefleet_common.errors import InputError, shortened
from tunefleet_common.limits import MAX_ROW_BYTES, MAX_UPLOAD_BYTES

_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 2000
_BLOCK_BYTES = 1 << 20


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if _is_packed(path) else path.open("rb")  # type: ignore[return-value]


def _non_ascii_lines(file: IO[bytes], limit: int) -> bytes:
    """Returns the first lines that are not ASCII. Stops searching at a stretch of bytes too long to be a row."""
    found: list[bytes] = []
    size = unbroken = 0
    while len(found) < _SAMPLE_LINES and size < 4 * _BLOCK_BYTES and unbroken <= MAX_ROW_BYTES and file.tell() <= limit:
        if not (block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)):
            break
        # A JSON document may be one line, but each of its rows ends in a brace.
        unbroken = 0 if any(end in block for end in (b"\n", b"\r", b"}")) else unbroken + len(block)
        if not block.isascii():
            found += (line for line in block.splitlines(keepends=True) if not line.isascii())
            size = sum(map(len, found))
            if not block[-1:].isascii():
                break  # The block may end inside a character, which is allowed only at the sample's end.
    return _whole_characters(b"".join(found[:_SAMPLE_LINES]))


def _whole_characters(sample: bytes) -> bytes:
    """Drops a cut-off UTF-8 character from the sample's end, since it would make chardet detect another encoding."""
    try:
        sample.decode()
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data" and not sample[: error.start].isascii():
            return sample[: error.start]
    return sample


@functools.lru_cache(maxsize=64)
def _encoding(path: Path, limit: int, _version: tuple[int, int]) -> str:
    if _is_packed(path):
        check_gzip(path)
    # chardet needs twice its input's memory and judges by the input's start, so it gets only an informative sample.
    with _open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.isascii() and b"\0" not in sample:
            file.seek(0)
            sample = _non_ascii_lines(file, limit) or sample
        elif b"\0" not in sample:
            sample = _whole_characters(sample + file.readline(_SAMPLE_BYTES))
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(sample) or 1)
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


@contextmanager
def open_text(path: Path, limit: int = MAX_UPLOAD_BYTES) -> Iterator[io.TextIOWrapper]:
    """Opens a file as text, with every kind of line end read as `\\n`. A `.gz` file is unpacked.

    `limit` is the most bytes that the caller will read. Later bytes need not count in detecting the encoding.
    """
    try:
        status = path.stat()
        encoding = _encoding(path.absolute(), limit, (status.st_mtime_ns, status.st_size))
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path}: this is not text in one encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{shortened(str(path))}: {reason}. Check the file.") from None
