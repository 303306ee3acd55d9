"""Which run goes to which worker."""

from collections.abc import Iterator

from tunefleet_common.messages import RunKey
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.line import Needs
from tunefleet_controller.scheduler.state import Run, Worker


def can_reach(worker: Worker, needs: Needs) -> bool:
    """Whether the worker can read the run's committed state."""
    return needs.checkpointed or needs.host == worker.info.host


def live_runs(fleet: Fleet, worker: Worker) -> set[RunKey]:
    """The runs that the worker could go on with as they stand in its memory."""
    return {
        key
        for key, state_id in worker.holdings.live
        if (run := fleet.run(key)).has_work and run.saved and run.saved.id == state_id
    }


def next_placement(fleet: Fleet) -> tuple[Worker, Run] | None:
    """The next run to start and its worker, or None if no free worker has anything to do.

    The sweep with the fewest workers goes first, then the one that has had the least time. Within it, the run
    with the least progress does. Ties go to a run that the worker holds live, then to one on the base model that
    it has loaded, then to the lowest id.
    """
    if not (free := fleet.free.values()):
        return None
    # Somebody may be waiting to export these, and writing a model takes little time.
    for run in fleet.winding_up.values():
        able = [worker for worker in free if can_reach(worker, Needs.of(run))] if not run.leased else []
        if able and fleet.sweeps[run.key.sweep].paused_until is None:
            return max(able, key=lambda worker: run.key in live_runs(fleet, worker)), run

    def share(sweep: str) -> tuple[int, float, str]:
        return len(fleet.running[sweep]), fleet.sweeps[sweep].seconds_served, sweep

    for sweep in sorted(fleet.admitted, key=share):
        if not fleet.lines[sweep].places or fleet.sweeps[sweep].paused_until is not None:
            continue
        if best := min((option for worker in free for option in _options(fleet, sweep, worker)), default=None):
            *_, number, worker_id = best
            return fleet.workers[worker_id], fleet.runs[sweep][number]
    return None


def _options(fleet: Fleet, sweep: str, worker: Worker) -> Iterator[tuple[float, bool, bool, int, str]]:
    """The runs among which the worker's best is, each as a key to compare."""
    line = fleet.lines[sweep]
    live = {key.run for key in live_runs(fleet, worker) if key.sweep == sweep and key.run in line.places}
    for needs, (progress, number) in (*line.heads(), *(line.places[number] for number in live)):
        if can_reach(worker, needs):
            yield progress, number not in live, needs.base != worker.holdings.base, number, worker.info.id
