"""Accepts a spec: as a new sweep, or as a change to the existing sweep of the same name."""

import dataclasses
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from tunefleet_common.errors import InputError, excerpt
from tunefleet_common.limits import MAX_USER_LENGTH
from tunefleet_common.protocol.messages import Purpose
from tunefleet_common.spec import baselines, looks, seeds, space
from tunefleet_common.spec.by_content import by_content, without_parameters
from tunefleet_common.spec.cloning import clone_values
from tunefleet_common.spec.long_forms import normalize
from tunefleet_common.spec.plan import Plan, make_plan, run_warnings
from tunefleet_common.spec.policies import DEFAULT_CONCURRENT
from tunefleet_common.spec.selection import loads_best_model
from tunefleet_common.statistics.missing_rows import packs_eval_rows
from tunefleet_common.store import layout
from tunefleet_common.store.definitions import SweepDefinition
from tunefleet_common.system.capacity import is_disk_full
from tunefleet_controller import trackers
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import Delete, Event, Renamed, Resubmitted, Stop, Submitted
from tunefleet_controller.scheduler.records import Deadline, Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps import search, webhooks
from tunefleet_controller.sweeps.chains import adopted, find_parent
from tunefleet_controller.sweeps.configurations import Present, identity, present_baselines, present_configurations
from tunefleet_controller.sweeps.idempotency import Receipt
from tunefleet_controller.sweeps.run_creation import RunCreator

_FIXED = (
    "data.", "rewards", "metrics", "trainer_kwargs", "trainer_class", "config_class",
    "model.factory", "reference.factory", "teacher.factory",
)  # fmt: skip
"""The keys of the data and the functions. Changing them would make new runs incomparable with the earlier runs."""
_FEWEST_CONCURRENT = 8
"""Seeds lower the default of `concurrent` no further, so that halving still has a cohort to choose from."""


def new_id(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-') or 'sweep'}-{secrets.token_hex(4)}"


Retiring = list[Delete | Renamed | Stop]


class Submissions:
    def __init__(self, controller: Controller, run_creator: RunCreator) -> None:
        self._controller, self._run_creator = controller, run_creator

    def submit(self, spec: space.Tree, user: str, replace: bool, purpose: Purpose, receipt: Receipt) -> str:
        """Returns the sweep's id once the sweep is durable. After an exception, nothing has changed."""
        if not 0 < len(user) <= MAX_USER_LENGTH or not user.isprintable():
            raise InputError(
                f"{excerpt(user)} cannot be a user's name. Set TUNEFLEET_USER to 1 to {MAX_USER_LENGTH} printable "
                "characters."
            )
        plan = make_plan(spec, self._run_creator.catalog)
        if spec.get("trackers") is None:
            plan = _with_installed_trackers(plan)
        trackers.require_installed(plan.settings.trackers)
        webhooks.require_address(plan.settings.notify)
        with self._run_creator.lock:
            with self._controller.reading() as fleet:
                old = fleet.named(plan.settings.name)
            if old and old.owner != user:
                raise InputError(f"The sweep '{old.name}' belongs to {old.owner}. Give yours another name.")
            retiring = self._retiring(old, plan, replace) if old else []
            if old and not retiring:
                return self._change(spec, plan, old, receipt)
            return self._create(spec, plan, user, retiring, purpose, receipt)

    def _retiring(self, old: Sweep, plan: Plan, replace: bool) -> Retiring:
        """The events that make the old sweep give up its name. Empty if the spec only changes the old sweep."""
        changes = [] if replace else self._changes(old, plan)
        with self._controller.reading() as fleet:
            runs, finished = fleet.runs[old.id].values(), fleet.sweep_state(old.id) == "finished"
            trained = [run for run in runs if run.step]
            never_began = all(run.failures.is_bad_input and (old.misnamed_objective or not run.step) for run in runs)
            is_scored = any(old.objective.keys() <= {*run.progress.metrics, *run.progress.means} for run in trained)
        if changes and not never_began and (is_scored or not finished):
            raise InputError(
                f"A sweep named '{old.name}' exists, and this spec changes what its runs are compared on:\n"
                + "".join(f"{change}\n" for change in changes)
                + f"Give it another name, or use --replace to start afresh and keep the old one as {old.name}.N."
            )
        if never_began or (changes and not trained):
            return [Delete(old.id)]
        return self._set_aside(old) if replace or changes else []

    def _changes(self, old: Sweep, plan: Plan) -> list[str]:
        before = self._controller.definitions.sweeps[old.id]
        edited = self._run_creator.edited_since(before, plan.runs)
        return [*_fixed_changes(old, before, plan), *(f"  the {each.kind} {each.name} has changed" for each in edited)]

    def _commit(
        self, sweep_id: str, spec: space.Tree, events: list[Event], added: Definitions, receipt: Receipt
    ) -> None:
        """The spec is written first, so that a store which cannot be written changes nothing."""
        store = self._controller.store
        try:
            store.write(layout.spec(sweep_id), json.dumps(normalize(spec), indent=2).encode())
        except OSError as error:
            if is_disk_full(error) and sweep_id not in self._controller.definitions.sweeps:
                store.remove(layout.sweep(sweep_id))
            raise
        added.receipts = receipt.of(sweep_id)
        self._controller.apply(events, added)

    def _set_aside(self, old: Sweep) -> Retiring:
        with self._controller.reading() as fleet:
            name = next(name for number in itertools.count(1) if not fleet.named(name := f"{old.name}.{number}"))
        return [Renamed(old.id, name), Stop(old.id)]

    def _sweep(self, sweep_id: str, plan: Plan, user: str, trials_done: int = 0) -> Sweep:
        settings = plan.settings
        with self._controller.reading() as fleet:
            workers, old = max(1, len(fleet.workers)), fleet.sweeps.get(sweep_id)
        default = max(_FEWEST_CONCURRENT, DEFAULT_CONCURRENT // settings.runs_per_configuration)
        if settings.search.method == "tpe":
            default = 2 * workers
        sweep = Sweep(
            sweep_id,
            settings.name,
            user,
            settings.chunks,
            plan.objective,
            concurrent=settings.search.concurrent or default,
            trials_left=max(0, (settings.search.trials or 0) - trials_done),
            prune=settings.prune,
            cadence=settings.cadence,
            fail_fast=settings.fail_fast,
            trackers=settings.trackers,
            warnings=plan.warnings,
            seeds=settings.seeds,
            select=settings.select,
            budget=settings.budget,
            priority=settings.priority or (old.priority if old else "normal"),
            tags=settings.tags,
            notify=settings.notify,
            submitted_at=time.time(),
        )
        if sweep.has_rounds and _can_judge_on_some_rows(plan):
            sweep.partial_rows = looks.rows_at_looks(sweep.metric)
        sweep.deadline = self._deadline(sweep)
        return sweep

    def _deadline(self, sweep: Sweep) -> Deadline | None:
        """Submitting the same budget again leaves its clock running, unless it has run out with no run completed."""
        now = time.time()
        if not (sweep.budget and (ends_at := sweep.budget.deadline(now))):
            return None
        with self._controller.reading() as fleet:
            old = fleet.sweeps.get(sweep.id)
            if old and old.deadline and sweep.budget.is_written_as(old.budget):
                has_result = any(run.is_trial and run.state == "completed" for run in fleet.runs[old.id].values())
                if has_result or now < old.deadline.ends_at:
                    return old.deadline
        return Deadline(now, ends_at)

    def _definition(self, sweep_id: str, plan: Plan, old: SweepDefinition | None = None) -> SweepDefinition:
        definition = SweepDefinition(trainer=plan.settings.trainer, template=plan.template, search=plan.settings.search)
        definition.pins_contents = old.pins_contents if old else True
        if old:
            definition.pins, definition.parents = dict(old.pins), dict(old.parents)
            definition.evaluations = old.evaluations
            with self._controller.reading() as fleet:  # A parent that has given no model yet may have been deleted.
                for name in [name for name, parent in old.parents.items() if not parent.ranks and fleet.named(name)]:
                    definition.parents[name] = find_parent(fleet, self._controller.definitions, name, sweep_id)
        # Pin every name now, so that a search never draws an unavailable name later.
        self._run_creator.pin(sweep_id, definition, plan.runs)
        return definition

    def _first_draws(self, sweep: Sweep, definition: SweepDefinition, room: int) -> list[space.Tree]:
        """Random draws need no results, so they are all made at once."""
        wanted = sweep.trials_left if definition.search.method == "random" else min(sweep.trials_left, room)
        values, used = self._run_creator.draw(sweep, definition, wanted)
        if used > len(values):
            sweep.warnings.append("The search has fewer different configurations than trials, so it tries each once.")
        sweep.trials_left -= used
        return values

    def _create(
        self, spec: space.Tree, plan: Plan, user: str, retiring: Retiring, purpose: Purpose, receipt: Receipt
    ) -> str:
        sweep = self._sweep(new_id(plan.settings.name), plan, user)
        sweep.purpose = purpose
        definition = self._definition(sweep.id, plan)
        is_grid = definition.search.method == "grid"
        values = plan.values if is_grid else self._first_draws(sweep, definition, sweep.concurrent)
        runs, added = self._run_creator.make_with_seeds(sweep, definition, values, plan.baselines)
        for old in {event.sweep for event in retiring}:
            added.sweeps |= adopted(self._controller.definitions, old, sweep.id, definition.parents.values())
        self._commit(sweep.id, spec, [*retiring, Submitted(sweep, runs)], added, receipt)
        return sweep.id

    def _change(self, spec: space.Tree, plan: Plan, old: Sweep, receipt: Receipt) -> str:
        definitions, scoring_args = self._controller.definitions, plan.scoring_args
        with self._controller.reading() as fleet:
            present = present_configurations(fleet, definitions, old.id, by_seed=bool(plan.settings.seeds))
            ranked = [run.key for run in fleet.runs[old.id].values() if run.state != "deleted" and not run.is_baseline]
            had_baselines = present_baselines(fleet, definitions, old.id, scoring_args)
        listed_baselines = {baselines.identity(by_content(each), scoring_args): each for each in plan.baselines}
        new_baselines = [each for key, each in listed_baselines.items() if key not in had_baselines]
        definition = self._definition(old.id, plan, definitions.sweeps[old.id])
        if definition.search.method == "grid":
            listed = {identity(by_content(each)): each for each in plan.values}
            kept = [each for each in present if identity(each.values) in listed]
            had = {identity(each.values) for each in present}
            sweep = self._sweep(old.id, plan, old.owner)
            new = [listed[key] for key in listed if key not in had]
        else:
            template = search.template_by_content(plan.template)
            kept = [each for each in present if search.locate(template, each.values) is not None]
            kept = kept[: definition.search.trials]
            sweep = self._sweep(old.id, plan, old.owner, trials_done=len(kept))
            new = []
        lacking = [(each, seed) for each in kept for seed in sweep.seeds if seed not in each.seeds_had]
        self._run_creator.require_room(sweep, len(lacking) + len(new) * sweep.runs_per_trial + len(new_baselines))
        if definition.search.method != "grid":
            new = self._first_draws(sweep, definition, room=0)
        runs, added = self._added_runs(sweep, definition, lacking, new, new_baselines)
        has_seeds = sweep.seeds or self._run_creator.has_seeds(old.id)
        events: list[Event] = [self._run_creator.group(old.id, runs, added)] if has_seeds else []
        unlisted = {number for each in present for number in each.seeds}
        unlisted -= {number for each in kept for number in each.numbers_with(sweep.seeds)}
        unlisted |= {number for key, number in had_baselines.items() if key not in listed_baselines}
        earlier = [definitions.runs[key].config for key in ranked]  # Unlisted runs are still ranked.
        sweep.warn(run_warnings([*earlier, *self._run_creator.pin(old.id, definition, plan.runs)], plan.objective))
        self._commit(old.id, spec, [*events, Resubmitted(old.id, sweep, runs, unlisted)], added, receipt)
        return old.id

    def _added_runs(
        self,
        sweep: Sweep,
        definition: SweepDefinition,
        lacking: list[tuple[Present, int]],
        new: list[space.Tree],
        new_baselines: list[space.Tree],
    ) -> tuple[list[Run], Definitions]:
        """The runs for the seeds that the configurations lack, then the new configurations and baselines."""
        further = [clone_values(each.config, {"args.seed": seed}) for each, seed in lacking]
        values = [*further, *seeds.for_each_seed(new, sweep.seeds), *new_baselines]
        runs, added = self._run_creator.make(sweep.id, definition, values)
        for run, (each, seed) in zip(runs, lacking, strict=False):  # A later spec must find them as it spells them.
            added.runs[run.key].values = seeds.with_seed(each.values, seed)
        return runs, added


def _can_judge_on_some_rows(plan: Plan) -> bool:
    """A run's best step is chosen on all rows. Packed rows, or those of a user's class, cannot be told apart."""
    return plan.settings.select == "last" and not any(
        packs_eval_rows(run) or run.trainer_class or loads_best_model(run) for run in plan.runs
    )


def _with_installed_trackers(plan: Plan) -> Plan:
    """Leaves out the trackers that only a pasted `args.report_to` asks for, if their libraries are missing."""
    default, *pasted = plan.settings.trackers
    missing = [name for name in pasted if find_spec(name) is None]
    settings = plan.settings.model_copy(
        update={"trackers": [default, *(name for name in pasted if name not in missing)]}
    )
    warnings = [f"{name} gets no logs, because it is not installed where the controller runs." for name in missing]
    return dataclasses.replace(plan, settings=settings, warnings=[*plan.warnings, *warnings])


def _fixed_changes(old: Sweep, before: SweepDefinition, plan: Plan) -> Iterator[str]:
    """Describes each change that would make the sweep's runs incomparable.

    Only adding options to a choice, or only removing options, changes the set of runs and does not count.
    """
    pairs: dict[str, tuple[Any, Any]] = {
        "trainer": (before.trainer, plan.settings.trainer),
        "chunks": (old.chunks, plan.settings.chunks),
        "objective": (old.objective, plan.objective),
        "select": (old.select, plan.settings.select),
    }
    for key, (was, now) in pairs.items():
        if json.dumps(was) != json.dumps(now):
            yield f"  {key}: {json.dumps(was)} -> {json.dumps(now)}"
    olds, news = (
        [space.flatten(by_content(without_parameters(each))) for each in space.cover(tree)]
        for tree in (before.template, plan.template)
    )
    for key in sorted({key for flat in (*olds, *news) for key in flat if key.startswith(_FIXED)}):
        was, now = (
            {json.dumps(flat[key]) if flat.get(key) is not None else "not set" for flat in flats}
            for flats in (olds, news)
        )
        if was - now and now - was:
            yield f"  {key}: {' or '.join(sorted(was))} -> {' or '.join(sorted(now))}"
