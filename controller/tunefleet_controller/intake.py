"""Makes runs: numbers them, pins what they name, and draws those that a search wants."""

import itertools
import threading
from functools import partial
from pathlib import Path
from typing import Any

from tunefleet_common.catalog import Catalog, load_catalog
from tunefleet_common.config import RunConfig
from tunefleet_common.errors import Fault, InputError, SpecError
from tunefleet_common.limits import MAX_RUNS
from tunefleet_common.lookup import ask_a_host, look_up
from tunefleet_common.messages import RunKey
from tunefleet_common.pinning import pin_all
from tunefleet_common.space import Tree
from tunefleet_common.spec import as_config, by_content
from tunefleet_controller import search
from tunefleet_controller.definitions import Definitions, RunDefinition, SweepDefinition
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.events import RunsAdded
from tunefleet_controller.scheduler.state import Run, Sweep
from tunefleet_controller.uploads import Uploads


class Intake:
    def __init__(self, controller: Controller, redis: Any, cache_dir: Path) -> None:
        self._controller, self._redis, self._cache_dir = controller, redis, cache_dir
        self.uploads = Uploads(controller.store, redis)
        self.lock = threading.RLock()
        """Held from numbering runs until they are committed."""

    @property
    def catalog(self) -> Catalog:
        return load_catalog(self._cache_dir)

    def pin(self, definition: SweepDefinition, configs: list[RunConfig]) -> list[RunConfig]:
        with self._controller.reading() as fleet:
            has_hosts = any(not worker.leaving for worker in fleet.workers.values())
        ask = partial(ask_a_host, self._redis) if has_hosts else look_up
        return pin_all(configs, self._controller.store, ask, definition.pins)

    def require_room(self, sweep: Sweep, more: int) -> None:
        """The trials that the sweep has left count as its runs, so that a search never comes to the limit."""
        with self._controller.reading() as fleet:
            total = len(fleet.runs[sweep.id]) + sweep.trials_left + more
        if total > MAX_RUNS:
            raise InputError(
                f"The sweep '{sweep.name}' would have {total:,} runs, with those that were stopped or deleted, and "
                f"the limit is {MAX_RUNS:,}. Go on in a sweep of another name."
            )

    def make(self, sweep_id: str, definition: SweepDefinition, values: list[Tree]) -> tuple[list[Run], Definitions]:
        """The sweep's next runs, and what to commit with them."""
        faults: list[Fault] = []
        configs = [config for each in values if (config := as_config(definition.trainer, each, faults))]
        if faults:
            raise SpecError(faults)
        with self._controller.reading() as fleet:
            first = len(fleet.runs.get(sweep_id, ())) + 1
        runs, added = [], Definitions({sweep_id: definition})
        for number, (config, each) in enumerate(zip(self.pin(definition, configs), values, strict=True), first):
            runs.append(Run(RunKey(sweep_id, number), [model.key for model in config.models], config.start_key))
            added.runs[runs[-1].key] = RunDefinition(config=config, values=by_content(each))
        self.uploads.claim(added.uploads([sweep_id]))
        return runs, added

    def draw(self, sweep: Sweep, definition: SweepDefinition, wanted: int) -> tuple[list[Tree], int]:
        """Values for the search's next runs, and how many trials that uses up: all, if the space has no more."""
        with self._controller.reading() as fleet:
            past = [self._as_trial(sweep, run) for run in fleet.runs.get(sweep.id, {}).values() if run.parent is None]
        proposals = search.propose(definition.template, definition.search, sweep.objective, past)
        values = list(itertools.islice(proposals, wanted))
        return values, wanted if len(values) == wanted else sweep.trials_left

    def _as_trial(self, sweep: Sweep, run: Run) -> search.Trial:
        outcome: Any = (
            "open" if run.active else run.state if run.state in ("completed", "pruned", "diverged") else "void"
        )
        values = self._controller.definitions.runs[run.key].values
        return search.Trial(values, outcome, list(map(run.score, sweep.objective)), run.step / (run.total_steps or 1))

    def add_trials(self, sweep_id: str) -> None:
        """Adds the runs that the sweep's search has room for."""
        with self._controller.reading() as fleet:
            if not fleet.trials_wanted(fleet.sweeps[sweep_id]):
                return
        with self.lock:
            with self._controller.reading() as fleet:
                wanted = fleet.trials_wanted(sweep := fleet.sweeps[sweep_id])
            definition = self._controller.definitions.sweeps[sweep_id].model_copy(deep=True)
            values, trials = self.draw(sweep, definition, wanted)
            runs, added = self.make(sweep_id, definition, values)
            self._controller.apply([RunsAdded(sweep_id, runs, trials)], added)
