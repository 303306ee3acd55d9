"""Keeps results in the store, where they can be read with the fleet down."""

from tunefleet_common.archive import Archive
from tunefleet_common.messages import RunKey
from tunefleet_common.results import SweepView
from tunefleet_controller.loop import Controller


class Archiver:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._archive = controller, Archive(controller.store)
        self._written: dict[RunKey, tuple[int, str]] = {}

    def __call__(self, sweep: SweepView, changed: set[int]) -> None:
        with self._controller.reading() as fleet:
            if fleet.sweeps[sweep.id].deleted:
                return
        for run in sweep.runs:
            key = RunKey(sweep.id, run.id)
            # A history is rewritten whole, so that is done a bounded number of times, not at every step.
            stage = (len(run.curve), run.state) if run.state == "running" else (run.step, run.state)
            if run.id in changed and (run.step or run.total_steps) and self._written.get(key) != stage:
                self._archive.write_history(key, self._controller.registry.history(key))
                self._written[key] = stage
        self._archive.write_sweep(sweep)
