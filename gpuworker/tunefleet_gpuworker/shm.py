"""A host's folder in shared memory. All the workers that see the same one are one host."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunefleet_common import capacity
from tunefleet_common.config import digest
from tunefleet_common.errors import InputError
from tunefleet_common.settings import Settings
from tunefleet_common.store import write_atomically

_WARN_AT = 0.8
_ADVICE = "Raise TUNEFLEET_SHM_BUDGET or the size of the shared memory, or lower search.concurrent."


def _bytes_in(folder: str | Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # The janitor may be at work.
                total += _bytes_in(entry.path) if entry.is_dir() else entry.stat().st_size
    return total


class HostFolder:
    """It may be wiped at any time: systemd does that when its user logs out."""

    def __init__(self, root: Path, wanted_budget: int | None) -> None:
        self.root, self.budget = root, capacity.shm_budget(root, wanted_budget)
        self.snapshots = root / "snapshots"
        self.models = root / "models"
        """Holds a folder for each model that was made here, named by the model's key."""
        self._warnings: list[str] = []

    @staticmethod
    def snapshot_location(lease: str, step: int) -> str:
        return f"{lease}/{step}.safetensors"

    def make(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.root.lstat().st_uid != os.getuid():  # Workers load pickles from it.
            raise PermissionError(errno.EPERM, f"{self.root} belongs to another user")
        self.root.chmod(0o700)
        self.snapshots.mkdir(exist_ok=True)
        self.models.mkdir(exist_ok=True)

    def reserve(self, path: Path, size: int) -> None:
        """Makes a file with room for `size` bytes, or raises an OSError if the budget or the memory has none."""
        self.make()
        name = f"Shared memory on {socket.gethostname()}"
        try:
            with FileLock(self.root / "budget.lock", poll_interval=0.001):
                if (used := _bytes_in(self.root) + size) > self.budget:
                    raise OSError(errno.ENOMEM, f"its budget of {capacity.shown(self.budget)} is used up")
                path.parent.mkdir(exist_ok=True)
                with path.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            path.unlink(missing_ok=True)
            if self.budget and error.errno in (errno.ENOMEM, errno.ENOSPC):
                self._warnings.append(f"{name} is full, so states go to the store, which is slower. {_ADVICE}")
            raise
        if used >= _WARN_AT * self.budget:
            self._warnings.append(f"{name} is past {_WARN_AT:.0%} of its {capacity.shown(self.budget)}. {_ADVICE}")

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings


class Membership:
    """A supervisor's hold on its host's folder. The last one to leave removes the folder."""

    def __init__(self, settings: Settings, fleet_id: str) -> None:
        self.folder = HostFolder(settings.shm_dir / f"tunefleet-{fleet_id}", settings.shm_budget)
        self._slots: dict[str, Any] = {}
        try:
            self._descriptor = self._hold()
            self.host = self._identify(settings.home)
        except OSError as error:
            raise InputError(f"Cannot use {settings.shm_dir}: {error.strerror}. Change TUNEFLEET_SHM_DIR.") from None

    def _hold(self) -> int:
        self.folder.make()
        descriptor = os.open(self.folder.root, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def _identify(self, home: Path) -> str:
        """The home remembers the id, so that after a reboot the controller need not wait for the old host."""
        path = self.folder.root / "id"
        remembered = home / "hosts" / digest(socket.gethostname(), str(self.folder.root))
        with FileLock(self.folder.root / "id.lock"):
            if not path.exists():
                if not remembered.exists():
                    write_atomically(remembered, secrets.token_hex(4).encode())
                write_atomically(path, remembered.read_bytes())
            return path.read_text()

    def renew(self) -> None:
        """Puts the folder back if it has been wiped."""
        if not (self.folder.root / "id").exists():
            os.close(self._descriptor)
            self._descriptor = self._hold()
            write_atomically(self.folder.root / "id", self.host.encode())
            for slot in list(self._slots):
                self._slots.pop(slot).release()
                self.take_slot(slot)

    def take_slot(self, slot: str) -> bool:
        """Claims a worker's name on this host, for as long as this process lives."""
        lock = FileLock(self.folder.root / f"{slot}.lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return False
        self._slots[slot] = lock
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
