"""What a worker's reports do to the run that it has leased."""

from typing import Literal

from tunefleet_common.messages import ChunkDone, ChunkFailed, FailureCause, ModelWritten, Progress
from tunefleet_controller.scheduler import pruning, saves
from tunefleet_controller.scheduler.events import Command, RecordRows, RecordSpan, RemoveFromStore
from tunefleet_controller.scheduler.state import Run, Sweep

MAX_STRIKES = 3
"""How often a run is retried without getting any further."""
CURVE_POINTS = 24

OUTCOMES: dict[FailureCause, Literal["end", "retry", "fall back"]] = {
    "input": "end",
    "exception": "end",
    "diverged": "end",
    "device": "retry",  # The worker replaces its process, which frees the memory and resets the device.
    "state": "fall back",
}


def on_progress(sweep: Sweep, run: Run, report: Progress) -> list[Command]:
    run.reported_step, run.total_steps = report.step, report.total_steps
    run.seconds_per_step = report.seconds_per_step or run.seconds_per_step
    for row in report.rows:
        run.metrics |= row.values
        if (loss := row.values.get("loss")) is not None:
            run.curve[(row.step - 1) * CURVE_POINTS // report.total_steps] = loss
        if row.step == 0:
            sweep.baselines.setdefault(run.start, row.values)
        if sweep.metric.startswith("eval_") and sweep.metric in row.values:
            pruning.note_score(sweep, run, row.step, row.values[sweep.metric])
    sweep.warnings += [warning for warning in report.warnings if warning not in sweep.warnings]
    return [RecordRows(run.key, report.rows)] if report.rows else []


def on_model(run: Run, report: ModelWritten) -> list[Command]:
    replaced = [run.written[report.step]] if run.written.get(report.step, report.location) != report.location else []
    run.written[report.step] = report.location
    surplus: list[int] = []
    if report.keep:
        steps = sorted({*run.rotating, report.step})
        surplus, run.rotating = steps[: -report.keep], steps[-report.keep :]
    return [RemoveFromStore(location) for location in (*replaced, *map(run.written.pop, surplus))]


def on_done(sweep: Sweep, run: Run, report: ChunkDone, now: float) -> list[Command]:
    commands = saves.commit_state(run, report.state, now, report.checkpoint_due) if report.state else []
    if report.span:
        commands.append(RecordSpan(run.key, report.span))
    if report.means:
        run.means = report.means
        if not sweep.metric.startswith("eval_"):
            pruning.note_score(sweep, run, run.step, run.score(sweep.metric))
    if report.model:
        commands += on_model(run, ModelWritten(lease=report.lease, step=run.step, location=report.model))
        if run.state != "deleted":  # A stop that comes during the last step comes too late.
            run.state, run.stopped_by, run.reason, run.error, run.bad_input = "completed", None, None, None, False
    if report.state:
        pruning.note_rungs(sweep, run)
    return commands


def on_failed(run: Run, report: ChunkFailed, only_model: bool) -> list[Command]:
    outcome = OUTCOMES[report.cause]
    if outcome != "end":
        commands = saves.fall_back(run) if outcome == "fall back" else []
        retry(run, report.message, only_model)
        return commands
    if report.cause == "diverged" and run.state != "deleted":
        run.state, run.stopped_by, run.reason = "diverged", None, report.message
    else:
        _give_up(run, report.message, only_model, bad_input=report.cause == "input")
    return []


def retry(run: Run, message: str, only_model: bool) -> None:
    if run.strikes >= MAX_STRIKES:
        _give_up(run, f"Gave up after {MAX_STRIKES + 1} tries. {message}", only_model)
    else:
        run.strikes += 1
        run.retries += 1


def _give_up(run: Run, message: str, only_model: bool, bad_input: bool = False) -> None:
    if only_model and run.needs_model:
        run.unwritable_step, run.error = run.step, f"Its model could not be written. {message}"
    elif run.active and not only_model:
        run.state, run.error, run.bad_input = "failed", message, bad_input
