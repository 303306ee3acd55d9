"""What a worker's reports do to the run that it has leased."""

from tunefleet_common.protocol.messages import ChunkDone, ModelWritten, Platform, Progress
from tunefleet_controller.scheduler import pruning, saves
from tunefleet_controller.scheduler.events import Command, RecordRows, RecordSpan, RemoveFromStore
from tunefleet_controller.scheduler.records import Run, Sweep

CURVE_POINTS = 24


def on_progress(sweep: Sweep, run: Run, report: Progress, host: str, only_model: bool) -> list[Command]:
    """With `only_model` it has the evaluation of a stopped run, which must not sway pruning if the run is resumed."""
    if host in sweep.pauses and not sweep.is_paused_on(host):
        sweep.pauses[host].reason = None
    run.reported_step, run.total_steps, run.missing_since = report.step, report.total_steps, None
    run.seconds_per_step = report.seconds_per_step or run.seconds_per_step
    run.throughput |= report.throughput
    for row in report.rows:
        run.metrics |= row.values
        if "eval_loss" in row.values:
            run.evaluated_step = row.step
        if (loss := row.values.get("loss")) is not None:
            run.curve[(row.step - 1) * CURVE_POINTS // report.total_steps] = loss
        if row.step == 0:
            sweep.baselines.setdefault(run.start, row.values)
        if sweep.metric.startswith("eval_") and sweep.metric in row.values and not only_model:
            pruning.note_score(sweep, run, row.step, row.values[sweep.metric])
    sweep.warn(report.warnings)
    if report.platform:
        _note_platform(sweep, run, report.platform, is_at_start=report.step == 0)
    return [RecordRows(run.key, report.rows)] if report.rows else []


def _note_platform(sweep: Sweep, run: Run, platform: Platform, is_at_start: bool) -> None:
    if is_at_start or not run.platforms:
        run.platforms = [platform]
    elif platform not in run.platforms:
        first, run.platforms = run.platforms[0], [*run.platforms, platform]
        sweep.warn(
            [
                f"A run that began with torch {first.torch} on {first.device} goes on with torch {platform.torch} on "
                f"{platform.device}, so it may not equal plain TRL bit for bit. See `platforms` in the JSON output."
            ]
        )


def on_model(run: Run, report: ModelWritten) -> list[Command]:
    replaced = [run.written[report.step]] if run.written.get(report.step, report.location) != report.location else []
    run.written[report.step] = report.location
    surplus: list[int] = []
    if report.keep:
        steps = sorted({*run.rotating, report.step})
        surplus, run.rotating = steps[: -report.keep], steps[-report.keep :]
    return [RemoveFromStore(run.key, location) for location in (*replaced, *map(run.written.pop, surplus))]


def on_done(sweep: Sweep, run: Run, report: ChunkDone, host: str, now: float) -> list[Command]:
    if not sweep.is_paused_on(host):
        sweep.pauses.pop(host, None)
    sweep.warn(report.warnings)
    run.means = report.means or run.means
    commands = saves.commit_state(run, report.state, now, report.checkpoint_due) if report.state else []
    if report.span:
        commands.append(RecordSpan(run.key, report.span))
    if report.means and not sweep.metric.startswith("eval_"):
        pruning.note_score(sweep, run, run.step, run.score(sweep.metric))
    if report.model:
        commands += on_model(run, ModelWritten(lease=report.lease, step=run.step, location=report.model))
    # A stop that comes during the last step comes too late.
    if (report.model or (sweep.purpose != "train" and run.metrics)) and run.state != "deleted":
        run.state, run.stopped_by, run.reason, run.error, run.bad_input = "completed", None, None, None, False
    if report.state:
        pruning.note_rungs(sweep, run)
    return commands
