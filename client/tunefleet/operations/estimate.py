"""Estimates how long a sweep would take, by timing a few steps of each shape."""

import itertools
import math
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil

from tunefleet.display.terminal import notify
from tunefleet.fleet.connection import Connection
from tunefleet.operations import temporary_sweeps
from tunefleet.operations.room_for_groups import require_room
from tunefleet.submit.spec_file import SpecSource
from tunefleet.submit.staging import stage
from tunefleet.submit.submission import explaining, require_parents
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.timings import Timings
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.spec import key_paths, looks, space
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import Plan, make_plan
from tunefleet_common.spec.policies import Auto, Halving, Prune, Racing
from tunefleet_common.spec.shapes import shape_of
from tunefleet_common.spec.strict import digest


@dataclass(frozen=True)
class Shape:
    params: dict[str, Any]
    runs: float
    """How many runs have this shape. For a search, the expected number of trials."""
    timings: Timings | None
    error: str | None
    devices: int = 1


@dataclass(frozen=True)
class Estimate:
    name: str
    workers: int
    shapes: list[Shape]
    share: float
    """The share of all steps that is still trained under pruning."""
    training_seconds: float
    fleet_seconds: float
    """The time to start and stop a fleet, if none was up."""
    slots: int
    """How many workers a device has. A run is timed with its device to itself, whatever this is."""
    trains: bool = True
    """False with `trainer: none`, where a step is an answered prompt."""
    races: bool = False
    """Whether racing may drop runs, which the estimate cannot foresee."""
    has_budget: bool = False
    """The estimate leaves a budget out, so that it shows whether the budget will bind."""


def _width(devices: int, slots: int) -> int:
    """How many workers a run keeps from other runs. A group has its devices to itself, with all their slots."""
    return devices * slots if devices > 1 else 1


def _for_each_seed(config: RunConfig, seeds: list[int]) -> list[RunConfig]:
    return [config.model_copy(update={"args": config.args | {"seed": seed}}) for seed in seeds] or [config]


def estimate(connection: Connection, source: SpecSource) -> Estimate:
    """Times the spec's shapes. If this call starts a fleet, it also stops the fleet, and counts the time for both."""
    catalog = connection.catalog()
    with explaining(source), stage(source, catalog) as staged:
        plan = make_plan(staged.spec, catalog)
        for warning in plan.pasted_warnings:  # The sweep that is timed has been translated already.
            notify(f"warning: {warning}")
        require_parents(connection, [(source, staged)])
        for parent in [name for name in staged.parents if connection.reader().sweep(name).active]:
            raise InputError(f"The sweep's starting model is still being trained. Estimate it once {parent} has ended.")
        api = connection.controller(staged.group_size)
        require_room(f"Timing {plan.settings.name}", staged.group_size, fleet := api.status().workers)
        api.upload(staged.uploads.values())
        keys = [digest(shape_of(config)) for config in plan.runs]
        firsts = {key: keys.index(key) for key in dict.fromkeys(keys)}
        configurations, seeds = plan.settings.search.trials or len(keys), plan.settings.runs_per_configuration
        trains = plan.runs[0].trains
        count = configurations * seeds
        if not trains:  # A baseline answers the prompts as any run does.
            count += len(plan.baselines)
        slots = min((worker.slots for worker in fleet), default=1)
        widths = [_width(config.devices_per_run, slots) for config in plan.runs]
        workers = _busy_workers(widths, min(count, seeds * (plan.settings.search.concurrent or count)), len(fleet))
        timing_spec = _timing_spec(plan, {index: widths[index] for index in firsts.values()}, workers)
        timing_sweep = api.submit(timing_spec, connection.settings.user, estimate=True)
    notify(f"Timing a few {'steps' if trains else 'prompts'} of {len(firsts)} shape{'s' * (len(firsts) > 1)}...")
    timing_sweep, starting = _outcome_and_start(connection, timing_sweep)
    ending_at = time.time()
    has_ended = connection.end_own_fleet()
    fleet_seconds = starting + time.time() - ending_at if has_ended else 0
    counts = Counter(keys)
    params = params_of([shape_of(plan.runs[index]) for index in firsts.values()])
    shapes = [
        Shape(
            each,
            counts[key] * count / len(keys),
            Timings.model_validate(run.metrics) if run.metrics else None,
            run.error or run.reason,
            plan.runs[firsts[key]].devices_per_run,
        )
        for key, each, run in zip(firsts, params, timing_sweep.runs, strict=False)
    ]
    share = share_left(plan.settings.prune, configurations)
    starts = len({run.start_key for config in plan.runs for run in _for_each_seed(config, plan.settings.seeds)})
    starts += len(plan.baselines)  # Each takes one evaluation.
    seconds = sweep_seconds(shapes, workers, starts, share, slots)
    races = isinstance(plan.settings.prune, Racing) and configurations > 1 and seeds == 1
    name, has_budget = plan.settings.name, plan.settings.budget is not None
    return Estimate(name, workers, shapes, share, seconds, fleet_seconds, slots, trains, races, has_budget)


def _busy_workers(widths: list[int], runs: int, available: int) -> int:
    """How many workers are taken if `runs` runs of these widths may train at once."""
    wanted = math.ceil(runs * sum(widths) / len(widths))
    usable = available - available % math.gcd(*widths)
    return max(*widths, min(usable, wanted))


def _timing_spec(plan: Plan, widths: dict[int, int], workers: int) -> space.Tree:
    """Builds the spec of the temporary sweep that times some of the plan's runs. `widths` has them by their index.

    Workers slow each other down, so shapes are repeated until the last round of runs leaves no room for another.
    """
    shapes, more = [plan.values[index] for index in widths], list[space.Tree]()
    free = -sum(widths.values()) % workers
    for index, width in itertools.islice(itertools.cycle(widths.items()), free * len(widths)):
        if width <= free:
            more.append(space.overlay(plan.values[index], {"args": {"seed": 1000 + len(more)}}))
            free -= width
    settings = plan.settings.model_dump(include={"trainer", "chunks", "cadence"})
    spec = settings | {"name": f"estimate-{secrets.token_hex(4)}", "configs": [*shapes, *more], "trackers": []}
    return space.rewrite(spec, "args", lambda args: key_paths.without(args, ("report_to",)))


def _outcome_and_start(connection: Connection, timing_sweep: SweepView) -> tuple[SweepView, float]:
    """Returns the finished sweep, and the seconds from this process's start until a worker took the first task."""
    taken_at: list[float] = []

    def note(sweeps: list[SweepView]) -> None:
        if not taken_at and sweeps[0].state != "waiting":
            taken_at.append(time.time())

    return temporary_sweeps.outcome(connection, timing_sweep, note), taken_at[0] - psutil.Process().create_time()


def share_left(prune: Prune | None, runs: int) -> float:
    if isinstance(prune, Auto):
        quotas = looks.default_quotas(runs)
        return sum(quotas[end] * (end - start) for start, end in itertools.pairwise([0, *quotas])) / runs
    if not isinstance(prune, Halving):
        return 1
    left, before, work = runs, 0.0, 0.0
    for rung in sorted({*prune.at, 1}):
        work += left * (rung - before)
        before = rung
        left = math.ceil(left * prune.keep - 1e-9)
    return work / runs


def sweep_seconds(shapes: list[Shape], workers: int, starts: int, share: float, slots: int = 1) -> float:
    """Assumes that the workers share the work evenly, but that the sweep takes at least as long as its longest run."""
    timed = [(shape.runs, _width(shape.devices, slots), shape.timings) for shape in shapes if shape.timings]
    at_step_0 = sum(max(starts * width, workers) * each.evaluation for _, width, each in timed) / len(timed)
    work = at_step_0 + sum(runs * width * each.of_run(share) for runs, width, each in timed)
    longest = max(each.of_run() + each.evaluation for _, _, each in timed)
    in_turns = max(  # Only so many groups of a size fit at once, however many workers are left over.
        sum(runs * each.of_run(share) for runs, width, each in timed if width >= least) / (workers // least)
        for least in {width for _, width, _ in timed}
    )
    return max(each.warming_up for _, _, each in timed) + max(work / workers, longest, in_turns)
