"""Removes from the store what deleted runs had, and what crashes have left behind."""

from contextlib import suppress

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import Store, layout
from tunefleet_common.system.files import remove_abandoned
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.run_creation import Intake


def _at_rest(run: Run) -> bool:
    """Whether no worker and no janitor is writing anything of the run's that could still be committed."""
    return not run.leased and run.saves.snapshot is None


def remove_sweep(store: Store, sweep_id: str) -> None:
    """The records go first, so that what a crash leaves of it is never taken for a whole sweep."""
    for location in (layout.records(sweep_id), layout.summary(sweep_id), layout.sweep(sweep_id)):
        store.remove(location)


class StoreCleaner:
    """It shares a thread with the archiver, which could otherwise write again what has just been removed."""

    def __init__(self, controller: Controller, intake: Intake) -> None:
        self._controller, self._intake, self._store = controller, intake, controller.store
        self._deleted_sweeps: int | None = None

    def sweep(self, sweep_id: str) -> bool:
        """Removes the sweep if it has been deleted, and says whether it is gone."""
        with self._controller.reading() as fleet:
            if sweep_id not in fleet.sweeps:  # It was lost with Redis's data.
                return True
            deleted_sweeps = sum(sweep.deleted for sweep in fleet.sweeps.values())
            gone = fleet.sweeps[sweep_id].deleted
        if gone:
            remove_sweep(self._store, sweep_id)
        if deleted_sweeps != self._deleted_sweeps:
            self._sweep_uploads()
            self._deleted_sweeps = deleted_sweeps
        return gone

    def sweep_run(self, key: RunKey, discarded: set[str], archived: set[str]) -> None:
        """`archived` are the locations that the store's copy of the run's record names."""
        for location in (discarded | self._leftovers(key)) - archived:
            with suppress(OSError):  # What is missed here is found when the controller next starts.
                self._store.remove(location)

    def _leftovers(self, key: RunKey) -> set[str]:
        with self._controller.reading() as fleet:
            if not _at_rest(run := fleet.run(key)) or (run.active and not run.progress.total_steps):
                return set()
            if run.state == "deleted":
                return {layout.run(key)}
        # They are listed first: what is written later may be committed later.
        folders = (layout.checkpoints(key), layout.models(key))
        present = {f"{folder}/{name}" for folder in folders for name in self._store.names(folder)}
        remove_abandoned(self._store.workspace / layout.run(key))
        with self._controller.reading() as fleet:
            return present - run.locations if _at_rest(run := fleet.run(key)) else set()

    def _sweep_uploads(self) -> None:
        with self._intake.lock:
            with self._controller.reading() as fleet:
                kept = {sweep.id for sweep in fleet.sweeps.values() if not sweep.deleted}
            self._intake.uploads.keep_only(self._controller.definitions.uploads(kept))
