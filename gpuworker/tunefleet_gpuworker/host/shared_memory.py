"""Manages a host's folder in shared memory. Workers that see the same folder count as one host."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import socket
from collections.abc import Container, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunefleet_common.errors import InputError
from tunefleet_common.spec.strict import digest
from tunefleet_common.system import capacity
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host import slurm_job

_WARN_AT = 0.8
_ADVICE = "Raise TUNEFLEET_SHM_BUDGET or the size of the shared memory, or lower search.concurrent."


def _sizes(folder: str | Path) -> Iterator[tuple[int, int]]:
    """Each file's inode and size."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # The janitor may have just removed the file.
                yield from _sizes(entry.path) if entry.is_dir() else [(entry.inode(), entry.stat().st_size)]


def free(path: Path) -> None:
    """Removes a snapshot or a spare file, and frees its memory even if a worker has the file mapped."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        path.unlink()  # Unlink first, so as not to truncate a spare that a worker has just taken.
        file.truncate(0)


class HostFolder:
    """Holds the host's snapshots and shared models.

    May be wiped at any time: systemd does so when the user logs out.
    """

    def __init__(self, root: Path, wanted_budget: int | None) -> None:
        self.root, self.budget = root, capacity.shm_budget(root, wanted_budget)
        self.snapshots = root / "snapshots"
        self.models = root / "models"
        """Holds a folder for each model that was made here, named by the model's key."""
        self.spares = root / "spares"
        self.warnings: list[str] = []

    @staticmethod
    def snapshot_location(lease: str, step: int) -> str:
        return f"{lease}/{step}.safetensors"

    def make(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.root.lstat().st_uid != os.getuid():  # Workers load pickles from this folder.
            raise PermissionError(errno.EPERM, f"{self.root} belongs to another user")
        self.root.chmod(0o700)
        for folder in (self.snapshots, self.models, self.spares):
            folder.mkdir(exist_ok=True)

    def inodes(self) -> set[int]:
        return set(dict(_sizes(self.root)))

    def reserve(self, path: Path, size: int, mapped: Container[int] | None = None) -> None:
        """Makes a file of `size` bytes, or raises an OSError if the budget or the memory has no room.

        If `mapped` is given, an existing spare file is reused. Spares whose inodes are in `mapped` are preferred.
        """
        self.make()
        name = f"Shared memory on {socket.gethostname()}"
        try:
            with FileLock(self.root / "budget.lock", poll_interval=0.001):
                used, had, surplus = self._claim(path, size, mapped)
            # Allocating and freeing pages takes seconds for a large state, so both happen outside the lock.
            for spare in surplus:
                free(spare)
            with path.open("r+b") as file:
                if had < size:
                    os.posix_fallocate(file.fileno(), had, size - had)
                file.truncate(size)
        except OSError as error:
            free(path)
            if self.budget and error.errno in (errno.ENOMEM, errno.ENOSPC):
                self.warnings.append(f"{name} is full, so states go to the store, which is slower. {_ADVICE}")
            raise
        if used >= _WARN_AT * self.budget:
            self.warnings.append(f"{name} is past {_WARN_AT:.0%} of its {capacity.shown(self.budget)}. {_ADVICE}")

    def _claim(self, path: Path, size: int, mapped: Container[int] | None) -> tuple[int, int, list[Path]]:
        """Extends the file to at least `size` bytes, so that it counts towards the budget, but allocates no pages.

        Returns the bytes in use without the spares, the bytes that the file has pages for, and the spares to free.
        """
        if (used := size + sum(dict(chain(_sizes(self.snapshots), _sizes(self.models))).values())) > self.budget:
            raise OSError(errno.ENOMEM, f"its budget of {capacity.shown(self.budget)} is used up")
        path.parent.mkdir(exist_ok=True)
        spares = dict(_sizes(self.spares))
        if spares and mapped is not None:
            chosen = min(spares, key=lambda inode: abs(spares[inode] - size) + size * (inode not in mapped) / 2)
            with contextlib.suppress(FileNotFoundError):
                (self.spares / str(chosen)).rename(path)
            del spares[chosen]
        with path.open("ab") as file:
            had = file.tell()
            file.truncate(max(had, size))
        spares_fit = used + sum(spares.values()) <= self.budget
        return used, had, [] if spares_fit else [self.spares / str(inode) for inode in spares]

    def make_spare(self, snapshot: Path) -> None:
        """Keeps an obsolete snapshot's file for reuse, so that the next snapshot needs no new pages."""
        with contextlib.suppress(FileNotFoundError):
            snapshot.rename(self.spares / str(snapshot.stat().st_ino))

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings


def _remove_if_abandoned(folder: Path) -> None:
    """Frees the memory of a Slurm job that was killed. A running job holds a lock on its folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.getuid() and (folder / "id").exists():  # Else it is not yet locked.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)


class Membership:
    """A supervisor's shared lock on its host's folder. The last supervisor to leave removes the folder."""

    def __init__(self, settings: Settings) -> None:
        # The folder is named after the store, which has one fleet at a time and outlives Redis. So the next fleet finds
        # the folder and cleans it up.
        name = f"tunefleet-{digest(settings.store_url)[:8]}"
        # Each Slurm job is a host of its own: it has its own limit on memory, and may see only its own GPUs, from 0.
        self.folder = HostFolder(settings.shm_dir / (name + slurm_job.suffix()), settings.shm_budget)
        self._locks: dict[str, Any] = {}
        self._name, self.home = "", settings.home
        try:
            self._descriptor = self._hold()
            self.host = self._identify(settings.home)
        except OSError as error:
            raise InputError(f"Cannot use {settings.shm_dir}: {error.strerror}. Change TUNEFLEET_SHM_DIR.") from None
        for folder in settings.shm_dir.glob(f"{name}-job*"):
            _remove_if_abandoned(folder)

    def _hold(self) -> int:
        self.folder.make()
        descriptor = os.open(self.folder.root, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def _identify(self, home: Path) -> str:
        """Returns the host's id. The home keeps a copy, so after a reboot the controller awaits no vanished host."""
        path = self.folder.root / "id"
        place = digest(socket.gethostname(), str(self.folder.root))
        remembered = home / "hosts" / place
        with FileLock(self.folder.root / "id.lock"):
            if slurm_job.suffix():  # The node and the job tell the host, so no file piles up in the home for each job.
                write_atomically(path, place[:8].encode())
            elif not path.exists():
                if not remembered.exists():
                    write_atomically(remembered, secrets.token_hex(4).encode())
                write_atomically(path, remembered.read_bytes())
            return path.read_text()

    def note_name(self, name: str) -> None:
        """Keeps the host's name where the health check finds it, also after Redis has lost its data."""
        self._name = name
        write_atomically(self.folder.root / "name", name.encode())

    def renew(self) -> None:
        """Recreates the folder if it has been wiped."""
        if not (self.folder.root / "id").exists():
            os.close(self._descriptor)
            self._descriptor = self._hold()
            write_atomically(self.folder.root / "id", self.host.encode())
            self.note_name(self._name)
            for name in list(self._locks):
                self._locks.pop(name).release()
                self._lock(name)

    def take_device(self, name: str, slots: int) -> bool:
        """Claims a device's name on this host, for as long as this process lives. Each worker gets a lock file."""
        if not self._lock(name):
            return False
        for slot in range(1, slots):
            self._lock(f"{name}-slot{slot}")
        return True

    def _lock(self, name: str) -> bool:
        lock = FileLock(self.folder.root / f"{name}.lock", thread_local=False)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return False
        self._locks[name] = lock
        return True

    @property
    def workers(self) -> int:
        """The number of workers on this host, including the workers of other supervisors."""
        return len(list(self.folder.root.glob("[cg]pu*.lock")))

    def is_last(self) -> bool:
        """Releases the lock on the folder, and returns whether no other supervisor holds it."""
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def remove(self) -> None:
        shutil.rmtree(self.folder.root, ignore_errors=True)
