"""Buffers uploads in a temporary file until they are sent.

The file has no name, so nothing is left behind, however the process ends.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from tunefleet_common.errors import InputError, TunefleetError
from tunefleet_common.limits import MAX_UPLOAD_BYTES
from tunefleet_common.store import Store, layout
from tunefleet_common.system.capacity import is_disk_full

_BLOCK_BYTES = 1 << 20


def require_uploadable(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise InputError(
            f"this is larger than the limit of {MAX_UPLOAD_BYTES >> 30} GiB for an upload. "
            "Use fewer rows, or a Hub data set."
        )


@contextlib.contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise TunefleetError(
            f"{tempfile.gettempdir()} has no room for a copy of the data. Free some, or set TMPDIR to another folder."
        ) from None


@dataclass(frozen=True)
class Spooled:
    """One upload in the spool. Each iteration yields its blocks from the start, so a request can be retried."""

    sha256: str
    size: int
    _file: IO[bytes]
    _start: int

    def __iter__(self) -> Iterator[bytes]:
        for done in range(0, self.size, _BLOCK_BYTES):
            self._file.seek(self._start + done)  # Another upload may have been read or added since the last block.
            yield self._file.read(min(_BLOCK_BYTES, self.size - done))

    def copy_to(self, store: Store) -> None:
        with _needing_room(), store.writing(layout.upload(self.sha256)) as path, path.open("wb") as file:
            file.writelines(self)


class Spool:
    """Holds all uploads in one file, because a spec may have more uploads than a process may have open files."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="tunefleet-")  # noqa: SIM115

    def add(self, blocks: Iterable[bytes]) -> Spooled:
        with _needing_room():
            checksum, start, size = hashlib.sha256(), self._file.seek(0, os.SEEK_END), 0
            for block in blocks:
                require_uploadable(size := size + len(block))
                checksum.update(block)
                self._file.write(block)
            self._file.flush()
        return Spooled(checksum.hexdigest(), size, self._file, start)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing flushes again the bytes that a full disk refused.
            self._file.close()
