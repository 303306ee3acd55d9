"""Applies a worker's reports to the leased run and its sweep."""

from tunefleet_common.protocol.messages import ChunkDone, ChunkSpan, ModelWritten, Platform, Progress
from tunefleet_controller.scheduler import lifecycle, pruning, rounds, saves, selection
from tunefleet_controller.scheduler.events import Command, RecordRows, RecordSpan, RemoveFromStore
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Pace, Run

CURVE_POINTS = 24


def on_progress(sweep: Sweep, run: Run, report: Progress, host: str, only_model: bool) -> list[Command]:
    """Records a run's progress and logged rows.

    With `only_model`, the report holds a stopped run's evaluation, which must not affect pruning after a resume.
    """
    if host in sweep.pauses and not sweep.is_paused_on(host):
        sweep.pauses[host].reason = None
    run.saves.missing_since = None
    run.progress.reported_step, run.progress.total_steps = report.step, report.total_steps
    run.progress.seconds_per_step = report.seconds_per_step or run.progress.seconds_per_step
    run.progress.evaluation_seconds = report.evaluation_seconds or run.progress.evaluation_seconds
    run.progress.throughput |= report.throughput
    earlier_predictions = run.progress.predictions
    for row in report.rows:
        run.progress.metrics |= row.values
        if "eval_loss" in row.values or not run.trains:
            run.progress.evaluated_step, run.progress.predictions = row.step, report.predictions
        rounds.note_row(sweep, run, row)
        if (loss := row.values.get("loss")) is not None:
            run.progress.curve[(row.step - 1) * CURVE_POINTS // report.total_steps] = loss
        if row.step == 0:
            sweep.baselines.setdefault(run.start, row.values)
        if sweep.metric.startswith("eval_") and sweep.metric in row.values and run.trains and not only_model:
            pruning.note_score(sweep, run, row.step, row.values[sweep.metric])
            selection.note_evaluation(sweep, run, row.step, row.values[sweep.metric])
    if report.look:
        run.pruning.looks[report.step] = report.look
    if not run.trains:
        saves.note_commit(run, report.step)
    sweep.warn(report.warnings)
    if report.platform:
        _note_platform(sweep, run, report.platform, is_at_start=report.step == 0)
    commands: list[Command] = [RecordRows(run.key, report.rows)] if report.rows else []
    if earlier_predictions and earlier_predictions != run.progress.predictions:
        commands.append(RemoveFromStore(run.key, earlier_predictions))
    return [*commands, *selection.on_best_model(sweep, run, report)]


def _note_platform(sweep: Sweep, run: Run, platform: Platform, is_at_start: bool) -> None:
    if is_at_start or not run.progress.platforms:
        run.progress.platforms = [platform]
    elif platform not in run.progress.platforms:
        first = run.progress.platforms[0]
        run.progress.platforms = [*run.progress.platforms, platform]
        sweep.warn(
            [
                f"A run that began with torch {first.torch} on {first.device} goes on with torch {platform.torch} on "
                f"{platform.device}, so it may not equal plain TRL bit for bit. See `platforms` in the JSON output."
            ]
        )


def on_model(run: Run, report: ModelWritten) -> list[Command]:
    locations, obsolete = run.saves.model_locations, []
    if locations.get(report.step, report.location) != report.location:
        obsolete.append(locations[report.step])
    locations[report.step] = report.location
    if report.keep:
        steps = sorted({*run.saves.rotating_steps, report.step})
        run.saves.rotating_steps = steps[-report.keep :]
        obsolete += [locations.pop(step) for step in steps[: -report.keep]]
    return [RemoveFromStore(run.key, location) for location in obsolete]


def note_pace(sweep: Sweep, run: Run, span: ChunkSpan, lease_seconds: float) -> None:
    seconds = (span.ended_at or span.last_step_at) - span.first_step_at
    step = span.step_seconds / max(1, span.to_step - span.from_step)
    fastest = min(step, run.progress.pace.fastest_step) if run.progress.pace else step
    if run.progress.pace and fastest:
        sweep.slowdown = step / fastest
    # The task that makes the evaluation at step 0 has also loaded the model and prepared the data.
    start = None if span.from_step == 0 and run.progress.evaluation_seconds else max(0, lease_seconds - seconds)
    run.progress.pace = Pace(step, fastest, start, max(0, seconds - span.step_seconds))


def _is_finished(sweep: Sweep, run: Run, report: ChunkDone) -> bool:
    if sweep.purpose == "train" and run.trains:
        return bool(report.model)
    return run.progress.reported_step == run.progress.total_steps


def on_done(sweep: Sweep, run: Run, report: ChunkDone, host: str, now: float) -> list[Command]:
    if not sweep.is_paused_on(host):
        sweep.pauses.pop(host, None)
    sweep.warn(report.warnings)
    # A chunk that lies within one generation batch has no reward of its own.
    is_stale = sweep.metric in run.progress.means and sweep.metric not in report.means
    run.progress.means = run.progress.means | report.means
    commands = saves.commit_state(run, report.state, now, report.checkpoint_due) if report.state else []
    if report.span:
        commands.append(RecordSpan(run.key, report.span))
        sweep.trained_at, sweep.notified = report.span.last_step_at, None
    if report.means and not is_stale and not sweep.metric.startswith("eval_"):
        pruning.note_score(sweep, run, run.step, run.score(sweep.metric))
    if report.model:
        commands += on_model(run, ModelWritten(lease=report.lease, step=run.step, location=report.model))
    # A run that was stopped during its last step still completes.
    if _is_finished(sweep, run, report) and lifecycle.allows(run.state, "completed"):
        run.state, run.stopped_by, run.reason = "completed", None, None
        run.failures.error, run.failures.is_bad_input = None, False
        sweep.budget_warning = sweep.budget_warning if run.pruning.is_exempt else None
    if report.state:
        pruning.note_rungs(sweep, run)
    return commands
