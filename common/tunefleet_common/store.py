"""The store: the folder that holds all that must outlive the fleet's processes.

A location is a path relative to the store, so the store can be moved or mounted elsewhere.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path at which to build a file or folder. It becomes `path` whole and on disk, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}")
    try:
        yield partial
        for part in (*partial.rglob("*"), partial):
            _flush(part)
        partial.replace(path)
        _flush(path.parent)
    finally:
        remove(partial)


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

    @staticmethod
    def checkpoint_location(run: RunKey, state_id: str) -> str:
        return f"{run.location}/checkpoints/{state_id}.safetensors"

    @staticmethod
    def model_location(run: RunKey, step: int, lease: str) -> str:
        """The lease is part of it, so a worker that has lost its lease cannot overwrite a committed model."""
        return f"{run.location}/models/step-{step}-{lease}"
