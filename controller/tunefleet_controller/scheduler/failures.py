"""Decides what each cause of failure does to a run: fail, diverge, retry, fall back or pause."""

from dataclasses import dataclass
from typing import Literal

from tunefleet_common.protocol.messages import FailureCause
from tunefleet_controller.scheduler import eligibility, health, lifecycle, saves
from tunefleet_controller.scheduler.events import Command
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Lease, Pause, Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import in_large_pools

MAX_FAILURES_WITHOUT_PROGRESS = 50
"""The most failures, of all causes together, that a run may have without passing its furthest step."""
_LONGEST_PAUSE = 60
_PAUSES_UNTIL_TRAPPED = 8
LEASES_UNTIL_LOST = 4
"""A missing checkpoint counts as lost only after this many lease periods: a network mount may hide a file briefly."""


@dataclass(frozen=True)
class Outcome:
    action: Literal["fail", "diverge", "retry", "fall back", "pause"]
    tries: int = 1
    """The run is given up at this many consecutive failures with this cause."""
    whole_gpu_after: int | None = None
    """After this many consecutive failures, the worker evicts all other live runs first."""
    larger_helps: bool = False
    """Whether a run that fails with a whole GPU to itself is retried on a GPU with more memory, if one exists."""


OUTCOMES: dict[FailureCause, Outcome] = {
    "input": Outcome("fail"),
    "exception": Outcome("fail"),
    "diverged": Outcome("diverge"),
    # Each of these four causes ends the training process, so the next try on that worker gets a fresh process.
    "memory": Outcome("retry", tries=3, whole_gpu_after=1, larger_helps=True),
    # A crash may come from the kernel's OOM killer, or be no fault of the run. A killed run is the next to be
    # scheduled, so trouble on its host tends to hit the same run again.
    "crash": Outcome("retry", tries=8, whole_gpu_after=2),
    "device": Outcome("retry", tries=4),
    "stall": Outcome("retry", tries=2),
    "state": Outcome("fall back", tries=4),
    "missing": Outcome("pause"),
    "disk": Outcome("pause"),
    "kernel": Outcome("pause"),
}


def may_yet_return(run: Run, now: float, lease_seconds: float) -> bool:
    """Whether the run's missing state may still reappear. Called each time a worker misses the state in the store."""
    if run.saves.missing_since is None or run.saves.missing_since > now:  # The clock starts anew at a reboot.
        run.saves.missing_since = now
    return now - run.saves.missing_since < LEASES_UNTIL_LOST * lease_seconds


def on_failure(
    fleet: Fleet, worker: Worker, lease: Lease, cause: FailureCause, message: str, now: float
) -> list[Command]:
    outcome = OUTCOMES[cause]
    run, only_model = fleet.run(lease.run), lease.only_model
    host = worker.info.host
    others = in_large_pools([each for each in fleet.workers.values() if not each.set_aside], run.devices)
    larger = [each for each in others if each.memory > worker.memory] if outcome.larger_helps else []
    larger = in_large_pools(larger, run.devices)
    if outcome.action == "pause":
        pauses = fleet.sweeps[run.key.sweep].pauses
        pauses.setdefault(host, Pause()).begin(message, now, 1, _LONGEST_PAUSE)
        run.saves.is_moving = any(other.info.host != host for other in others)
        is_trapped = run.saves.checkpoint_problem and pauses[host].count >= _PAUSES_UNTIL_TRAPPED
        if is_trapped and any(other.info.host not in pauses for other in others):
            # The host cannot copy the snapshot to the store, so another host resumes from the checkpoint.
            run.saves.snapshot = None
    elif cause == "memory" and lease.had_company:
        # The other slots may have taken the memory, so this counts against neither the run nor the worker.
        run.failures.needs_whole_gpu = True
        run.failures.retries += 1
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
            able = eligibility.able_workers(fleet, Needs.of(run))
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
