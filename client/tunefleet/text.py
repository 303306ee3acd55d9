"""Opens users' text files, in whatever encoding they were saved."""

import functools
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import chardet

from tunefleet_common.errors import InputError

_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 2000


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


@functools.lru_cache(maxsize=64)
def _encoding(path: Path, _version: tuple[int, int]) -> str:
    # The detector needs twice the memory of its input and judges by its start, so it gets the parts that tell.
    with _open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        if sample.isascii() and b"\0" not in sample:
            file.seek(0)
            sample = b"".join(itertools.islice((line for line in file if not line.isascii()), _SAMPLE_LINES)) or sample
        elif b"\0" not in sample:
            sample += file.readline(_SAMPLE_BYTES)  # So that it does not end within a character.
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(sample) or 1)
    return found["encoding"] or "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """The file, unpacked if its name ends in `.gz`, with every kind of line end as `\\n`."""
    try:
        status = path.stat()
        encoding = _encoding(path.absolute(), (status.st_mtime_ns, status.st_size))
        with io.TextIOWrapper(_open_bytes(path), encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path}: this is not text in one encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}. Check the file.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
