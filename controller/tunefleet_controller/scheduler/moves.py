"""Chooses the runs that leave the host of their snapshot, through a checkpoint in the store."""

from tunefleet_controller.scheduler import device_sharing, eligibility, placement
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import device_of, group_sizes


def next_move(fleet: Fleet) -> Run | None:
    """A run to move off its host because another host's workers idle. Call when nothing more can be placed.

    A moving run must wait for its checkpoint, so the choice is the run that its own host would reach last.
    """
    sweeps = placement.by_share(fleet) if fleet.free else []
    free = placement.unreserved_workers(fleet) if sweeps else []
    for sweep in sweeps if free else ():
        idle = [worker for worker in free if not fleet.sweeps[sweep].is_paused_on(worker.info.host)]
        on_their_way = sum(fleet.queues[each].count_moving_devices() for each in sweeps)
        places = []
        for needs, place in fleet.queues[sweep].tails():
            run = fleet.runs[sweep][place[1]]
            can_move = needs.host and not (needs.worker or run.saves.is_moving)
            if can_move and _room_elsewhere(fleet, run, needs, idle) >= on_their_way + run.devices:
                places.append(place)
        if places:
            return fleet.runs[sweep][max(places)[1]]
    return None


def _room_elsewhere(fleet: Fleet, run: Run, needs: Needs, idle: list[Worker]) -> int:
    """How many devices, or slots for a run that can share, the idle workers of other hosts have for such a run."""
    workers = [
        worker
        for worker in idle
        if worker.info.host != needs.host and device_sharing.slots_in_the_way(fleet, run, worker) is not None
    ]
    if needs.is_choosy:
        able = {worker.info.id for worker in eligibility.able_workers(fleet, needs)}
        workers = [worker for worker in workers if worker.info.id in able]
    if run.devices > 1:
        return sum(size for size in group_sizes(workers).values() if size >= run.devices)
    if workers and device_sharing.must_run_alone(fleet, run, workers[0]):
        return len(set(map(device_of, workers)))
    return len(workers)


def groups_on_too_small_hosts(fleet: Fleet) -> list[Run]:
    """The queued runs on several devices that only another host can hold. They move however busy that host is."""
    runs = []
    for sweep in fleet.admitted:
        queue = fleet.queues[sweep]
        for needs, _ in queue.heads():
            if needs.devices > 1 and needs.host and not needs.moving:
                hosts = {worker.info.host for worker in eligibility.able_workers(fleet, needs)}
                if hosts and needs.host not in hosts:
                    runs += [fleet.runs[sweep][number] for number in queue.numbers_with(needs)]
    return [run for run in runs if not run.saves.is_moving]
