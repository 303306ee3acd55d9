"""Commits, replaces and drops a run's snapshots and checkpoints."""

from tunefleet_common.protocol.messages import Checkpointed, CheckpointFailed, JanitorReport, Logged, Saved, curves_of
from tunefleet_controller.scheduler.events import Command, Forget, RemoveFromStore
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

_WENT_BACK = "has lost its state"
_MOST_WARNINGS = 5


def note_commit(run: Run, step: int) -> None:
    """Work that is safe clears the counts of failures."""
    run.failures.since_commit = {}
    if step > run.progress.furthest_step:
        run.progress.furthest_step, run.failures.since_furthest_step = step, 0


def commit_state(run: Run, state: Saved, now: float, checkpoint_due: bool) -> list[Command]:
    """Commits what a worker wrote: a snapshot or, if shared memory had no room, a checkpoint."""
    note_commit(run, state.step)
    run.saves.must_write_alone = False
    logged = Logged(
        metrics=run.progress.metrics,
        means=run.progress.means,
        evaluated_step=run.progress.evaluated_step,
        predictions=run.progress.predictions,
        partial=run.progress.partial,
    )
    state = state.model_copy(update={"logged": logged})
    if checkpoint_due:
        run.saves.checkpoint_due_at = max(run.saves.checkpoint_due_at, state.step)
    if state.host is None:
        run.saves.snapshot = None
        return _replace_checkpoint(run, state, now)
    run.saves.snapshot = state
    if run.saves.unsaved_since is None:
        run.saves.unsaved_since = now
    return []


def on_janitors_report(run: Run, report: JanitorReport, now: float) -> list[Command]:
    if isinstance(report, Checkpointed):
        return _commit_checkpoint(run, report.checkpoint, now)
    if isinstance(report, CheckpointFailed):
        run.saves.checkpoint_problem = report.message
    elif run.saves.snapshot and run.saves.snapshot.id == report.id and not run.leased:
        run.saves.snapshot = None  # A leased run keeps the snapshot, because its worker may have read it in time.
    return []


def _commit_checkpoint(run: Run, checkpoint: Saved, now: float) -> list[Command]:
    """Commits a janitor's checkpoint, unless the run has a later checkpoint or has gone back to an earlier step."""
    if run.saves.checkpoint and run.saves.checkpoint.id == checkpoint.id:
        return []
    current = run.saves.snapshot is not None and run.saves.snapshot.id == checkpoint.id
    is_progress = (run.saves.checkpoint.step if run.saves.checkpoint else 0) < checkpoint.step < run.step
    if current or (is_progress and not run.is_freed):
        return _replace_checkpoint(run, checkpoint, now)
    return [RemoveFromStore(run.key, checkpoint.location)]


def _replace_checkpoint(run: Run, checkpoint: Saved, now: float) -> list[Command]:
    old, run.saves.checkpoint, run.saves.checkpoint_problem = run.saves.checkpoint, checkpoint, None
    run.saves.unsaved_since = None if run.checkpointed and not run.leased else now
    return [RemoveFromStore(run.key, old.location)] if old and old.id != checkpoint.id else []


def fall_back(run: Run) -> list[Command]:
    """Drops the state that a worker could not read. The run falls back to its checkpoint, or else to its start."""
    if run.saves.snapshot:
        run.saves.snapshot = None
        return []
    damaged, run.saves.checkpoint = run.saves.checkpoint, None
    return [RemoveFromStore(run.key, damaged.location)] if damaged else []


def rewind(sweep: Sweep, run: Run) -> None:
    """After a run has lost steps, resets its metrics to their values at the state from which it continues."""
    if run.leased or run.progress.reported_step <= run.step or run.state in ("diverged", "deleted"):
        return
    if run.saved:
        logged = run.saved.logged
    else:
        baseline = sweep.baselines.get(run.start, {})
        logged = Logged(metrics=baseline, evaluated_step=0 if baseline else None)
    # The names stay, since each has a series in the history.
    run.progress.metrics = dict.fromkeys(run.progress.metrics) | logged.metrics
    run.progress.means = dict(logged.means)
    run.progress.evaluated_step, run.progress.predictions = logged.evaluated_step, logged.predictions
    run.progress.reported_step, run.progress.partial = run.step, logged.partial


def warn_of_loss(sweep: Sweep, run: Run) -> bool:
    """Warns, and returns True, if the run has lost a committed state since the last call."""
    before, run.progress.settled_step = run.progress.settled_step, run.step
    if run.step >= before or run.state == "deleted":
        return False
    if sum(_WENT_BACK in warning for warning in sweep.warnings) < _MOST_WARNINGS:
        sweep.warn([f"Run {run.key.run} {_WENT_BACK} at step {before}, and has gone back to step {run.step}."])
    else:
        sweep.warn(["More runs have lost their states, and have gone back to earlier steps."])
    return True


def settle(run: Run, now: float, seconds: float | None) -> bool:
    """Requests a due checkpoint, and drops an ended or moving run's checkpointed snapshot. True if the run changed."""
    saves = run.saves
    before = saves.snapshot, saves.checkpoint_wanted, saves.is_moving
    is_overdue = seconds is not None and saves.unsaved_since is not None and now - saves.unsaved_since >= seconds
    is_asked_for = saves.checkpoint_due_at > (saves.checkpoint.step if saves.checkpoint else 0)
    saves.checkpoint_wanted = not run.checkpointed and (is_overdue or is_asked_for or saves.is_moving or not run.active)
    if run.checkpointed and (saves.is_moving or not run.has_work):
        saves.snapshot, saves.is_moving = None, False
    return before != (saves.snapshot, saves.checkpoint_wanted, saves.is_moving)


def drop_outdated(run: Run) -> list[Command]:
    """Drops the older checkpoint of a completed run whose last state was lost. Nothing can continue from there."""
    if run.saves.snapshot is None and run.saves.checkpoint and run.saves.checkpoint.step < run.step:
        return fall_back(run)
    return []


def free(run: Run) -> None:
    """Gives up an ended run's states and models, and keeps its results. `StoreCleaner` removes the files."""
    run.saves.freed_at_step = run.step
    run.saves.snapshot = run.saves.checkpoint = run.origin = None


def purge(run: Run) -> list[Command]:
    """Clears a deleted run's states, models and metrics. `StoreCleaner` removes the run's folder."""
    forget = Forget(run.key, list(curves_of(run.progress.metrics, run.progress.throughput)))
    run.saves.snapshot = run.saves.checkpoint = run.origin = run.best = run.progress.predictions = None
    run.progress.partial = None
    run.saves.model_locations, run.progress.metrics, run.progress.means, run.progress.curve = {}, {}, {}, {}
    return [forget]
