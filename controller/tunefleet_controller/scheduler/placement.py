"""Which run goes to which worker."""

from tunefleet_common.messages import RunKey
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.state import Run, Worker


def can_reach(worker: Worker, run: Run) -> bool:
    """Whether the worker can read the run's committed state."""
    return run.snapshot is None or run.snapshot.host == worker.info.host or run.checkpointed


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
    free = [worker for worker in fleet.workers.values() if worker.free]
    if not free:
        return None

    # Somebody may be waiting to export these, and writing a model takes little time.
    for run in fleet.winding_up.values():
        able = [worker for worker in free if can_reach(worker, run)] if not run.leased else []
        if able and fleet.sweeps[run.key.sweep].paused_until is None:
            return max(able, key=lambda worker: run.key in live_runs(fleet, worker)), run

    def share(sweep: str) -> tuple[int, float, str]:
        running = sum(run.state == "running" for run in fleet.admitted[sweep].values())
        return running, fleet.sweeps[sweep].seconds_served, sweep

    for sweep in sorted(fleet.admitted, key=share):
        if fleet.sweeps[sweep].paused_until is not None:
            continue
        waiting = [run for run in fleet.admitted[sweep].values() if not run.leased and not run.held]
        options = []
        for worker in free if waiting else []:
            live = live_runs(fleet, worker)
            options += [
                (
                    fleet.sweeps[sweep].progress(run),
                    run.key not in live,
                    run.models[0] != worker.holdings.base,
                    run.key,
                    worker.info.id,
                )
                for run in waiting
                if can_reach(worker, run)
            ]
        if options:
            *_, key, worker_id = min(options)
            return fleet.workers[worker_id], fleet.run(key)
    return None
