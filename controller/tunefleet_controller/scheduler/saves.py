"""How a run's snapshots and checkpoints are committed, replaced and given up."""

from tunefleet_common.protocol.messages import Checkpointed, CheckpointFailed, JanitorReport, Logged, Saved, curves_of
from tunefleet_controller.scheduler.events import Command, Forget, RemoveFromStore
from tunefleet_controller.scheduler.records import Run, Sweep

_WENT_BACK = "has lost its state"
_MOST_WARNINGS = 5


def commit_state(run: Run, state: Saved, now: float, checkpoint_due: bool) -> list[Command]:
    """Commits what a worker wrote: a snapshot or, if shared memory had no room, a checkpoint."""
    run.strikes, run.saves_first = {}, False
    logged = Logged(metrics=run.metrics, means=run.means, evaluated_step=run.evaluated_step)
    state = state.model_copy(update={"logged": logged})
    if state.step > run.furthest_step:
        run.furthest_step, run.setbacks = state.step, 0
    if checkpoint_due:
        run.checkpoint_due_at = max(run.checkpoint_due_at, state.step)
    if state.host is None:
        run.snapshot = None
        return _replace_checkpoint(run, state, now)
    run.snapshot = state
    if run.unsaved_since is None:
        run.unsaved_since = now
    return []


def on_janitors_report(run: Run, report: JanitorReport, now: float) -> list[Command]:
    if isinstance(report, Checkpointed):
        return _commit_checkpoint(run, report.checkpoint, now)
    if isinstance(report, CheckpointFailed):
        run.checkpoint_problem = report.message
    elif run.snapshot and run.snapshot.id == report.id and not run.leased:  # A worker may have read it in time.
        run.snapshot = None
    return []


def _commit_checkpoint(run: Run, checkpoint: Saved, now: float) -> list[Command]:
    """Commits a janitor's copy, unless the run has a later one or has gone back to before it."""
    if run.checkpoint and run.checkpoint.id == checkpoint.id:
        return []
    current = run.snapshot is not None and run.snapshot.id == checkpoint.id
    if current or (run.checkpoint.step if run.checkpoint else 0) < checkpoint.step < run.step:
        return _replace_checkpoint(run, checkpoint, now)
    return [RemoveFromStore(run.key, checkpoint.location)]


def _replace_checkpoint(run: Run, checkpoint: Saved, now: float) -> list[Command]:
    old, run.checkpoint, run.checkpoint_problem = run.checkpoint, checkpoint, None
    run.unsaved_since = None if run.checkpointed and not run.leased else now
    return [RemoveFromStore(run.key, old.location)] if old and old.id != checkpoint.id else []


def fall_back(run: Run) -> list[Command]:
    """Gives up the state that a worker could not read, for the checkpoint or else the start."""
    if run.snapshot:
        run.snapshot = None
        return []
    damaged, run.checkpoint = run.checkpoint, None
    return [RemoveFromStore(run.key, damaged.location)] if damaged else []


def rewind(sweep: Sweep, run: Run) -> None:
    """A run that has lost steps shows the values that it had at the state from which it goes on."""
    if run.leased or run.reported_step <= run.step or run.state in ("diverged", "deleted"):
        return
    if run.saved:
        logged = run.saved.logged
    else:
        baseline = sweep.baselines.get(run.start, {})
        logged = Logged(metrics=baseline, evaluated_step=0 if baseline else None)
    # The names stay, since each has a series in the history.
    run.metrics = dict.fromkeys(run.metrics) | logged.metrics
    run.means, run.evaluated_step, run.reported_step = dict(logged.means), logged.evaluated_step, run.step


def warn_of_loss(sweep: Sweep, run: Run) -> bool:
    """True if the run has lost a committed state since the last call."""
    before, run.settled_step = run.settled_step, run.step
    if run.step >= before or run.state == "deleted":
        return False
    if sum(_WENT_BACK in warning for warning in sweep.warnings) < _MOST_WARNINGS:
        sweep.warn([f"Run {run.key.run} {_WENT_BACK} at step {before}, and has gone back to step {run.step}."])
    else:
        sweep.warn(["More runs have lost their states, and have gone back to earlier steps."])
    return True


def settle(run: Run, now: float, seconds: float | None) -> bool:
    """Asks for a checkpoint that is due, and lets an ended or moving run leave its host. True if it changed the run."""
    before = run.snapshot, run.checkpoint_wanted, run.moving
    overdue = seconds is not None and run.unsaved_since is not None and now - run.unsaved_since >= seconds
    asked_for = run.checkpoint_due_at > (run.checkpoint.step if run.checkpoint else 0)
    run.checkpoint_wanted = not run.checkpointed and (overdue or asked_for or run.moving or not run.active)
    if run.checkpointed and (run.moving or not run.has_work):
        run.snapshot, run.moving = None, False
    return before != (run.snapshot, run.checkpoint_wanted, run.moving)


def drop_outdated(run: Run) -> list[Command]:
    """A completed run whose last state was lost has no use for an earlier one: nothing can go on from that."""
    if run.snapshot is None and run.checkpoint and run.checkpoint.step < run.step:
        return fall_back(run)
    return []


def purge(run: Run) -> list[Command]:
    """Lets go of all that a deleted run had. The sweeper removes its folder."""
    forget = Forget(run.key, list(curves_of(run.metrics, run.throughput)))
    run.snapshot = run.checkpoint = run.origin = None
    run.written, run.metrics, run.means, run.curve = {}, {}, {}, {}
    return [forget]
