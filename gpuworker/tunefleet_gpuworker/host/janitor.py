"""Cleans up a host's files: copies snapshots to the store as checkpoints, and removes the files that nothing needs."""

import time
from pathlib import Path

from filelock import FileLock
from redis import Redis

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import Checkpointed, CheckpointFailed, Saved, SnapshotEntry, SnapshotLost
from tunefleet_common.store import data_cache, formats, layout, store_of
from tunefleet_common.system.files import checksum, remove
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host.shared_memory import Membership, free

_RETRY_SECONDS = 2


def _is_sound(path: Path, snapshot: Saved) -> bool:
    return path.stat().st_size == snapshot.bytes and all(
        checksum(path, offset, part.bytes) == part.checksum for offset, part in snapshot.placed_parts
    )


class Janitor:
    """Works from the snapshot registry alone, so any pass may be repeated, and a new janitor can take over any time."""

    def __init__(self, redis: Redis, membership: Membership, settings: Settings) -> None:
        self._redis, self._membership, self._folder = redis, membership, membership.folder
        self._store, self._cache_dir = store_of(settings), settings.cache_dir
        self._copied: set[str] = set()
        self._committed: set[Path] = set()
        self._retry_at = 0.0
        self._kept_sweeps: set[str] | None = None

    def wait_and_tidy(self) -> None:
        self._redis.blpop(broker.janitor_key(self._membership.host), broker.BLOCK_SECONDS)
        self.tidy()

    def tidy(self, leaving: bool = False) -> None:
        """Makes one pass. With `leaving`, checkpoints every snapshot, and raises an OSError if a copy fails."""
        self._membership.renew()
        # Until a controller has filled Redis, every file would look like garbage.
        if not self._redis.exists(formats.RECORDS_KEY):
            return
        # One janitor works on a host at a time, so no file is removed while it is being copied.
        with FileLock(self._folder.root / "janitor.lock"):
            self._remove_unneeded_models()
            self._remove_unneeded_data()
            entries = self._remove_garbage()
            self._copied &= {entry.snapshot.id for entry in entries}
            for entry in entries if leaving or time.monotonic() >= self._retry_at else ():
                due = entry.checkpoint == "wanted" or (leaving and entry.checkpoint == "none")
                if due and entry.snapshot.id not in self._copied:
                    self._checkpoint(entry, leaving)
                    self._remove_garbage()  # Snapshots pile up during a slow copy.

    def _remove_garbage(self) -> list[SnapshotEntry]:
        """Removes the files with neither a registry entry nor a live lease, and returns this host's entries."""
        # List the files before reading Redis: a later file may belong to a lease that is granted after the read.
        files = {folder: list(folder.iterdir()) for folder in self._folder.snapshots.iterdir()}
        pipe = self._redis.pipeline().hvals(broker.SNAPSHOTS)
        for folder in files:
            pipe.exists(broker.lease_key(folder.name))
        registry, *leased = pipe.execute()
        entries = [entry for entry in map(SnapshotEntry.model_validate_json, registry) if self._is_mine(entry)]
        registered = {self._path(entry).parent: entry.snapshot.step for entry in entries}
        for folder, is_leased in zip(files, leased, strict=True):
            step = registered.get(folder)
            for file in files[folder]:
                if (step is not None and int(file.stem) < step) or (int(file.stem) != step and not is_leased):
                    # A file that was never committed is not reused: a worker that lost its lease may still write to it.
                    if file in self._committed:
                        self._folder.make_spare(file)
                    else:
                        free(file)
            if step is None and not is_leased:
                remove(folder)
        self._committed = set(map(self._path, entries))
        for spare in list(self._folder.spares.iterdir())[self._membership.workers if entries else 0 :]:
            free(spare)
        return entries

    def _remove_unneeded_models(self) -> None:
        if folders := list(self._folder.models.iterdir()):
            needed = self._redis.smembers(broker.NEEDED_MODELS)
            for folder in folders:
                if folder.name not in needed:
                    remove(folder)

    def _remove_unneeded_data(self) -> None:
        """Frees the tokenized data of the sweeps that have been deleted, or that `tunefleet gc` has gone through."""
        kept = data_cache.sweeps_that_need_data(self._redis)
        if self._kept_sweeps is None or self._kept_sweeps - kept:
            data_cache.remove_unneeded(self._redis, self._cache_dir)
        self._kept_sweeps = kept

    def _is_mine(self, entry: SnapshotEntry) -> bool:
        return entry.snapshot.host == self._membership.host

    def _path(self, entry: SnapshotEntry) -> Path:
        return self._folder.snapshots / entry.snapshot.location

    def _checkpoint(self, entry: SnapshotEntry, leaving: bool) -> None:
        snapshot, path = entry.snapshot, self._path(entry)
        location = layout.checkpoint(entry.run, snapshot.id)
        try:
            # A damaged snapshot must not replace a sound checkpoint.
            if path.exists() and not _is_sound(path, snapshot):
                free(path)
            self._store.require_reachable()
            self._store.put(path, location)
        except OSError as error:
            if not path.exists():
                broker.send(self._redis, SnapshotLost(run=entry.run, id=snapshot.id))
                return
            if leaving:
                raise
            reason = error.strerror.partition(":")[0] if error.strerror else error.__cause__ or error
            message = f"Checkpoints cannot be written to {self._store.url} ({reason!s:.300}). The fleet keeps trying."
            broker.send(self._redis, CheckpointFailed(run=entry.run, message=message))
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            checkpoint = snapshot.model_copy(update={"host": None, "location": location})
            broker.send(self._redis, Checkpointed(run=entry.run, checkpoint=checkpoint))
            self._copied.add(snapshot.id)
