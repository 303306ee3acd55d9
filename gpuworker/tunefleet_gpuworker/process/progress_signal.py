"""A timestamp in shared memory: the training process updates it to show progress, and the watchdog reads it."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_memory = mmap.mmap(-1, 8)
"""Shared with every process that is forked after this module's import."""


def beat(*_: object) -> None:
    _memory[:] = time.monotonic_ns().to_bytes(8)


def last_beat() -> bytes:
    return _memory[:]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock that the host's workers share. Waiting counts as progress, since the holder has a watchdog too."""
    lock = FileLock(path)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=0.5)
        beat()
    try:
        yield
    finally:
        lock.release()
