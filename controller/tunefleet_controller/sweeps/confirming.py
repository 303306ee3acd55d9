"""Carries out `tunefleet confirm`: adds seeds to the best configurations of a sweep that has ended.

Each new run is a fresh clone with another seed, so it is never pruned, and submitting the spec again leaves it alone.
"""

import itertools
from collections.abc import Iterator

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.ranking import Standing
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec.cloning import clone_values
from tunefleet_common.spec.seeds import seed_of
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import Grouped, RunsAdded
from tunefleet_controller.sweeps.idempotency import Receipt
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.views import Views

_UNDER_WAY = ("waiting", "running")


class Confirmations:
    def __init__(self, controller: Controller, views: Views, run_creator: RunCreator) -> None:
        self._controller, self._views, self._run_creator = controller, views, run_creator

    def confirm(self, name: str, top: int, seeds: int, receipt: Receipt) -> str:
        """Returns the sweep's id. A configuration that has enough seeds, completed or under way, gets no more."""
        with self._run_creator.lock:
            view = self._views.named(name)
            _require_ended(view)
            grouped = self._run_creator.group(view.id, [], Definitions())
            for run in view.runs:
                run.configuration = grouped.configurations.get(run.id, run.configuration)
            leaders = _leaders(view, top)
            warm = [each.runs[0] for each in leaders if each.runs[0].start != "fresh"]
            lacking = [(each, _missing(each, seeds)) for each in leaders if each.runs[0].start == "fresh"]
            with self._controller.reading() as fleet:
                self._run_creator.require_room(fleet.sweeps[view.id], sum(count for _, count in lacking))
            wanted = [
                (standing, seed)
                for standing, count in lacking
                if count
                for seed in itertools.islice(self._unused_seeds(grouped, standing), count)
            ]
            definitions = self._controller.definitions
            values = [
                clone_values(definitions.runs[RunKey(view.id, standing.runs[0].id)].config, {"args.seed": seed})
                for standing, seed in wanted
            ]
            definition = definitions.sweeps[view.id].model_copy(deep=True)
            runs, added = self._run_creator.make(view.id, definition, values, afresh=True)
            for new, (standing, _) in zip(runs, wanted, strict=True):
                new.parent, new.configuration = min(run.id for run in standing.runs), standing.id
                new.pruning.is_exempt = True
            warnings = [
                f"Run {run.id} starts from another run's {run.start}, so it gets no more seeds." for run in warm
            ]
            added.receipts = receipt.of(view.id)
            self._controller.apply([grouped, RunsAdded(view.id, runs, warnings=warnings)], added)
        return view.id

    def _unused_seeds(self, grouped: Grouped, standing: Standing[RunView]) -> Iterator[int]:
        """The spec's seeds, and then 1, 2 and so on. The seed of a deleted run is not used again."""
        with self._controller.reading() as fleet:
            listed = fleet.sweeps[grouped.sweep].seeds
            used = {
                seed_of(self._controller.definitions.runs[run.key].config)
                for number, run in fleet.runs[grouped.sweep].items()
                if grouped.configurations.get(number, run.configuration) == standing.id
            }
        further = (seed for seed in itertools.count(1) if seed not in listed)
        return (seed for seed in itertools.chain(listed, further) if seed not in used)


def _require_ended(view: SweepView) -> None:
    """Seeds that were added earlier may still be training, so that an interrupted command can be given again."""
    is_training = any(run.state in _UNDER_WAY and run.parent is None for run in view.runs)
    if is_training or (view.trials_left and view.active):
        raise InputError(f"The sweep '{view.name}' is still training, so its leaders may change. Wait for it to end.")


def _leaders(view: SweepView, top: int) -> list[Standing[RunView]]:
    completed = [each for each in view.standings() if each.state == "completed" and each.mean is not None]
    completed = [each for each in completed if not each.runs[0].is_baseline]
    if not completed:
        raise InputError(f"No configuration of '{view.name}' has completed with a score, so none can be confirmed.")
    return completed[:top]


def _missing(standing: Standing[RunView], seeds: int) -> int:
    return max(0, seeds - sum(run.state in ("completed", *_UNDER_WAY) for run in standing.runs))
