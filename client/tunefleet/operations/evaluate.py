"""Scores a sweep's finished runs on other data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tunefleet.display.terminal import notify
from tunefleet.fleet.connection import Connection
from tunefleet.operations import temporary_sweeps
from tunefleet.operations.predictions import require_writable, write_predictions
from tunefleet.operations.room_for_groups import require_room
from tunefleet.operations.steering import stage_changes
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Values
from tunefleet_common.protocol.views import FREED, RunView, SweepView
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.data_spec import Mixture
from tunefleet_common.statistics.missing_rows import PACKED, packs_eval_rows, why_no_rows

_UNFINISHED = "There are no intervals, because they were not worked out in time."


@dataclass(frozen=True)
class Scored:
    id: int
    params: dict[str, Any]
    metrics: Values
    error: str | None
    tied: bool | None = None
    """This and the following fields are as in `RunView`, but on the evaluated rows."""
    difference: float | None = None
    interval: tuple[float, float] | None = None
    configuration: int | None = None
    """Set only if several seeds of some configuration were scored."""
    mean: float | None = None
    seeds: int | None = None
    spread: float | None = None
    is_baseline: bool = False


@dataclass(frozen=True)
class Evaluation:
    name: str
    objective: Mapping[str, str]
    runs: list[Scored]
    """The best run comes first. With seeds, that is the best seed of the configuration with the best mean.

    Only a baseline that scores better stands before it.
    """
    compared_metric: str | None = None
    """This and the following fields are as in `SweepView`."""
    finding: str | None = None
    interval_notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def evaluate(
    connection: Connection, name: str, runs: Sequence[int] | None, data: Any, predictions: Path | None = None
) -> Evaluation:
    """Scores the runs on `data`, which goes through each run's own `format`, `columns` and `chat`.

    Each row's result is written to `predictions`, if that is given.
    """
    if predictions:
        require_writable(predictions)
    sweep = connection.reader().sweep(name)
    numbers = _chosen(sweep, runs)
    devices = max(sweep.run(number).devices for number in numbers)
    require_room(f"Evaluating {sweep.name}", devices, connection.controller(devices).status().workers)
    config_of = partial(connection.controller().config, sweep.reference)
    if predictions and all(packs_eval_rows(config) and not config.metrics for config in map(config_of, numbers)):
        raise InputError(f"There would be nothing to write to {predictions.name}: {PACKED}.")
    staged = stage_changes(connection, sweep.reference, numbers[0], {"data.eval": data})["data"]["eval"]
    if not isinstance(staged, dict | list):
        raise InputError(f"{data!r} is not data to evaluate on. Give a file, rows or {{hub: NAME}}.")
    sources = config_of(numbers[0]).data.sources.values()
    entries = [entry for source in sources if isinstance(source, Mixture) for entry in source.root]
    if isinstance(staged, dict) and any(entry.format or entry.columns or entry.chat for entry in entries):
        notify("warning: the format, columns and chat of the mixture's entries do not apply to these rows.")
    notify(f"Evaluating {len(numbers)} run{'s' * (len(numbers) > 1)} of {sweep.name}...")
    if not runs and sweep.leader not in (None, *numbers):
        notify(f"warning: run {sweep.leader} leads, but is left out because it has not completed. Name it by its id.")
    for warning in _about_diverged_seeds(sweep, numbers):
        notify(f"warning: {warning}")
    submitted = connection.controller().evaluate(sweep.reference, numbers, staged)
    collect = partial(_save_predictions, connection, predictions, config_of)
    scoring_sweep = temporary_sweeps.outcome(connection, submitted, collect=collect)
    return Evaluation(
        name=sweep.name,
        objective=scoring_sweep.objective,
        runs=[_scored(sweep, scoring_sweep, run) for run in scoring_sweep.ranking()],
        compared_metric=scoring_sweep.compared_metric,
        finding=scoring_sweep.finding,
        interval_notes=[_UNFINISHED] if scoring_sweep.intervals_pending else scoring_sweep.interval_notes,
        warnings=scoring_sweep.warnings,
    )


def _scored(sweep: SweepView, scoring_sweep: SweepView, run: RunView) -> Scored:
    parent = sweep.run(run.parent or 0)
    return Scored(
        id=parent.id,
        params=parent.params,
        metrics=run.metrics,
        error=run.error,
        tied=run.tied,
        difference=run.difference,
        interval=run.interval,
        configuration=run.configuration and scoring_sweep.run(run.configuration).parent,
        mean=run.mean,
        seeds=run.seeds,
        spread=run.spread,
        is_baseline=parent.is_baseline,
    )


def _about_diverged_seeds(sweep: SweepView, numbers: list[int]) -> list[str]:
    chosen = {sweep.run(number).configuration: number for number in reversed(numbers)}
    return [
        f"run {run.id}, which differs from run {chosen[run.configuration]} only in its seed, has diverged. The scores "
        "leave it out, and so flatter their configuration."
        for run in sweep.runs
        if run.state == "diverged" and run.configuration and run.configuration in chosen
    ]


def _save_predictions(
    connection: Connection, path: Path | None, config_of: Callable[[int], RunConfig], scoring_sweep: SweepView
) -> None:
    if path is None:
        return
    by_run, reasons = {}, {}
    for run in [run for run in scoring_sweep.runs if run.state == "completed"]:
        number = run.parent or 0
        if run.predictions:
            by_run[number] = connection.reader().predictions(scoring_sweep, run.id)
        else:
            reasons[number] = why_no_rows(config_of(number)) or "the results of the eval rows were not kept"
    if reasons and not by_run:
        reason = next(iter(reasons.values()))
        raise InputError(f"There is nothing to write to {path.name}: {reason}. The sweep's report has the scores.")
    for number, reason in reasons.items():
        notify(f"warning: {path.name} lacks run {number}: {reason}.")
    if by_run:
        write_predictions(by_run, path)
        notify(f"Wrote each row's result to {path}.")


def _chosen(sweep: SweepView, runs: Sequence[int] | None) -> list[int]:
    if runs:
        for run in [run for run in map(sweep.run, runs) if run.is_freed]:
            raise InputError(f"Run {run.id} cannot be evaluated: {FREED}")
        return list(dict.fromkeys(sweep.run(each).id for each in runs))
    completed = [run for run in sweep.runs if run.state == "completed"]
    if freed := sum(run.is_freed for run in completed):
        notify(f"warning: `tunefleet gc` has freed the models of {freed} of the completed runs, which are left out.")
    if numbers := [run.id for run in completed if not run.is_freed]:
        return numbers
    raise InputError(f"No run of '{sweep.name}' has completed. Wait for one, or name stopped runs by their ids.")


def frame_row(run: Scored, has_baselines: bool = False) -> dict[str, Any]:
    """The run's row of `Sweep.evaluate`, whose columns are named as in `Sweep.results`."""
    low, high = run.interval or (None, None)
    of_seeds = {"configuration": run.configuration, "seeds": run.seeds, "mean": run.mean, "spread": run.spread}
    of_ties = {"tied": run.tied, "difference": run.difference, "interval_low": low, "interval_high": high}
    uncertainty = (of_seeds if run.configuration else {}) | of_ties
    kind = {"is_baseline": run.is_baseline} if has_baselines else {}
    return {"run": run.id} | kind | run.params | run.metrics | uncertainty | {"error": run.error}
