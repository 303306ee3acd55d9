"""Tracks which hosts are alive, and so which snapshots can still be reached and how large a group can be."""

import math

from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.topology import group_sizes


class Hosts:
    """A host is alive while it has a worker or its supervisor reports. Silence alone never drops a snapshot."""

    def __init__(self, fleet: Fleet, lease_seconds: float) -> None:
        self._fleet, self._lease_seconds = fleet, lease_seconds
        self._heard_at: dict[str, float] = {}
        self._recovered_at = -math.inf
        self._smaller_since: float | None = None

    def note_alive(self, host: str, now: float) -> None:
        self._heard_at[host] = now

    def note_recovered(self, now: float) -> None:
        self._recovered_at, self._smaller_since = now, None

    def note_left(self, host: str) -> None:
        """Drops the host's snapshots after its last worker has left cleanly, which frees its shared memory."""
        if host not in self._with_workers():
            for run in list(self._fleet.in_shm.values()):
                if run.saves.snapshot and run.saves.snapshot.host == host:
                    run.saves.snapshot = None
                    self._fleet.touch(run)

    def review(self, now: float) -> None:
        self._review_snapshots(now)
        self._review_largest_group(now)

    def _review_largest_group(self, now: float) -> None:
        """Follows a rise at once, but a fall only once it has lasted: a host's workers come and go one by one."""
        sizes = group_sizes(worker for worker in self._fleet.workers.values() if worker.usable)
        largest, known = max(sizes.values(), default=0), self._fleet.largest_group
        if largest == 0 or (known is not None and largest >= known):
            self._smaller_since = None
        elif self._smaller_since is None:
            self._smaller_since = now
        has_lasted = self._smaller_since is not None and now - self._smaller_since >= self._lease_seconds / 3
        if has_lasted or (known is not None and largest > known):
            self._fleet.set_largest_group(largest)
            self._smaller_since = None

    def _review_snapshots(self, now: float) -> None:
        """Marks the runs whose hosts have gone silent as stranded, and clears the mark when a host is back."""
        cutoff = now - self._lease_seconds
        present = self._with_workers() | {host for host, heard_at in self._heard_at.items() if heard_at >= cutoff}
        has_listened = self._recovered_at < cutoff
        for run in list(self._fleet.in_shm.values()):
            is_silent = run.saves.snapshot is not None and run.saves.snapshot.host not in present
            if is_silent != run.saves.is_stranded and (has_listened or not is_silent):
                run.saves.is_stranded = is_silent
                self._fleet.touch(run)

    def _with_workers(self) -> set[str]:
        return {worker.info.host for worker in self._fleet.workers.values()}
