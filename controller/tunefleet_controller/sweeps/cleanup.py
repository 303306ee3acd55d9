"""Removes deleted sweeps and runs, obsolete files and the leftovers of crashes from the store."""

from contextlib import suppress

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.store import Store, layout
from tunefleet_common.system.files import remove_abandoned
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.run_creation import RunCreator


def _at_rest(run: Run) -> bool:
    """Whether no worker or janitor is writing a file of the run that could still be committed."""
    return not run.leased and run.saves.snapshot is None


def remove_sweep(store: Store, sweep_id: str) -> None:
    """Removes the records first, so that a folder that a crash left half removed is never read as a whole sweep."""
    for location in (layout.records(sweep_id), layout.summary(sweep_id), layout.sweep(sweep_id)):
        store.remove(location)


class StoreCleaner:
    """Runs under the lock `archiving`. Without it, the archiver could rewrite files that were just removed."""

    def __init__(self, controller: Controller, run_creator: RunCreator) -> None:
        self._controller, self._run_creator, self._store = controller, run_creator, controller.store
        self._deleted_sweeps: int | None = None

    def clean_sweep(self, sweep_id: str) -> bool:
        """Removes the sweep if it has been deleted, and says whether it is gone."""
        with self._controller.reading() as fleet:
            if sweep_id not in fleet.sweeps:  # The sweep was lost with Redis's data.
                return True
            deleted_sweeps = sum(sweep.deleted for sweep in fleet.sweeps.values())
            gone = fleet.sweeps[sweep_id].deleted
        if gone:
            remove_sweep(self._store, sweep_id)
        if deleted_sweeps != self._deleted_sweeps:
            self._remove_unused_uploads()
            self._deleted_sweeps = deleted_sweeps
        return gone

    def clean_run(self, key: RunKey, discarded: set[str], archived: set[str]) -> None:
        """Removes the run's obsolete files, except `archived`: the locations that the run's stored record names."""
        for location in (discarded | self._leftovers(key)) - archived:
            with suppress(OSError):  # What is missed here is found when the controller next starts.
                self._store.remove(location)

    def _leftovers(self, key: RunKey) -> set[str]:
        with self._controller.reading() as fleet:
            if not _at_rest(run := fleet.run(key)) or (run.active and not run.progress.total_steps):
                return set()
            if run.state == "deleted":
                return {layout.run(key)}
        # List the files before reading the record again: a file that is written later may still be committed.
        folders = (layout.checkpoints(key), layout.models(key), layout.predictions_folder(key))
        present = {f"{folder}/{name}" for folder in folders for name in self._store.names(folder)}
        remove_abandoned(self._store.workspace / layout.run(key))
        with self._controller.reading() as fleet:
            return present - run.locations if _at_rest(run := fleet.run(key)) else set()

    def _remove_unused_uploads(self) -> None:
        with self._run_creator.lock:
            with self._controller.reading() as fleet:
                kept = {sweep.id for sweep in fleet.sweeps.values() if not sweep.deleted}
            self._run_creator.uploads.keep_only(self._controller.definitions.uploads(kept))
