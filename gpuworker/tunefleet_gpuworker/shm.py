"""A host's folder in shared memory. All the workers that see the same one are one host."""

import fcntl
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunefleet_common.errors import InputError


class HostFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.snapshots = root / "snapshots"
        self.models = root / "models"
        """Holds a folder for each model that was made here, named by the model's key."""

    @property
    def host(self) -> str:
        return (self.root / "id").read_text()

    @staticmethod
    def snapshot_location(lease: str, step: int) -> str:
        return f"{lease}/{step}.safetensors"


class Membership:
    """A supervisor's hold on its host's folder. The last one to leave removes the folder."""

    def __init__(self, shm_dir: Path, fleet_id: str) -> None:
        self.folder = HostFolder(shm_dir / f"tunefleet-{fleet_id}")
        try:
            self.folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(self.folder.root, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot use {shm_dir}: {error.strerror}. Change TUNEFLEET_SHM_DIR.") from None
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self._slots: list[Any] = []
        with FileLock(self.folder.root / "id.lock"):
            if not (self.folder.root / "id").exists():
                (self.folder.root / "id").write_text(secrets.token_hex(4))
        self.folder.snapshots.mkdir(exist_ok=True)
        self.folder.models.mkdir(exist_ok=True)

    def take_slot(self, slot: str) -> bool:
        """Claims a worker's name on this host, for as long as this process lives."""
        lock = FileLock(self.folder.root / f"{slot}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return False
        self._slots.append(lock)
        return True

    def is_last(self) -> bool:
        """Lets go of the folder, and says whether nobody else holds it."""
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def remove(self) -> None:
        shutil.rmtree(self.folder.root, ignore_errors=True)
