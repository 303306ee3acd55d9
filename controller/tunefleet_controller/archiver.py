"""Keeps results in the store, where they can be read with the fleet down."""

from tunefleet_common.archive import Archive
from tunefleet_common.messages import RunKey
from tunefleet_common.results import SweepView
from tunefleet_common.store import remove
from tunefleet_controller.loop import Controller


class Archiver:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._archive = controller, Archive(controller.store)
        self._written: dict[RunKey, tuple[int, str]] = {}

    def __call__(self, sweep: SweepView, changed: set[int]) -> None:
        store = self._controller.store
        with self._controller.reading() as fleet:
            deleted = fleet.sweeps[sweep.id].deleted
        # This thread may have written them again just after they were deleted.
        if deleted:
            remove(store.sweep(sweep.id))
            return
        for number in changed - {run.id for run in sweep.runs}:
            remove(store.path(RunKey(sweep.id, number).location))
        for run in sweep.runs:
            key = RunKey(sweep.id, run.id)
            # A history is rewritten whole, so that is done a bounded number of times, not at every step.
            stage = (len(run.curve), run.state) if run.state == "running" else (run.step, run.state)
            if run.id in changed and (run.step or run.total_steps) and self._written.get(key) != stage:
                self._archive.write_history(key, self._controller.registry.history(key))
                self._written[key] = stage
        self._archive.write_sweep(sweep)
