"""Writes local files atomically, and cleans up the partial files of writers that died."""

import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash
from filelock import lock_descriptor

_BLOCK_BYTES = 1 << 18


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot sync this way, and no fleet keeps its checkpoints there.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claim(folder: Path) -> IO[bytes]:
    """Creates a lock file, which tells other processes that the partial file of that name has a live writer."""
    while True:
        lock = (folder / f".partial-{secrets.token_hex(4)}.lock").open("xb")
        lock_descriptor(lock.fileno())
        if os.fstat(lock.fileno()).st_nlink:  # Before it was locked, the file may have been removed as abandoned.
            return lock
        lock.close()


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of writers that have died."""
    for path in folder.glob(".partial-*.lock"):
        # Windows removes no open file, so there the empty lock file stays.
        with suppress(FileNotFoundError, PermissionError), path.open("r+b") as lock:
            if lock_descriptor(lock.fileno(), blocking=False):
                remove(path.with_suffix(""))
                path.unlink()


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields an unused path, and afterwards removes whatever is at that path."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    with _claim(folder) as lock:
        partial = Path(lock.name).with_suffix("")
        try:
            yield partial
        finally:
            remove(partial)
            lock.close()  # Windows removes no open file.
            remove(Path(lock.name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path at which to build a file or folder. The result is synced and renamed to `path` on success."""
    with scratch_in(path.parent) as partial:
        yield partial
        for part in (*partial.rglob("*"), partial):
            _flush(part)
        partial.replace(path)
        _flush(path.parent)


def checksum(path: Path, offset: int = 0, size: float = math.inf) -> str:
    """A fast checksum, against damage and not forgery. It must cost less than the copy that it checks."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(int(min(size, _BLOCK_BYTES))):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, destination)
