"""What each kind of failure does to the run that met it."""

from dataclasses import dataclass
from typing import Literal

from tunefleet_common.protocol.messages import FailureCause
from tunefleet_controller.scheduler import health, placement, saves
from tunefleet_controller.scheduler.events import Command
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.records import Lease, Pause, Run, Worker
from tunefleet_controller.scheduler.run_queue import Needs

MAX_SETBACKS = 50
"""The most failures, of all kinds together, that a run may have without getting further than ever."""
_LONGEST_PAUSE = 60
_PAUSES_UNTIL_TRAPPED = 8
LEASES_UNTIL_LOST = 4
"""A network mount may hide a file for a while, so a checkpoint counts as lost only after so many leases' time."""


@dataclass(frozen=True)
class Outcome:
    action: Literal["fail", "diverge", "retry", "fall back", "pause"]
    tries: int = 1
    """How often in a row the run may fail in this way. The last time is its end."""
    alone_after: int | None = None
    """After so many in a row, its worker frees the other live runs for it."""
    larger_helps: bool = False
    """If it has failed alone, it is tried on a GPU with more memory, where there is one."""


OUTCOMES: dict[FailureCause, Outcome] = {
    "input": Outcome("fail"),
    "exception": Outcome("fail"),
    "diverged": Outcome("diverge"),
    # Each of these four ends the training process, so the next try on that worker is in a fresh one.
    "memory": Outcome("retry", tries=3, alone_after=1, larger_helps=True),
    # It may have been the kernel, for lack of memory, or no fault of the run's: one that is killed is the next to
    # go on, so trouble on its host tends to hit it again.
    "crash": Outcome("retry", tries=8, alone_after=2),
    "device": Outcome("retry", tries=4),
    "stall": Outcome("retry", tries=2),
    "state": Outcome("fall back", tries=4),
    "missing": Outcome("pause"),
    "disk": Outcome("pause"),
    "kernel": Outcome("pause"),
}


def may_yet_return(run: Run, now: float, lease_seconds: float) -> bool:
    """Called each time a worker finds the run's state missing from the store."""
    if run.missing_since is None or run.missing_since > now:  # The clock starts anew at a reboot.
        run.missing_since = now
    return now - run.missing_since < LEASES_UNTIL_LOST * lease_seconds


def on_failure(
    fleet: Fleet, worker: Worker, lease: Lease, cause: FailureCause, message: str, now: float
) -> list[Command]:
    outcome, run, only_model = OUTCOMES[cause], fleet.run(lease.run), lease.only_model
    host, others = worker.info.host, [each for each in fleet.workers.values() if not each.set_aside]
    larger = [each for each in others if each.memory > worker.memory] if outcome.larger_helps else []
    if outcome.action == "pause":
        pauses = fleet.sweeps[run.key.sweep].pauses
        pauses.setdefault(host, Pause()).begin(message, now, 1, _LONGEST_PAUSE)
        run.moving = any(other.info.host != host for other in others)
        is_trapped = run.checkpoint_problem and pauses[host].count >= _PAUSES_UNTIL_TRAPPED
        if is_trapped and any(other.info.host not in pauses for other in others):
            run.snapshot = None  # Its host cannot get it out, so it goes on elsewhere from its checkpoint.
    elif larger and run.alone:
        run.outgrown, run.strikes, run.retries = worker.memory, {}, run.retries + 1
        run.moving = all(each.info.host != host for each in larger)
    elif outcome.action == "diverge" and run.state != "deleted":
        run.state, run.stopped_by, run.reason = "diverged", None, message
    elif outcome.action in ("retry", "fall back"):
        _retry(run, cause, message, only_model)
        if outcome.action == "retry" and not larger:
            health.note_failure(fleet, worker, run, message)
            able = placement.able_workers(fleet, Needs.of(run))
            run.moving |= run.needs_sound_worker and all(each.info.host != host for each in able)
    else:
        _give_up(run, message, only_model, bad_input=cause == "input")
    return saves.fall_back(run) if outcome.action == "fall back" else []


def _retry(run: Run, cause: FailureCause, message: str, only_model: bool) -> None:
    outcome = OUTCOMES[cause]
    strikes = run.strikes[cause] = run.strikes.get(cause, 0) + 1
    run.setbacks += 1
    run.alone |= strikes == outcome.alone_after
    if strikes >= outcome.tries or run.setbacks >= MAX_SETBACKS:
        _give_up(run, f"Gave up after {run.setbacks} tries. {message}", only_model)
    else:
        run.retries += 1


def _give_up(run: Run, message: str, only_model: bool, bad_input: bool = False) -> None:
    if only_model and run.needs_model:
        left_undone = "evaluated" if run.step in run.written else "written"
        run.unwritable_step, run.error = run.step, f"Its model could not be {left_undone}. {message}"
    elif run.active and not only_model:
        run.state, run.error, run.bad_input = "failed", message, bad_input
