"""What each kind of failure does to the run that met it."""

from dataclasses import dataclass
from typing import Literal

from tunefleet_common.protocol.messages import FailureCause
from tunefleet_controller.scheduler import health, lifecycle, placement, saves
from tunefleet_controller.scheduler.events import Command
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.records import Lease, Pause, Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.run_record import Run

MAX_FAILURES_WITHOUT_PROGRESS = 50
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
    whole_gpu_after: int | None = None
    """After so many in a row, its worker frees the other live runs for it."""
    larger_helps: bool = False
    """If it has failed alone, it is tried on a GPU with more memory, where there is one."""


OUTCOMES: dict[FailureCause, Outcome] = {
    "input": Outcome("fail"),
    "exception": Outcome("fail"),
    "diverged": Outcome("diverge"),
    # Each of these four ends the training process, so the next try on that worker is in a fresh one.
    "memory": Outcome("retry", tries=3, whole_gpu_after=1, larger_helps=True),
    # It may have been the kernel, for lack of memory, or no fault of the run's: one that is killed is the next to
    # go on, so trouble on its host tends to hit it again.
    "crash": Outcome("retry", tries=8, whole_gpu_after=2),
    "device": Outcome("retry", tries=4),
    "stall": Outcome("retry", tries=2),
    "state": Outcome("fall back", tries=4),
    "missing": Outcome("pause"),
    "disk": Outcome("pause"),
    "kernel": Outcome("pause"),
}


def may_yet_return(run: Run, now: float, lease_seconds: float) -> bool:
    """Called each time a worker finds the run's state missing from the store."""
    if run.saves.missing_since is None or run.saves.missing_since > now:  # The clock starts anew at a reboot.
        run.saves.missing_since = now
    return now - run.saves.missing_since < LEASES_UNTIL_LOST * lease_seconds


def on_failure(
    fleet: Fleet, worker: Worker, lease: Lease, cause: FailureCause, message: str, now: float
) -> list[Command]:
    outcome, run, only_model = OUTCOMES[cause], fleet.run(lease.run), lease.only_model
    host, others = worker.info.host, [each for each in fleet.workers.values() if not each.set_aside]
    larger = [each for each in others if each.memory > worker.memory] if outcome.larger_helps else []
    if outcome.action == "pause":
        pauses = fleet.sweeps[run.key.sweep].pauses
        pauses.setdefault(host, Pause()).begin(message, now, 1, _LONGEST_PAUSE)
        run.saves.is_moving = any(other.info.host != host for other in others)
        is_trapped = run.saves.checkpoint_problem and pauses[host].count >= _PAUSES_UNTIL_TRAPPED
        if is_trapped and any(other.info.host not in pauses for other in others):
            run.saves.snapshot = None  # The host cannot copy it to the store, so another host takes the checkpoint.
    elif larger and run.failures.needs_whole_gpu:
        run.failures.outgrown_memory = worker.memory
        run.failures.since_commit = {}
        run.failures.retries += 1
        run.saves.is_moving = all(each.info.host != host for each in larger)
    elif outcome.action == "diverge" and lifecycle.allows(run.state, "diverged"):
        run.state, run.stopped_by, run.reason = "diverged", None, message
    elif outcome.action in ("retry", "fall back"):
        _retry(run, cause, message, only_model)
        if outcome.action == "retry" and not larger:
            health.note_failure(fleet, worker, run, message)
            able = placement.able_workers(fleet, Needs.of(run))
            run.saves.is_moving |= run.needs_sound_worker and all(each.info.host != host for each in able)
    else:
        _give_up(run, message, only_model, bad_input=cause == "input")
    return saves.fall_back(run) if outcome.action == "fall back" else []


def _retry(run: Run, cause: FailureCause, message: str, only_model: bool) -> None:
    outcome = OUTCOMES[cause]
    failures = run.failures
    in_a_row = failures.since_commit[cause] = failures.since_commit.get(cause, 0) + 1
    failures.since_furthest_step += 1
    failures.needs_whole_gpu |= in_a_row == outcome.whole_gpu_after
    if in_a_row >= outcome.tries or failures.since_furthest_step >= MAX_FAILURES_WITHOUT_PROGRESS:
        _give_up(run, f"Gave up after {failures.since_furthest_step} tries. {message}", only_model)
    else:
        failures.retries += 1


def _give_up(run: Run, message: str, only_model: bool, bad_input: bool = False) -> None:
    if only_model and run.needs_model:
        left_undone = "evaluated" if run.step in run.saves.model_locations else "written"
        run.saves.unwritable_step, run.failures.error = run.step, f"Its model could not be {left_undone}. {message}"
    elif run.active and not only_model:
        run.state, run.failures.error, run.failures.is_bad_input = "failed", message, bad_input
