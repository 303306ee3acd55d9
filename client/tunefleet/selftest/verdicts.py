"""Judges a trained run: whether it equals plain TRL's, and whether the switch or fault under test really happened.

Each `require_` function raises CheckFailed if the evidence is missing.
"""

from itertools import pairwise
from pathlib import Path

from tunefleet.selftest import comparison
from tunefleet.selftest.cases import Case
from tunefleet.selftest.failures import CheckFailed
from tunefleet.selftest.fleet import TrainedSweep
from tunefleet.selftest.plain_trl import outcome_of
from tunefleet_common.protocol.selftest import PlainFolder, read_notes
from tunefleet_common.protocol.views import RunView

_BUILD_MARK = "***** Running training *****"
"""Transformers logs this line when a training loop begins. A parked loop continues without logging it."""


def require_completed(run: RunView) -> None:
    if run.state != "completed":
        raise CheckFailed(f"the run ended as {run.state} at step {run.step}: {run.error or run.reason}")


def require_equal_to_plain(run: RunView, case: Case, folder: PlainFolder) -> None:
    require_completed(run)
    plain = outcome_of(case, folder)
    if not any(log.get("grad_norm") for log in plain.history):
        raise CheckFailed("no step under plain TRL had a usable gradient, so there is nothing to compare")
    evaluation = plain.final_evaluation and comparison.without_timings(plain.final_evaluation)
    differences = [
        comparison.log_difference(run.history or [], comparison.by_step(plain.history), evaluation),
        comparison.weight_difference(Path(run.model or ""), folder.trained_model(case.name)),
    ]
    if any(differences):
        raise CheckFailed("; ".join(filter(None, differences)))


def require_rebuilds(run: RunView, sweep: TrainedSweep) -> int:
    """Returns how often the run's trainer was built again from a snapshot."""
    rebuilds = sweep.logs[run.id].count(_BUILD_MARK) - 1
    if rebuilds < 1:
        raise CheckFailed("the run was never rebuilt")
    return rebuilds


def require_live_switches(run: RunView, sweep: TrainedSweep) -> int:
    """Returns how often the run's parked loop continued after another run had trained on the same worker."""
    others = [chunk.first_step_at for other in sweep.runs if other.id != run.id for chunk in other.chunks or []]
    switches = 0
    for before, after in pairwise(run.chunks or []):
        switches += any(before.last_step_at < began < after.first_step_at for began in others)
    live_switches = switches - require_rebuilds(run, sweep)
    if live_switches < 1:
        raise CheckFailed("the run never went on as a parked loop after a switch")
    return live_switches


def require_new_process(faulty: RunView, sweep: TrainedSweep) -> float:
    """Requires that the run that provoked a fault was retried in another process. Returns the fault's time."""
    notes = read_notes(sweep.logs[faulty.id])
    if not notes:
        raise CheckFailed(f"the run that was to provoke the fault did not get there: {faulty.error}")
    if not faulty.retries or notes[0]["pid"] == notes[-1]["pid"]:
        raise CheckFailed(f"the run that provoked the fault did not go on in a new process: {faulty.error}")
    return notes[0]["at"]


def require_under_way(run: RunView, moment: float) -> None:
    chunks = run.chunks or []
    if not chunks[0].last_step_at < moment < chunks[-1].first_step_at:
        raise CheckFailed("the run was not under way when its process was killed")


def require_groups(run: RunView, size: int) -> None:
    if not run.chunks or any(len(set(chunk.group)) != size for chunk in run.chunks):
        raise CheckFailed(f"not every chunk was trained by {size} workers")


def require_all_slots(sweep: TrainedSweep, slots: int) -> None:
    if (used := len({chunk.worker for run in sweep.runs for chunk in run.chunks or []})) != slots:
        raise CheckFailed(f"the runs were trained on {used} of the device's {slots} slots")


def require_causes(sweep: TrainedSweep, expected: list[str]) -> None:
    if sweep.failure_causes != expected:
        raise CheckFailed(f"the fleet classified its failures as {sweep.failure_causes}, and not as {expected}")


def require_no_retries(run: RunView) -> None:
    if run.retries:
        raise CheckFailed(f"{run.retries} of the run's chunks failed and were trained again, with no fault provoked")
