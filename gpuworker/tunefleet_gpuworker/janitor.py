"""Looks after a host's snapshots: copies them to the store as checkpoints, and removes those that do not count."""

import contextlib
import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunefleet_common import broker
from tunefleet_common.messages import Checkpointed, SnapshotEntry
from tunefleet_common.store import Store, remove, replacing
from tunefleet_gpuworker.shm import HostFolder

log = logging.getLogger(__name__)


class Janitor:
    """Works from the registry alone, so it needs no memory of its own and any pass may be repeated."""

    def __init__(self, redis: Any, folder: HostFolder, store: Store) -> None:
        self._redis, self._folder, self._store = redis, folder, store
        self._host = folder.host
        self._copied: set[str] = set()

    def wait_and_tidy(self) -> None:
        self._redis.blpop(broker.janitor_key(self._host), broker.BLOCK_SECONDS)
        self.tidy()

    def tidy(self, checkpoint_all: bool = False) -> None:
        # One janitor works on a host at a time, so no file is removed while it is being copied.
        with FileLock(self._folder.root / "janitor.lock"):
            self._remove_unneeded_models()
            entries = self._remove_garbage()
            self._copied &= {entry.snapshot.id for entry in entries}
            for entry in entries:
                due = entry.checkpoint == "wanted" or (checkpoint_all and entry.checkpoint == "none")
                if due and entry.snapshot.id not in self._copied:
                    self._write_checkpoint(entry)
                    self._copied.add(entry.snapshot.id)
                    self._remove_garbage()  # Snapshots pile up during a slow copy.

    def _remove_garbage(self) -> list[SnapshotEntry]:
        """Removes the files with neither a registry entry nor a live lease, and returns this host's entries."""
        # The files are listed first. One that is written later may belong to a lease that is granted later.
        files = {folder: list(folder.iterdir()) for folder in self._folder.snapshots.iterdir()}
        pipe = self._redis.pipeline().hvals(broker.SNAPSHOTS)
        for folder in files:
            pipe.exists(broker.lease_key(folder.name))
        registry, *leased = pipe.execute()
        entries = [entry for entry in map(SnapshotEntry.model_validate_json, registry) if self._is_mine(entry)]
        registered = {self._path(entry).parent: entry.snapshot for entry in entries}
        for folder, is_leased in zip(files, leased, strict=True):
            snapshot = registered.get(folder)
            if snapshot is None and not is_leased:
                remove(folder)
            for file in files[folder] if snapshot else []:
                if snapshot and file.stem.isdigit() and int(file.stem) < snapshot.step:
                    remove(file)
        return entries

    def _remove_unneeded_models(self) -> None:
        if folders := list(self._folder.models.iterdir()):
            needed = self._redis.smembers(broker.NEEDED_MODELS)
            for folder in folders:
                if folder.name not in needed:
                    remove(folder)

    def _is_mine(self, entry: SnapshotEntry) -> bool:
        return entry.snapshot.host == self._host

    def _path(self, entry: SnapshotEntry) -> Path:
        return self._folder.snapshots / entry.snapshot.location

    def _write_checkpoint(self, entry: SnapshotEntry) -> None:
        location = self._store.checkpoint_location(entry.run, entry.snapshot.id)
        # A snapshot that is gone is noticed by the worker that next needs it.
        with contextlib.suppress(FileNotFoundError), self._path(entry).open("rb") as source:
            sha256 = hashlib.file_digest(source, "sha256").hexdigest()
            with replacing(self._store.path(location)) as partial:
                shutil.copyfile(self._path(entry), partial)
            checkpoint = entry.snapshot.model_copy(update={"host": None, "location": location, "sha256": sha256})
            broker.send(self._redis, Checkpointed(run=entry.run, checkpoint=checkpoint))
