"""The scheduler's part in `prune: auto` and in budgets: it holds each run at the share that the run was granted.

The controller's `rounds/` decides who goes on, off the scheduling path, and answers with a `RoundPlanned` event.
"""

from tunefleet_common.protocol.messages import PartialScore, Row
from tunefleet_common.spec.looks import partial_name
from tunefleet_controller.scheduler.events import RoundPlanned
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


def review(fleet: Fleet, changed: list[Run]) -> None:
    for run in changed:
        record = run.pruning
        has_arrived = record.granted in record.rung_scores if record.granted else not run.is_being_measured
        if record.is_held != (is_held := run.active and not record.is_exempt and has_arrived):
            record.is_held = is_held
            fleet.touch(run)


def note_row(sweep: Sweep, run: Run, row: Row) -> None:
    """Keeps a partial score until the run is scored on all rows at a later step."""
    if "eval_loss" in row.values:
        run.progress.partial = None
    for rows in sweep.partial_rows.values():
        if (name := partial_name(sweep.metric, rows)) in row.values:
            run.progress.partial = PartialScore(step=row.step, rows=rows, score=row.values[name])


def rows_at(sweep: Sweep, run: Run, rung: float) -> int | None:
    """On how many eval rows the run was scored at a rung that it has reached. None stands for all."""
    rows = sweep.partial_rows.get(rung)
    return rows if rows and partial_name(sweep.metric, rows) in run.progress.metrics else None


def score_at(sweep: Sweep, run: Run, rung: float) -> float | None:
    """The score by which a run that has just reached the rung is judged."""
    if rows := rows_at(sweep, run, rung):
        return run.progress.metrics[partial_name(sweep.metric, rows)]
    return run.ranked_score(sweep.metric)


def start_round(fleet: Fleet, sweep: Sweep, event: RoundPlanned) -> None:
    """A run that a user has stopped, resumed or deleted since the planning is left as the user wants it."""
    if sweep.stopped or not sweep.has_rounds:
        return
    runs = fleet.runs[sweep.id]
    sweep.warn(event.warnings)
    sweep.budget_warning = event.budget_warning
    sweep.rounds_are_over = not event.going_on
    if sweep.rounds_are_over:
        sweep.trials_left = 0
    for run in [runs[number] for number in event.going_on if runs[number].is_in_rounds]:
        run.state, run.reason = "waiting" if run.is_set_aside else run.state, None
        run.pruning.granted, run.saves.is_model_wanted, run.saves.unwritable_step = event.share, False, None
        run.pruning.is_length_wanted, run.pruning.was_set_aside, run.failures.error = event.share == 0, False, None
        fleet.touch(run)
    for run in [runs[number] for number in event.set_aside if runs[number].is_in_rounds]:
        run.state, run.reason, run.pruning.was_set_aside = "pruned", event.set_aside[run.key.run], True
        fleet.touch(run)
    want_models(fleet, [runs[number] for number in event.models_wanted])


def want_models(fleet: Fleet, runs: list[Run]) -> None:
    for run in [run for run in runs if run.is_set_aside]:
        run.saves.is_model_wanted = True
        fleet.touch(run)
