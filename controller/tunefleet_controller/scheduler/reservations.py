"""Keeps devices free for a run that cannot start at once: a group, or a run that needs more of a shared device.

A reservation names a pool and no workers. It holds as many of the pool's devices as its run needs, always those that
are closest to being free, and these get no other runs. So the run starts once the tasks that were on them have ended.
An older reservation chooses its devices before a younger one, so two reservations never wait for each other.
"""

from collections import defaultdict
from collections.abc import Container, Iterator

from tunefleet_controller.scheduler import device_sharing, eligibility, priorities
from tunefleet_controller.scheduler.holdings import intact_group, live_runs
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import Pool, device_of

Device = list[Worker]
"""The slots of one device that a run may go to."""


def drop_impossible(fleet: Fleet) -> None:
    """Puts each run back into its queue whose reserved pool can no longer take it."""
    for key, pool in list(fleet.reservations.items()):
        run = fleet.run(key)
        needs = Needs.of_next_task(run)
        is_reachable = needs.host in (None, pool.host) and not fleet.sweeps[key.sweep].is_paused_on(pool.host)
        if not (is_reachable and eligibility.able_in_pool(fleet, needs, pool)):
            del fleet.reservations[key]
            fleet.touch(run)


def held_devices(fleet: Fleet) -> Iterator[tuple[Run, list[Device]]]:
    """Each run that has a reservation, by priority and then oldest first, with the devices that it holds for now."""
    taken: set[tuple[str, str]] = set()
    order = priorities.in_order(fleet)
    for run in sorted(map(fleet.run, fleet.reservations), key=lambda run: priorities.place_of(fleet, run, order)):
        devices = closest_devices(fleet, run, fleet.reservations[run.key], but=taken)
        taken.update(device_of(slots[0]) for slots in devices)
        yield run, devices


def closest_devices(fleet: Fleet, run: Run, pool: Pool, but: Container[tuple[str, str]] = ()) -> list[Device]:
    """As many of the pool's devices as the run needs: those that no task blocks, then those with the fewest tasks."""
    devices = defaultdict(list)
    for worker in eligibility.able_in_pool(fleet, Needs.of_next_task(run), pool):
        if device_of(worker) not in but:
            devices[device_of(worker)].append(worker)

    def distance(slots: Device) -> tuple[bool, int]:
        is_blocked = all(device_sharing.slots_in_the_way(fleet, run, each) is None for each in slots if each.free)
        tasks = device_sharing.load(fleet, slots[0]) + (slots[0].lease is not None)
        return is_blocked, tasks

    return sorted(devices.values(), key=distance)[: run.devices]


def all_slots(fleet: Fleet, devices: list[Device]) -> list[Worker]:
    """Every slot of the devices, also those that the run may not go to."""
    return [worker for first, *_ in devices for worker in (first, *fleet.topology.siblings(first))]


def slots_to_vacate(fleet: Fleet) -> set[str]:
    """The ids of the idle workers whose memory keeps a run with a reservation from starting."""
    return {
        worker.info.id
        for run, devices in held_devices(fleet)
        for slots in devices
        for worker in _in_the_way(fleet, run, slots)
        if not worker.leases
    }


def _in_the_way(fleet: Fleet, run: Run, slots: Device) -> list[Worker]:
    """The slots that must vacate. The run is meant for the slot whose memory is of most use to it."""

    def usefulness(worker: Worker) -> tuple[bool, bool, bool, int]:
        has_ranks = len(intact_group(fleet, worker)) == run.devices
        is_vacating = worker.vacating_since is not None
        return not is_vacating, run.key in live_runs(fleet, worker), has_ranks, worker.holdings.memory

    free = sorted((worker for worker in slots if worker.free), key=usefulness, reverse=True)
    choices = [each for worker in free if (each := device_sharing.slots_in_the_way(fleet, run, worker)) is not None]
    return choices[0] if choices and all(choices) else []
