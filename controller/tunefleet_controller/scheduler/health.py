"""Sets a worker aside when its tasks fail and the same runs then succeed on other workers."""

from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Pause, Worker
from tunefleet_controller.scheduler.run_record import Run

FAILURES_TO_SET_ASIDE = 3
LONGEST_PAUSE = 3600


def note_failure(fleet: Fleet, worker: Worker, run: Run, message: str) -> None:
    """Counts a failure that the device may have caused. Only the run's result on another worker will tell."""
    worker.failures += 1
    if run.key not in worker.failed_runs:
        worker.failed_runs.append(run.key)
    worker.pause.reason = f"Its tasks fail where other workers' succeed, so it is tried again later. {message}"
    fleet.touch_worker(worker)


def clear(fleet: Fleet, worker: Worker) -> None:
    worker.failures, worker.failed_runs, worker.pause = 0, [], Pause()
    fleet.touch_worker(worker)


def note_success(fleet: Fleet, workers: list[Worker], run: Run, now: float, shortest_pause: float) -> None:
    """Clears the failures of the run's workers, and sets aside any worker that keeps failing and has failed this run.

    Call this before committing the run's new state, because the commit resets the run's failures.
    """
    for worker in workers:
        if worker.failures:
            clear(fleet, worker)
    for other in fleet.workers.values() if run.failures.since_commit else ():
        if run.key in other.failed_runs and other.failures >= FAILURES_TO_SET_ASIDE:
            _set_aside(fleet, other, now, shortest_pause)


def _set_aside(fleet: Fleet, worker: Worker, now: float, shortest_pause: float) -> None:
    worker.pause.begin(str(worker.pause.reason), now, shortest_pause, LONGEST_PAUSE)
    for run in filter(None, map(fleet.find, worker.failed_runs)):
        run.failures.needs_whole_gpu = False  # The worker caused the lack of memory, not the run.
        fleet.touch(run)
    worker.failed_runs = []
    fleet.touch_worker(worker)
