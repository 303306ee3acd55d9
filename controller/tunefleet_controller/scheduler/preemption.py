"""Has runs of lower priorities handed back at their next step, where a run of a higher priority waits for a device."""

from collections import defaultdict
from collections.abc import Iterator

from tunefleet_common.spec.policies import PRIORITIES
from tunefleet_controller.scheduler import eligibility, leases, priorities
from tunefleet_controller.scheduler.context import Context
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Lease, Sweep, Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.topology import Pool, device_of

DeviceId = tuple[str, str]


def make_room(context: Context) -> None:
    """Interrupts the tasks on as many devices as the waiting runs can use. Call when nothing more can be placed."""
    fleet = context.fleet
    if len(priorities.present(fleet)) < 2:
        return
    claimed: set[DeviceId] = set()
    for sweep in sorted(priorities.waiting_sweeps(fleet), key=lambda each: -PRIORITIES.index(each.priority)):
        for needs, runs in _waiting_runs(fleet, sweep):
            devices = {id: tasks for id, tasks in _takeable(context, sweep, needs).items() if id not in claimed}
            for _ in range(min(len(devices), runs * needs.devices)):
                cheapest = min(devices, key=lambda id: _cost(fleet, devices[id]))
                claimed.add(cheapest)
                for lease in devices.pop(cheapest):
                    leases.interrupt(context, fleet.run(lease.run))


def _waiting_runs(fleet: Fleet, sweep: Sweep) -> Iterator[tuple[Needs, int]]:
    """What the sweep's waiting runs need, each with the number of those runs."""
    yield from ((Needs.of_next_task(fleet.run(key)), 1) for key in fleet.reservations if key.sweep == sweep.id)
    yield from fleet.queues[sweep.id].counts()


def _takeable(context: Context, sweep: Sweep, needs: Needs) -> dict[DeviceId, list[Lease]]:
    """The devices that suit the run, each with the tasks there that the sweep may end.

    A group also counts the idle devices, since it has to gather only the rest.
    """
    devices, gathers = defaultdict[DeviceId, list[Lease]](list), needs.devices > 1
    for worker in context.fleet.workers.values():
        may_end = worker.lease is not None and _may_end(context, sweep, worker.lease)
        if (may_end or (gathers and worker.free)) and _suits(context.fleet, sweep, worker, needs):
            devices[device_of(worker)] += filter(None, [worker.lease])
    return devices


def _suits(fleet: Fleet, sweep: Sweep, worker: Worker, needs: Needs) -> bool:
    if not worker.usable or sweep.is_paused_on(worker.info.host):
        return False
    if needs.devices == 1:
        return eligibility.can_take(fleet, worker, needs)
    able = eligibility.able_in_pool(fleet, needs, Pool.of(worker))
    return needs.host in (None, worker.info.host) and any(each is worker for each in able)


def _may_end(context: Context, sweep: Sweep, lease: Lease) -> bool:
    """Only training can be handed back. A turn ends once it has had its time and has spent its priority's credit."""
    owner = context.fleet.sweeps[lease.run.sweep]
    if not priorities.is_above(sweep.priority, owner.priority) or owner.purpose != "train":
        return False
    if lease.interrupted or lease.only_model:  # Such a task is about to end anyway.
        return True
    if lease.turn_against is None or priorities.is_above(sweep.priority, lease.turn_against):
        return True
    has_had_its_time = lease.stepped_at is not None and context.now - lease.stepped_at >= priorities.TURN_SECONDS
    return has_had_its_time and context.fleet.credits.get(owner.priority, 0) <= 0


def _cost(fleet: Fleet, tasks: list[Lease]) -> tuple[int, int]:
    """Sorts the devices whose tasks are ending anyway first, then the lowest priority, then the fewest ranks."""
    going_on = [lease for lease in tasks if not (lease.interrupted or lease.only_model)]
    highest = max((PRIORITIES.index(fleet.sweeps[lease.run.sweep].priority) for lease in going_on), default=-1)
    return highest, sum(len(lease.group) or 1 for lease in going_on)
