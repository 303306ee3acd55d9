"""Keeps results in the store, where they can be read with the fleet down."""

from tunefleet_common.archive import Archive
from tunefleet_common.messages import RunKey
from tunefleet_common.results import SweepView
from tunefleet_common.store import write_atomically
from tunefleet_controller.definitions import StoredDefinitions
from tunefleet_controller.loop import Controller


class Archiver:
    def __init__(self, controller: Controller) -> None:
        self._controller, self._archive = controller, Archive(controller.store)
        self._defined: dict[str, int] = {}
        self._written: dict[RunKey, tuple[int, str]] = {}

    def __call__(self, sweep: SweepView, changed: set[int]) -> None:
        with self._controller.reading() as fleet:
            if fleet.sweeps[sweep.id].deleted:
                return
            count = len(fleet.runs[sweep.id])
        if self._defined.get(sweep.id) != count:
            self._write_definitions(sweep.id, count)
        for run in sweep.runs:
            key = RunKey(sweep.id, run.id)
            # A history is rewritten whole, so that is done a bounded number of times, not at every step.
            stage = (len(run.curve), run.state) if run.state == "running" else (run.step, run.state)
            if run.id in changed and (run.step or run.total_steps) and self._written.get(key) != stage:
                self._archive.write_history(key, self._controller.registry.histories.whole(key))
                self._written[key] = stage
        self._archive.write_sweep(sweep)

    def _write_definitions(self, sweep_id: str, count: int) -> None:
        definitions = self._controller.definitions
        runs = {number: definitions.runs[RunKey(sweep_id, number)] for number in range(1, count + 1)}
        stored = StoredDefinitions(sweep=definitions.sweeps[sweep_id], runs=runs)
        write_atomically(self._controller.store.definitions(sweep_id), stored.model_dump_json().encode())
        self._defined[sweep_id] = count
