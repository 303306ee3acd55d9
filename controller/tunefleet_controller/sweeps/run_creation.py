"""Creates runs: numbers them, pins their models, data and code, and samples a search's next trials."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tunefleet_common.errors import Fault, InputError, SpecError
from tunefleet_common.limits import MAX_RUNS
from tunefleet_common.protocol import ranking
from tunefleet_common.protocol.hub_lookup import ask_a_host, look_up
from tunefleet_common.protocol.messages import Answer, Lookup, RunKey, Values
from tunefleet_common.spec import seeds
from tunefleet_common.spec.by_content import by_content
from tunefleet_common.spec.catalog import Catalog, load_catalog
from tunefleet_common.spec.cloning import clone_values, warm_faults
from tunefleet_common.spec.config import RunConfig, Start
from tunefleet_common.spec.content_pins import is_content_pin
from tunefleet_common.spec.pasted_settings import translate_run
from tunefleet_common.spec.plan import as_config, check_run, parents_of
from tunefleet_common.spec.selection import loads_best_model
from tunefleet_common.spec.size_limits import require_bounded
from tunefleet_common.spec.space import Tree, is_searched
from tunefleet_common.store.definitions import RunDefinition, SweepDefinition
from tunefleet_common.store.pinning import pin_all
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import Grouped, RunsAdded
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps import search
from tunefleet_controller.sweeps.chains import find_parent, require_right_kinds
from tunefleet_controller.sweeps.configurations import configurations_for
from tunefleet_controller.sweeps.uploads import Uploads


def _without_content_pins(answers: dict[str, Answer]) -> dict[str, Answer]:
    return {key: answer for key, answer in answers.items() if not is_content_pin(answer.revision)}


@dataclass(frozen=True)
class _Outcome:
    """A run, as the ranking needs it."""

    id: int
    configuration: int | None
    is_baseline: bool
    state: str
    step: int
    total_steps: int | None
    score: float | None
    scores: Values
    partial_score: float | None = None
    partial_rows: int | None = None
    """`score` holds a partial score here, so these two stay unset."""
    is_freed: bool = False
    """A search learns from a run whether or not it still has its files."""

    @classmethod
    def of(cls, sweep: Sweep, run: Run) -> "_Outcome":
        scores = {metric: run.ranked_score(metric) for metric in sweep.objective}
        if partial := run.progress.partial:  # The search compares only runs that were pruned at the same look.
            scores[sweep.metric] = partial.score
        total = run.progress.total_steps
        return cls(
            run.key.run, run.configuration, run.is_baseline, run.state, run.step, total, scores[sweep.metric], scores
        )


class RunCreator:
    def __init__(self, controller: Controller, redis: Any, cache_dir: Path) -> None:
        self._controller, self._redis, self._cache_dir = controller, redis, cache_dir
        self.uploads = Uploads(controller.store, redis)
        self.lock = threading.RLock()
        """Held from numbering runs until they are committed."""

    @cached_property
    def catalog(self) -> Catalog:
        return load_catalog(self._cache_dir)

    def pin(
        self, sweep_id: str, definition: SweepDefinition, configs: list[RunConfig], afresh: bool = False
    ) -> list[RunConfig]:
        """Pins the configurations. With `afresh`, folders and modules are hashed again, ignoring the sweep's pins."""
        with self._controller.reading() as fleet:
            for name in [name for name in parents_of(configs) if name not in definition.parents]:
                definition.parents[name] = find_parent(fleet, self._controller.definitions, name, sweep_id)
            require_right_kinds(configs, definition.parents, self._controller.definitions)
        answers = _without_content_pins(definition.pins) if afresh else definition.pins
        pinned = pin_all(configs, self._controller.store, partial(self._ask, definition.pins_contents), answers)
        definition.pins |= _without_content_pins(answers)
        return pinned

    def _ask(self, pins_contents: bool, lookup: Lookup) -> Answer:
        with self._controller.reading() as fleet:
            has_hosts = any(not worker.leaving for worker in fleet.workers.values())
        answer = ask_a_host(self._redis, lookup) if has_hosts else look_up(lookup, self._cache_dir)
        return Answer(problem=answer.problem) if lookup.is_local and not pins_contents else answer

    def edited_since(self, definition: SweepDefinition, configs: list[RunConfig]) -> list[Lookup]:
        """The folders and modules in `configs` whose files have changed since the sweep pinned them."""
        before, now = definition.pins, _without_content_pins(definition.pins)
        pin_all(configs, self._controller.store, partial(self._ask, definition.pins_contents), now)
        pairs = {key: (before[key].revision, now[key].revision) for key in now if key in before}
        return [Lookup.model_validate_json(key) for key, (old, new) in pairs.items() if old and new and old != new]

    def changed(self, parent: RunConfig, changes: Tree, start: Start) -> tuple[Tree, RunConfig]:
        """The parent's values and configuration with `changes` applied.

        Raises a SpecError if the result is invalid, or cannot take over what `start` names from the parent.
        """
        require_bounded(values := clone_values(parent, changes))
        if is_searched(values):
            problem = "a clone is one run, so it takes no choice or range. Make a clone for each value."
            raise SpecError([Fault((), problem)])
        pasted, faults = translate_run(parent.trainer, values, self.catalog), list[Fault]()
        if config := check_run(parent.trainer, pasted.spec, self.catalog, faults):
            faults += warm_faults(parent, config, start)
        if faults or pasted.faults or config is None:
            raise SpecError(pasted.as_written(faults))
        return pasted.spec, config

    def require_room(self, sweep: Sweep, more: int) -> None:
        """Raises if `more` runs would pass MAX_RUNS.

        Trials still to come count too, so a search never hits the limit.
        """
        with self._controller.reading() as fleet:
            total = len(fleet.runs[sweep.id]) + sweep.trials_left * sweep.runs_per_trial + more
        if total > MAX_RUNS:
            raise InputError(
                f"The sweep '{sweep.name}' would have {total:,} runs, with those that were stopped or deleted, and "
                f"the limit is {MAX_RUNS:,}. Go on in a sweep of another name."
            )

    def make(
        self, sweep_id: str, definition: SweepDefinition, values: list[Tree], afresh: bool = False
    ) -> tuple[list[Run], Definitions]:
        """The sweep's next runs, and what to commit with them."""
        faults: list[Fault] = []
        configs = [config for each in values if (config := as_config(definition.trainer, each, faults))]
        if faults:
            raise SpecError(faults)
        with self._controller.reading() as fleet:
            first = len(fleet.runs.get(sweep_id, ())) + 1
        runs, added = [], Definitions({sweep_id: definition})
        for number, (config, each) in enumerate(
            zip(self.pin(sweep_id, definition, configs, afresh), values, strict=True), first
        ):
            runs.append(Run(RunKey(sweep_id, number), [model.key for model in config.models], config.start_key))
            runs[-1].devices = config.devices_per_run
            runs[-1].loads_best_model = config.trains and loads_best_model(config)
            runs[-1].trains = config.trains
            runs[-1].is_baseline = runs[-1].pruning.is_exempt = config.baseline is not None
            runs[-1].awaits_parent = bool(definition.lacks(config))
            added.runs[runs[-1].key] = RunDefinition(config=config, values=by_content(each))
        self.uploads.claim(added.uploads([sweep_id]))
        return runs, added

    def make_with_seeds(
        self, sweep: Sweep, definition: SweepDefinition, configurations: list[Tree], baselines: Sequence[Tree] = ()
    ) -> tuple[list[Run], Definitions]:
        """Like `make`, but with a run for each of the sweep's seeds. The configurations must be new to the sweep."""
        trials = seeds.for_each_seed(configurations, sweep.seeds)
        runs, added = self.make(sweep.id, definition, [*trials, *baselines])
        for index, run in enumerate(runs[: len(trials)] if sweep.seeds else ()):
            run.configuration = run.key.run - index % len(sweep.seeds)
        return runs, added

    def group(self, sweep_id: str, new: list[Run], added: Definitions) -> Grouped:
        """Gives the new runs their configurations, and returns the event that gives the earlier runs theirs."""
        with self._controller.reading() as fleet:
            earlier = [
                (run, self._controller.definitions.runs[run.key].config) for run in fleet.runs[sweep_id].values()
            ]
        found = configurations_for([*earlier, *((run, added.runs[run.key].config) for run in new)])
        for run in new:
            run.configuration = found.pop(run.key.run)
        return Grouped(sweep_id, found)

    def has_seeds(self, sweep_id: str) -> bool:
        """Whether the sweep ranks by configuration, because of `seeds` in any of its specs or of `confirm`."""
        with self._controller.reading() as fleet:
            return bool(fleet.seeds[sweep_id])

    def join_configuration(self, clone: Run, added: Definitions) -> None:
        """In a sweep with seeds, a fresh clone with only another seed counts toward its parent's mean."""
        if self.has_seeds(clone.key.sweep):
            self.group(clone.key.sweep, [clone], added)

    def draw(self, sweep: Sweep, definition: SweepDefinition, wanted: int) -> tuple[list[Tree], int]:
        """The search's next configurations, and the number of trials used up: all, if the space is exhausted."""
        with self._controller.reading() as fleet:
            drawn = [run for run in fleet.runs.get(sweep.id, {}).values() if run.is_trial]
            if sweep.seeds:
                firsts = [run for run in drawn if run.configuration_or_number == run.key.run]
                past = [self._as_trial(sweep, fleet.seeds_of(run)) for run in firsts]
            else:
                past = [self._as_trial(sweep, [run]) for run in drawn]
        proposals = search.propose(definition.template, definition.search, sweep.objective, past)
        values = list(itertools.islice(proposals, wanted))
        return values, wanted if len(values) == wanted else sweep.trials_left

    def _as_trial(self, sweep: Sweep, runs: list[Run]) -> search.Trial:
        """`runs` are the seeds of one configuration."""
        values = self._controller.definitions.runs[min(run.key for run in runs)].values
        values = seeds.without_seed(values) if sweep.seeds else values
        standing = ranking.standing_of([_Outcome.of(sweep, run) for run in runs], sweep.objective[sweep.metric])
        outcome: Any = "void"
        if active := [run for run in runs if run.active]:
            waits_at_a_look = sweep.has_rounds and all(run.pruning.is_held and run.step for run in active)
            outcome = "pruned" if waits_at_a_look else "open"
        elif standing.state in ("completed", "pruned", "diverged"):
            outcome = standing.state
        return search.Trial(values, outcome, list(map(standing.mean_in, sweep.objective)), standing.progress)

    def add_trials(self, sweep_id: str) -> None:
        """Adds the runs that the sweep's search has room for."""
        with self._controller.reading() as fleet:
            if sweep_id not in fleet.sweeps or not fleet.trials_wanted(fleet.sweeps[sweep_id]):
                return
        with self.lock:
            with self._controller.reading() as fleet:
                wanted = fleet.trials_wanted(sweep := fleet.sweeps[sweep_id])
            self.add_draws(sweep, wanted)

    def add_draws(self, sweep: Sweep, wanted: int) -> None:
        """Call this with `lock` held."""
        definition = self._controller.definitions.sweeps[sweep.id].model_copy(deep=True)
        values, trials = self.draw(sweep, definition, wanted)
        runs, added = self.make_with_seeds(sweep, definition, values)
        if not sweep.seeds and self.has_seeds(sweep.id):
            self.group(sweep.id, runs, added)
        self._controller.apply([RunsAdded(sweep.id, runs, trials)], added)
