"""The store: the folder that holds all that must outlive the fleet's processes.

A location is a path relative to the store, so the store can be moved or mounted elsewhere.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from tunefleet_common import formats
from tunefleet_common.messages import RunKey


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claim(folder: Path) -> IO[bytes]:
    """A new lock file, which tells others that the partial file of the same name has a living writer."""
    while True:
        lock = (folder / f".partial-{secrets.token_hex(4)}.lock").open("xb")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_nlink:  # Until it was locked, it looked abandoned.
            return lock
        lock.close()


def remove_abandoned(folder: Path) -> None:
    """Removes what writers that died have left of their unfinished files."""
    for path in folder.glob(".partial-*.lock"):
        with suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(path.with_suffix(""))
            path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path at which to build a file or folder. It becomes `path` whole and on disk, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    with _claim(path.parent) as lock:
        partial = Path(lock.name).with_suffix("")
        try:
            yield partial
            for part in (*partial.rglob("*"), partial):
                _flush(part)
            partial.replace(path)
            _flush(path.parent)
        finally:
            remove(partial)
            remove(Path(lock.name))


def checksum(path: Path) -> str:
    """It guards against damage, not forgery, and must cost less than the copy that it checks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, destination)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def open(self) -> None:
        """Marks a new store with its format, and refuses one of a newer format."""
        formats.check_store(self.root)
        if not (marker := self.root / formats.STORE_FILE).exists():
            write_atomically(marker, f"{formats.STORE}\n".encode())

    def path(self, location: str) -> Path:
        return self.root / location

    def upload(self, sha256: str) -> Path:
        return self.root / "uploads" / sha256

    def uploads(self) -> list[Path]:
        return list(self.root.glob("uploads/[!.]*"))

    def sweep(self, sweep: str) -> Path:
        return self.root / "sweeps" / sweep

    def spec(self, sweep: str) -> Path:
        return self.sweep(sweep) / "spec.json"

    def definitions(self, sweep: str) -> Path:
        return self.sweep(sweep) / "definitions.json"

    def summary(self, sweep: str) -> Path:
        return self.sweep(sweep) / "summary.json"

    def summaries(self) -> list[Path]:
        return sorted(self.root.glob("sweeps/*/summary.json"))

    def base_model(self, sweep: str, key: str) -> Path:
        """A base that exists nowhere else. The models that need it hold links to its files."""
        return self.sweep(sweep) / "bases" / key

    def history(self, run: RunKey) -> Path:
        return self.path(f"{run.location}/history.json")

    def log(self, run: RunKey) -> Path:
        return self.path(f"{run.location}/log.txt")

    def output(self, run: RunKey) -> Path:
        """The trainer's `output_dir`, to which callbacks may write."""
        return self.path(f"{run.location}/output")

    def saves(self, run: RunKey) -> list[str]:
        """The locations of all the checkpoints and models that are there, whether they count or not."""
        paths = [path for kind in ("checkpoints", "models") for path in self.path(run.location).glob(f"{kind}/*")]
        return [str(path.relative_to(self.root)) for path in paths]

    @staticmethod
    def checkpoint_location(run: RunKey, state_id: str) -> str:
        return f"{run.location}/checkpoints/{state_id}.safetensors"

    @staticmethod
    def model_location(run: RunKey, step: int, lease: str) -> str:
        """The lease is part of it, so a worker that has lost its lease cannot overwrite a committed model."""
        return f"{run.location}/models/step-{step}-{lease}"
