"""Chooses which run goes to which worker, and which run moves to another host."""

import itertools
from collections.abc import Iterator

from tunefleet_common.protocol.messages import RunKey
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.run_record import Run


def able_workers(fleet: Fleet, needs: Needs) -> list[Worker]:
    """The workers, busy or not and on any host, that a run with these needs may go to."""
    workers = [worker for worker in fleet.workers.values() if worker.usable]
    if needs.outgrown is not None:
        largest = max((worker.memory for worker in workers), default=0)
        # Once the larger GPUs have left, the largest remaining GPU may try again.
        workers = [worker for worker in workers if worker.memory > needs.outgrown or worker.memory == largest]
    if needs.sound_worker:
        workers = [worker for worker in workers if not worker.failures] or workers
    return workers


def _fits(fleet: Fleet, worker: Worker, needs: Needs) -> bool:
    if needs.outgrown is None and not needs.sound_worker:
        return True
    return any(each is worker for each in able_workers(fleet, needs))


def _can_take(fleet: Fleet, worker: Worker, needs: Needs) -> bool:
    if needs.worker:
        return needs.worker == worker.info.id
    return needs.host in (None, worker.info.host) and _fits(fleet, worker, needs)


def _free_for(fleet: Fleet, sweep: str) -> list[Worker]:
    return [worker for worker in fleet.free.values() if not fleet.sweeps[sweep].is_paused_on(worker.info.host)]


def _by_share(fleet: Fleet) -> list[str]:
    """The sweeps with queued runs, in fair-share order: fewest workers first, then least time served."""
    waiting = (sweep for sweep in fleet.admitted if fleet.queues[sweep].places)
    return sorted(waiting, key=lambda sweep: (len(fleet.running[sweep]), fleet.sweeps[sweep].seconds_served, sweep))


def live_runs(fleet: Fleet, worker: Worker) -> set[RunKey]:
    """The runs that the worker could continue straight from its memory."""
    return {
        key
        for key, state_id in worker.holdings.live
        if (run := fleet.find(key)) and run.has_work and _latest_state_id(run) == state_id
    }


def _latest_state_id(run: Run) -> str | None:
    if run.saves.writing:
        return run.saves.writing.state_id
    return run.saved.id if run.saved else None


def next_placement(fleet: Fleet) -> tuple[Worker, Run] | None:
    """The next run to start and its worker, or None if no free worker has anything to do.

    Within a sweep, the run with the least progress goes first. Ties go to a run that the worker holds live, then to
    a run on the worker's loaded base model, then to the lowest id. A run stays on the host that has its snapshot.
    """
    if not fleet.free:
        return None
    # Ended runs come first: a user may be waiting to export them, and writing a model takes little time.
    for run in fleet.winding_up.values():
        needs = Needs.of(run)._replace(host=None) if run.checkpointed else Needs.of(run)
        if not run.leased and (able := [w for w in _free_for(fleet, run.key.sweep) if _can_take(fleet, w, needs)]):
            return max(able, key=lambda worker: run.key in live_runs(fleet, worker)), run
    # A run that is marked as moving stays after all if its own host has nothing else to do.
    for moving, sweep in itertools.product((False, True), _by_share(fleet)):
        options = (option for worker in _free_for(fleet, sweep) for option in _options(fleet, sweep, worker, moving))
        if best := min(options, default=None):
            *_, number, worker_id = best
            return fleet.workers[worker_id], fleet.runs[sweep][number]
    return None


def _options(fleet: Fleet, sweep: str, worker: Worker, moving: bool) -> Iterator[tuple[float, bool, bool, int, str]]:
    """The worker's candidate runs, each as a sort key. The lowest key is the best."""
    queue = fleet.queues[sweep]
    live = {key.run for key in live_runs(fleet, worker) if key.sweep == sweep and key.run in queue.places}
    for needs, (progress, number) in (*queue.heads(), *(queue.places[number] for number in live)):
        if needs.moving == moving and _can_take(fleet, worker, needs):
            yield progress, number not in live, needs.base != worker.holdings.base, number, worker.info.id


def next_move(fleet: Fleet) -> Run | None:
    """A run to move off its host because another host's worker idles. Call when nothing more can be placed.

    A moving run must wait for its checkpoint, so the choice is the run that its own host would reach last.
    """
    sweeps = _by_share(fleet) if fleet.free else []
    for sweep in sweeps:
        idle = _free_for(fleet, sweep)
        on_their_way = sum(fleet.queues[each].count_moving() for each in sweeps)
        places = [
            place
            for needs, place in fleet.queues[sweep].tails()
            if not (needs.worker or fleet.runs[sweep][place[1]].saves.is_moving)
            and sum(_fits(fleet, worker, needs) for worker in idle) > on_their_way
        ]
        if places:
            return fleet.runs[sweep][max(places)[1]]
    return None
