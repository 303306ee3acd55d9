"""Scores a sweep's finished runs on other data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.spec.config import Mixture


@dataclass(frozen=True)
class Scored:
    id: int
    params: dict[str, Any]
    metrics: Values
    error: str | None
    tied: bool | None = None
    """This and the next two fields are as in `RunView`, but on the evaluated rows."""
    difference: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Evaluation:
    name: str
    objective: Mapping[str, str]
    runs: list[Scored]
    """The best run comes first."""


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
    staged = stage_changes(connection, sweep.reference, numbers[0], {"data.eval": data})["data"]["eval"]
    if not isinstance(staged, dict | list):
        raise InputError(f"{data!r} is not data to evaluate on. Give a file, rows or {{hub: NAME}}.")
    sources = connection.controller().config(sweep.reference, numbers[0]).data.sources.values()
    entries = [entry for source in sources if isinstance(source, Mixture) for entry in source.root]
    if isinstance(staged, dict) and any(entry.format or entry.columns or entry.chat for entry in entries):
        notify("warning: the format, columns and chat of the mixture's entries do not apply to these rows.")
    notify(f"Evaluating {len(numbers)} run{'s' * (len(numbers) > 1)} of {sweep.name}...")
    if not runs and sweep.leader not in (None, *numbers):
        notify(f"warning: run {sweep.leader} leads, but is left out because it has not completed. Name it by its id.")
    submitted = connection.controller().evaluate(sweep.reference, numbers, staged)
    collect = partial(_save_predictions, connection, predictions)
    scoring_sweep = temporary_sweeps.outcome(connection, submitted, collect=collect)
    parents = [(sweep.run(run.parent or 0), run) for run in scoring_sweep.ranking()]
    scored = [
        Scored(parent.id, parent.params, run.metrics, run.error, run.tied, run.difference, run.interval)
        for parent, run in parents
    ]
    return Evaluation(sweep.name, scoring_sweep.objective, scored)


def _save_predictions(connection: Connection, path: Path | None, scoring_sweep: SweepView) -> None:
    if path is None:
        return
    by_run = {}
    for run in [run for run in scoring_sweep.runs if run.state == "completed"]:
        if run.predictions:
            by_run[run.parent or 0] = connection.reader().predictions(scoring_sweep, run.id)
        else:
            notify(f"warning: run {run.parent} has no result for each row, as with packing, so {path.name} lacks it.")
    if by_run:
        write_predictions(by_run, path)
        notify(f"Wrote each row's result to {path}.")


def _chosen(sweep: SweepView, runs: Sequence[int] | None) -> list[int]:
    if numbers := [sweep.run(each).id for each in runs or ()] or [r.id for r in sweep.runs if r.state == "completed"]:
        return list(dict.fromkeys(numbers))
    raise InputError(f"No run of '{sweep.name}' has completed. Wait for one, or name stopped runs by their ids.")
