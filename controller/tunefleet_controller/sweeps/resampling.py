"""Has workers resample the user's metric of an ended sweep or evaluation, since only workers run users' code.

The work is a temporary sweep, with a run for each run to resample, so it is scheduled, retried and stored like any
other. Its results are added to the runs' predictions, and it is then deleted.
"""

import math
import statistics
from collections.abc import Iterable

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.predictions import RESAMPLES_DONE, Resampled
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.store import layout
from tunefleet_common.store.archive import read_predictions
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import Delete, Submitted
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.sweeps.submissions import new_id
from tunefleet_controller.views import Views

_PREFIX = "resampling "
_WAIT_SECONDS = 30


def resampled_by(sweep: Sweep) -> str | None:
    """The id of the sweep that this temporary sweep works for. None for any other sweep."""
    return sweep.name.removeprefix(_PREFIX) if sweep.purpose == "resample" else None


def _checked(resampled: Resampled, metric: str, logged: float | None) -> Resampled:
    """Keeps the resamples only if they are of the score that the run logged, give or take half a standard error."""
    values = [value for value in resampled.resamples.get(metric, ()) if value is not None]
    if logged is None or not values:
        return resampled
    if math.isclose(resampled.scores[metric], logged, rel_tol=1e-6, abs_tol=statistics.pstdev(values) / 2):
        return resampled
    return Resampled(problem=f"metrics.function gave another {metric} when it scored the same texts again")


class Resampler:
    def __init__(self, controller: Controller, views: Views, run_creator: RunCreator) -> None:
        self._controller, self._views, self._run_creator = controller, views, run_creator

    def __call__(self, sweep_id: str, _: Iterable[int]) -> None:
        with self._controller.reading() as fleet:
            if sweep_id not in fleet.sweeps or fleet.sweeps[sweep_id].purpose == "estimate":
                return
            served_id = resampled_by(fleet.sweeps[sweep_id]) or sweep_id
            is_gone = served_id not in fleet.sweeps or fleet.sweeps[served_id].deleted
            if fleet.is_active(sweep_id) and not is_gone:
                return
            helpers = [id for id, each in fleet.sweeps.items() if not each.deleted and resampled_by(each) == served_id]
            if is_gone:
                for helper in helpers:
                    self._controller.apply([Delete(helper, None)])
                return
            if any(map(fleet.is_active, helpers)):
                return
            count = len(fleet.runs.get(served_id, ()))
        for helper in helpers:
            self._collect(helper, served_id)
        configs = (self._controller.definitions.runs[RunKey(served_id, n)].config for n in range(1, count + 1))
        if any(config.metrics and config.metrics.function and config.metrics.resample for config in configs):
            view = self._views.sweep(served_id)
            if not view.active and (unresampled := self._views.ties.verdict(view, _WAIT_SECONDS).unresampled):
                self._submit(view, unresampled)

    def _submit(self, view: SweepView, numbers: list[int]) -> None:
        definitions, id = self._controller.definitions, new_id(f"{view.name} resampling")
        locations = {run.id: run.predictions for run in view.runs}
        definition = definitions.sweeps[view.id].model_copy(update={"evaluated_sweep": None}, deep=True)
        runs, added = [], Definitions({id: definition})
        for position, number in enumerate(numbers, 1):
            resampled = added.runs[RunKey(id, position)] = definitions.runs[RunKey(view.id, number)]
            run = Run(RunKey(id, position), [model.key for model in resampled.config.models], start=id)
            run.parent, run.model_to_score = number, locations[number]
            runs.append(run)
        sweep = Sweep(id, _PREFIX + view.id, view.owner, 1, {RESAMPLES_DONE: "max"}, trackers=[], purpose="resample")
        sweep.priority = view.priority
        with self._run_creator.lock:  # The cleaner goes through all definitions under this lock.
            self._controller.apply([Submitted(sweep, runs)], added)

    def _collect(self, helper_id: str, served_id: str) -> None:
        with self._controller.reading() as fleet:
            outcomes = [(run.key, run.model_to_score, run.failures.error) for run in fleet.runs[helper_id].values()]
        store, view = self._controller.store, self._views.sweep(served_id)
        logged = {run.predictions: run.score for run in view.runs}
        for key, location, error in outcomes:
            if content := store.find(layout.resampled(key)):
                resampled = _checked(Resampled.model_validate_json(content), view.metric, logged.get(location))
            else:
                resampled = Resampled(
                    problem=f"resampling the metric failed ({(error or 'it was stopped').rstrip('.')})"
                )
            with self._controller.archiving:  # Keeps the file from being removed as obsolete meanwhile.
                self._controller.store_ownership.require()
                if location and (predictions := read_predictions(store, location)):
                    predictions.resampled = resampled
                    store.write(location, predictions.model_dump_json().encode())
        self._views.ties.forget(served_id)
        self._controller.apply([Delete(helper_id, None)])
