"""Compares two runs, of one sweep or of two, on the eval rows that they share. The fleet may be down."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunefleet.fleet.api import Api
from tunefleet.fleet.connection import Connection
from tunefleet.operations.late_models import await_models
from tunefleet.operations.predictions import read_config, read_predictions
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import RunView, SweepView, badness
from tunefleet_common.spec.by_content import flat_by_content
from tunefleet_common.spec.comparability import comparability_warnings
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.params import params_of
from tunefleet_common.statistics import wording
from tunefleet_common.statistics.differences import Difference, difference
from tunefleet_common.statistics.logged_scores import about_gap, material_gap
from tunefleet_common.statistics.measurements import Measurement, compared_metric, measure
from tunefleet_common.statistics.pairs import PairedRows, RowPair

RunAddress = tuple[Connection, str, int]
"""A connection, a sweep's name or reference, and a run's id."""

_MOST_ROWS = 10


@dataclass(frozen=True)
class ComparedRun:
    sweep: str
    run: int
    step: int
    """The step at which the run was evaluated."""
    score: float
    """The run's value of the metric on the shared rows."""
    trains: bool = True
    """False with `trainer: none`, where a step is an answered prompt."""

    @property
    def name(self) -> str:
        return f"{self.sweep}:{self.run}"


@dataclass(frozen=True)
class Comparison:
    first: ComparedRun
    second: ComparedRun
    metric: str
    difference: float
    """The first run's score minus the second's."""
    interval: tuple[float, float] | None
    """The 95% interval of `difference`. None if the rows have only one prompt."""
    tied: bool
    finding: str
    shared_rows: int
    prompts: int
    """How many distinct prompts the interval rests on."""
    settings: dict[str, tuple[Any, Any]]
    """By dotted key, the two runs' values where they differ. None stands for a value that is not set."""
    rows: list[RowPair]
    """The rows on which the two differ most."""
    notes: list[str]
    warnings: list[str]
    """Why the difference may not mean what it seems to."""


@dataclass(frozen=True)
class _Side:
    sweep: SweepView
    run: RunView
    config: RunConfig
    predictions: Predictions
    is_fleet_up: bool

    @property
    def name(self) -> str:
        return f"{self.sweep.name}:{self.run.id}"

    @property
    def metric(self) -> str:
        return compared_metric(self.sweep.metric, self.predictions)

    @cached_property
    def measurement(self) -> Measurement:
        """On all of the run's own rows."""
        return measure(self.predictions, self.sweep.metric, self.config)


def compare(first_address: RunAddress, second_address: RunAddress) -> Comparison:
    first, second = _read(*first_address), _read(*second_address)
    # A user's metric is known only for all that a run has answered. A built-in one can be had for any rows.
    is_partial = any(not side.sweep.trains and side.run.state != "completed" for side in (first, second))
    is_by_rows = all(side.metric in side.predictions.statistics for side in (first, second))
    if is_partial and not is_by_rows and first.predictions.step != second.predictions.step:
        raise InputError(
            f"{first.name} and {second.name} have answered {first.predictions.step:,} and {second.predictions.step:,} "
            "prompts, and metrics.function has scored each on its own. Let both finish, or use `tunefleet evaluate`."
        )
    paired = PairedRows(first.predictions, second.predictions, only_answered=is_partial and is_by_rows)
    if not paired.count:
        raise InputError(
            f"{first.name} and {second.name} share no eval row, so they cannot be compared. Score both on the same "
            "rows with `tunefleet evaluate`."
        )
    for side in (first, second):
        if estimates := paired.estimates(side.metric):
            break
    else:
        raise InputError(_why_no_metric(first, second))
    result, prompts = difference(*estimates), min(each.prompts for each in estimates)
    direction = side.sweep.objective[side.sweep.metric]
    return Comparison(
        first=_compared(first, estimates[0].score),
        second=_compared(second, estimates[1].score),
        metric=side.metric,
        difference=result.value,
        interval=result.interval,
        tied=result.is_tie,
        finding=_finding(first.name, second.name, result, side.metric, direction),
        shared_rows=paired.count,
        prompts=prompts,
        settings=_settings(first.config, second.config),
        rows=paired.most_different(side.metric, _MOST_ROWS),
        notes=[*_notes(side), *_gaps([first, second], side.metric, is_logged=False)],
        warnings=[*_warnings(first, second, paired, side.metric), *wording.few_prompts(prompts)],
    )


def _compared(side: _Side, score: float) -> ComparedRun:
    return ComparedRun(side.sweep.name, side.run.id, side.predictions.step, score, side.sweep.trains)


def _read(connection: Connection, name: str, number: int) -> _Side:
    await_models(connection, name, [number])
    reader = connection.reader()
    sweep = reader.sweep(name)
    run = sweep.run(number)
    if run.state in ("failed", "diverged"):
        raise InputError(f"Run {run.id} of '{sweep.name}' has {run.state}, so it has no score to compare.")
    config, predictions = read_config(reader, sweep, run.id), read_predictions(reader, sweep, run.id)
    return _Side(sweep, run, config, predictions, is_fleet_up=isinstance(reader, Api))


def _why_no_metric(first: _Side, second: _Side) -> str:
    start = f"{first.name} and {second.name} cannot be compared"
    if first.metric != second.metric:
        return f"{start}: one is ranked by {first.metric} and the other by {second.metric}, and neither has both."
    metric = first.metric
    if not metric.startswith("eval_"):
        return f"{start}: their objective, {metric}, is not measured on eval rows."
    for side in [side for side in (first, second) if not side.measurement.estimate]:
        if not side.measurement.needs_resampling:
            reason = side.measurement.problem or f"{metric} cannot be worked out from the results of their rows"
            return f"{start}: {reason}."
        if side.sweep.active or side.sweep.intervals_pending:
            return f"{start} yet: {metric} comes from metrics.function, and {_awaited(side)}."
        return (
            f"{start}: {metric} comes from metrics.function, which is resampled only for the runs that count in the "
            f"ranking, and {side.name} does not. Score both with `tunefleet evaluate`."
        )
    return f"{start}: they do not have {metric} on the same rows. Evaluate both on the same rows in the same order."


def _awaited(side: _Side) -> str:
    """What the interval of a user's metric waits for, and how to wait."""
    name = side.sweep.name
    if side.sweep.active:
        cause = f"its intervals are worked out only once all the runs of '{name}' have ended"
    else:
        cause = f"its intervals for '{name}' are still being worked out"
    wait = f"`tunefleet wait {shlex.quote(name)}`"
    return f"{cause}. Try again after {wait if side.is_fleet_up else f'`tunefleet up` and {wait}'}"


def _finding(first: str, second: str, result: Difference, metric: str, direction: str) -> str:
    lead = -badness(result.value, direction)
    if result.is_tie:
        return f"The data cannot tell {first} from {second}: {wording.lead(lead, result.margin, metric)}."
    amount = wording.give_or_take(result.value, result.margin, metric)
    return f"{first} is {'better' if lead > 0 else 'worse'} than {second} by {amount}."


def _settings(first: RunConfig, second: RunConfig) -> dict[str, tuple[Any, Any]]:
    of_first, of_second = params_of([first, second])
    trainers = {"trainer": (first.trainer, second.trainer)} if first.trainer != second.trainer else {}
    return trainers | {key: (of_first.get(key), of_second.get(key)) for key in of_first | of_second}


def _notes(side: _Side) -> list[str]:
    notes = [
        "The interval is for these two runs alone: it leaves out the spread between seeds, and how they were chosen."
    ]
    if side.metric != side.sweep.metric:
        notes.append(wording.judged_per_token(side.sweep.metric, side.metric))
    return notes


def _gaps(sides: list[_Side], metric: str, is_logged: bool) -> list[str]:
    """Where a sweep's table shows another score than `metric` on the run's rows. `is_logged`: under the same name."""
    return [
        about_gap(side.name, side.sweep.metric, side.run.score, side.measurement)
        for side in sides
        if side.metric == metric
        and (side.sweep.metric == metric) == is_logged
        and material_gap(side.run.score, side.measurement)
    ]


def _how_far(side: _Side) -> str:
    step = side.predictions.step
    if side.sweep.trains:
        return f"compared as it stood at step {step}"
    return f"scored on only the {step:,} prompts that it has answered"


def _warnings(first: _Side, second: _Side, paired: PairedRows, metric: str) -> list[str]:
    warnings = [
        f"{side.name} is {side.run.state}, and is {_how_far(side)}."
        for side in (first, second)
        if side.run.state != "completed"
    ]
    if not paired.is_whole:
        counts = " and ".join(f"{len(side.predictions.prompts):,}" for side in (first, second))
        warnings.append(f"The runs have {counts} eval rows, and are compared on the {paired.count:,} that they share.")
    if first.metric != second.metric:
        warnings.append(f"The sweeps rank by {first.metric} and by {second.metric}. The runs are compared by {metric}.")
    if first.config.trainer != second.config.trainer and metric.endswith(("loss", "loss_per_token", "reward")):
        warnings.append(f"The runs have different trainers, so their {metric} may not measure the same thing.")
    settings = [_deciding_settings(side.config) for side in (first, second)]
    warnings += _gaps([first, second], metric, is_logged=True)
    return [*warnings, *comparability_warnings(first.config.trainer_info, [metric], settings)]


def _deciding_settings(config: RunConfig) -> dict[str, Any]:
    """Leaves out which rows are evaluated, since only the shared rows are compared."""
    return {key: value for key, value in flat_by_content(config).items() if not key.startswith("data.eval")}
