"""Has runs of lower priorities handed back at their next step, where a run of a higher priority waits for a device."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.spec.policies import PRIORITIES, is_above
from tunefleet_controller.scheduler import eligibility, leases, priorities
from tunefleet_controller.scheduler.context import Context
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Lease, Sweep, Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.topology import Pool, device_of

DeviceId = tuple[str, str]
Devices = dict[DeviceId, list[Lease]]
"""Each device with the tasks that would have to end there."""


class _Waiting(NamedTuple):
    sweep: Sweep
    needs: Needs
    runs: int
    """How many of the sweep's runs have these needs."""
    reserving: RunKey | None
    """The run, if it has a reservation."""


def make_room(context: Context) -> bool:
    """Interrupts the tasks on as many devices as the waiting runs can use. Call when nothing more can be placed.

    Returns True if it has moved a reservation to another pool, which may let other runs start.
    """
    fleet, has_moved = context.fleet, False
    claimed: set[DeviceId] = set()
    for sweep, needs, runs, reserving in _waiting_runs(fleet):
        pools = _takeable(context, sweep, needs, but=claimed)
        reserved = fleet.reservations[reserving] if reserving else None
        for _ in range(runs):
            if (pool := _best_pool(fleet, pools, needs.devices, reserved)) is None:
                break
            if reserving and pool != reserved:
                fleet.reservations[reserving], has_moved = pool, True
            for id in _cheapest(fleet, pools[pool], needs.devices):
                claimed.add(id)
                for lease in pools[pool].pop(id):
                    leases.interrupt(context, fleet.run(lease.run))
    return has_moved


def _waiting_runs(fleet: Fleet) -> Iterator[_Waiting]:
    """In the order in which they will get devices. The lowest priority can end nothing, and is left out."""
    for priority in priorities.present(fleet)[:-1]:
        for key in [key for key in fleet.reservations if fleet.sweeps[key.sweep].priority == priority]:
            yield _Waiting(fleet.sweeps[key.sweep], Needs.of_next_task(fleet.run(key)), 1, key)
        for sweep in [each for each in priorities.waiting_sweeps(fleet) if each.priority == priority]:
            yield from (_Waiting(sweep, needs, runs, None) for needs, runs in fleet.queues[sweep.id].counts())


def _takeable(context: Context, sweep: Sweep, needs: Needs, but: set[DeviceId]) -> dict[Pool, Devices]:
    """By pool, the devices that the run could have after the next step.

    A run on one device may need only a slot. A group needs whole devices, and counts the idle ones too.
    """
    fleet, pools = context.fleet, defaultdict[Pool, Devices](dict)
    for worker in fleet.workers.values():
        tasks = [each.lease for each in (worker, *fleet.topology.siblings(worker)) if each.lease]
        ending = [lease for lease in tasks if _may_end(context, sweep, lease)]
        is_takeable = ending == tasks if needs.devices > 1 else worker.lease in ending
        if is_takeable and device_of(worker) not in but and _suits(fleet, sweep, worker, needs):
            pools[Pool.of(worker)][device_of(worker)] = ending
    return pools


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
    if not is_above(sweep.priority, owner.priority) or owner.purpose != "train":
        return False
    if lease.interrupted or lease.only_model:  # Such a task is about to end anyway.
        return True
    if lease.turn_against is None or is_above(sweep.priority, lease.turn_against):
        return True
    has_had_its_time = lease.stepped_at is not None and context.now - lease.stepped_at >= priorities.TURN_SECONDS
    return has_had_its_time and context.fleet.credits.get(owner.priority, 0) <= 0


def _best_pool(fleet: Fleet, pools: dict[Pool, Devices], count: int, reserved: Pool | None) -> Pool | None:
    """Among the pools that have `count` devices to take: the reserved one, or else that which costs least."""

    def cost(pool: Pool) -> tuple[bool, list[tuple[int, int]]]:
        costs = [_cost(fleet, pools[pool][id]) for id in _cheapest(fleet, pools[pool], count)]
        return pool != reserved, costs[::-1]

    return min((pool for pool, devices in pools.items() if len(devices) >= count), key=cost, default=None)


def _cheapest(fleet: Fleet, devices: Devices, count: int) -> list[DeviceId]:
    """Among equals, the devices of one task come together, so that no more groups are broken than need be."""
    return sorted(devices, key=lambda id: (_cost(fleet, devices[id]), [lease.run for lease in devices[id]]))[:count]


def _cost(fleet: Fleet, tasks: list[Lease]) -> tuple[int, int]:
    """Sorts the devices whose tasks are ending anyway first, then the lowest priority, then the fewest ranks."""
    going_on = [lease for lease in tasks if not (lease.interrupted or lease.only_model)]
    highest = max((PRIORITIES.index(fleet.sweeps[lease.run.sweep].priority) for lease in going_on), default=-1)
    return highest, sum(len(lease.group) or 1 for lease in going_on)
