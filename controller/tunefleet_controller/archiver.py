"""Keeps results in the store, where they can be read with the fleet down."""

from collections.abc import Iterable

from tunefleet_common.archive import Archive
from tunefleet_common.messages import RunKey
from tunefleet_common.results import RunView
from tunefleet_common.store import write_atomically
from tunefleet_controller.definitions import StoredDefinitions
from tunefleet_controller.follower import for_each
from tunefleet_controller.loop import Controller
from tunefleet_controller.sweeper import Sweeper
from tunefleet_controller.views import Views


class Archiver:
    def __init__(self, controller: Controller, views: Views, sweeper: Sweeper) -> None:
        self._controller, self._views, self._sweeper = controller, views, sweeper
        self._archive = Archive(controller.store)
        self._defined: dict[str, int] = {}
        self._written: dict[RunKey, tuple[int, str]] = {}

    def __call__(self, sweep_id: str, changed: Iterable[int]) -> None:
        if self._sweeper.sweep(sweep_id):
            return
        sweep = self._views.sweep(sweep_id)
        with self._controller.reading() as fleet:
            count = len(fleet.runs[sweep_id])
        if self._defined.get(sweep_id) != count:
            self._write_definitions(sweep_id, count)
        runs = {run.id: run for run in sweep.runs}
        try:
            for_each(changed, lambda number: self._keep_run(RunKey(sweep_id, number), runs.get(number)))
        finally:
            self._archive.write_sweep(sweep)

    def _keep_run(self, key: RunKey, run: RunView | None) -> None:
        self._sweeper.sweep_run(key)
        if run is None:
            return
        # A history is rewritten whole, so that is done a bounded number of times, not at every step.
        stage = (len(run.curve), "on a worker") if run.worker else (run.step, run.state)
        if (run.step or run.total_steps) and self._written.get(key) != stage:
            self._archive.write_history(key, self._controller.registry.histories.whole(key))
            self._written[key] = stage

    def _write_definitions(self, sweep_id: str, count: int) -> None:
        definitions = self._controller.definitions
        runs = {number: definitions.runs[RunKey(sweep_id, number)] for number in range(1, count + 1)}
        stored = StoredDefinitions(sweep=definitions.sweeps[sweep_id], runs=runs)
        write_atomically(self._controller.store.definitions(sweep_id), stored.model_dump_json().encode())
        self._defined[sweep_id] = count
