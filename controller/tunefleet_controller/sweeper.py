"""Removes from the store what deleted runs had, and what crashes have left behind."""

from contextlib import suppress

from tunefleet_common.messages import RunKey
from tunefleet_common.store import remove, remove_abandoned
from tunefleet_controller.intake import Intake
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.state import Run


def _at_rest(run: Run) -> bool:
    """Whether no worker and no janitor is writing anything of the run's that could still be committed."""
    return not run.leased and run.snapshot is None


class Sweeper:
    """It shares a thread with the archiver, which could otherwise write again what has just been removed."""

    def __init__(self, controller: Controller, intake: Intake) -> None:
        self._controller, self._intake, self._store = controller, intake, controller.store
        self._deleted_sweeps: int | None = None

    def sweep(self, sweep_id: str) -> bool:
        """Removes what the sweep has let go of. True if that is all, because it has been deleted."""
        with self._controller.reading() as fleet:
            deleted_sweeps = sum(sweep.deleted for sweep in fleet.sweeps.values())
            gone, discarded = fleet.sweeps[sweep_id].deleted, self._controller.discarded.pop(sweep_id, [])
        for path in [self._store.sweep(sweep_id)] if gone else map(self._store.path, discarded):
            with suppress(OSError):  # What is missed here is found when its run comes to rest.
                remove(path)
        if deleted_sweeps != self._deleted_sweeps:
            self._sweep_uploads()
            self._deleted_sweeps = deleted_sweeps
        return gone

    def sweep_run(self, key: RunKey) -> None:
        with self._controller.reading() as fleet:
            if not _at_rest(run := fleet.run(key)) or (run.active and not run.total_steps):
                return
        present = self._store.saves(key)  # Listed first: what is written later may be committed later.
        with self._controller.reading() as fleet:
            if not _at_rest(run := fleet.run(key)):
                return
            counted = {*run.written.values(), *(each.location for each in (run.checkpoint, run.origin) if each)}
            unwanted = [key.location] if run.state == "deleted" else set(present) - counted
        for location in unwanted:
            remove(self._store.path(location))
        remove_abandoned(self._store.path(key.location))

    def _sweep_uploads(self) -> None:
        with self._intake.lock:
            with self._controller.reading() as fleet:
                kept = {sweep.id for sweep in fleet.sweeps.values() if not sweep.deleted}
            self._intake.uploads.keep_only(self._controller.definitions.uploads(kept))
