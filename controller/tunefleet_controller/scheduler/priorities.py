"""Shares the devices among the priorities. The highest goes first, and each other gets a ninth of the time above it.

A lower priority earns *credit*, in seconds of a device, while the priority above it trains, and spends it by training.
With enough credit it gets a *turn*: a task that goes before the runs of higher priorities, and that they cannot end at
once. `preemption.py` ends the other tasks of lower priorities.
"""

import itertools
from collections import defaultdict

from tunefleet_common.spec.policies import PRIORITIES, Priority
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

SHARE_OF_THE_ONE_ABOVE = 1 / 9
TURN_SECONDS = 60
"""How long a turn may last from its first step, so that building the run is worth its time."""
_CREDIT_FOR_A_TURN = 5
_MOST_DEBT = 600
"""A priority also spends credit on devices that nobody else wanted. That must not cost it its turns for long."""


def is_above(priority: Priority, other: Priority) -> bool:
    return PRIORITIES.index(priority) > PRIORITIES.index(other)


def present(fleet: Fleet) -> list[Priority]:
    """The priorities of the sweeps that have runs in progress, the highest first."""
    return sorted({fleet.sweeps[id].priority for id in fleet.admitted}, key=PRIORITIES.index, reverse=True)


def _competing(fleet: Fleet) -> list[Priority]:
    competing = {fleet.sweeps[id].priority for id in fleet.competing_sweeps()}
    return sorted(competing, key=PRIORITIES.index, reverse=True)


def _devices_in_use(fleet: Fleet) -> defaultdict[Priority, float]:
    devices = defaultdict[Priority, float](float)
    for worker in fleet.workers.values():
        if worker.lease:
            devices[fleet.sweeps[worker.lease.run.sweep].priority] += worker.lease.device_share
    return devices


def note_time(fleet: Fleet, seconds: float) -> None:
    """Updates the credits for the `seconds` since the last event."""
    fleet.credits = {priority: fleet.credits.get(priority, 0) for priority in present(fleet)[1:]}
    if not fleet.credits:
        return
    devices = _devices_in_use(fleet)
    for above, priority in itertools.pairwise(_competing(fleet)):
        earned = seconds * (devices[above] * SHARE_OF_THE_ONE_ABOVE - devices[priority])
        fleet.credits[priority] = max(-_MOST_DEBT, fleet.credits[priority] + earned)


def in_order(fleet: Fleet) -> list[Priority]:
    """The priorities in the order in which they get free workers: those that are owed a turn, then the highest."""
    priorities = present(fleet)
    if len(priorities) < 2:
        return priorities or ["normal"]
    devices = _devices_in_use(fleet)

    def is_owed_a_turn(priority: Priority) -> bool:
        return fleet.credits.get(priority, 0) >= _CREDIT_FOR_A_TURN + TURN_SECONDS * devices[priority]

    return sorted(priorities, key=is_owed_a_turn, reverse=True)


def place_of(fleet: Fleet, run: Run, order: list[Priority]) -> int:
    """The run's place in the result of `in_order`. A run that has ended and only needs its model comes first."""
    return order.index(fleet.sweeps[run.key.sweep].priority) if run.active else 0


def waiting_sweeps(fleet: Fleet) -> list[Sweep]:
    """The sweeps that have a run which is ready for a worker, or is gathering devices."""
    reserving = {key.sweep for key in fleet.reservations}
    return [fleet.sweeps[id] for id in fleet.admitted if fleet.queues[id].places or id in reserving]


def highest_passed(fleet: Fleet, run: Run) -> Priority | None:
    """The highest priority above the run's that has a run waiting."""
    above = [each.priority for each in waiting_sweeps(fleet)]
    above = [priority for priority in above if is_above(priority, fleet.sweeps[run.key.sweep].priority)]
    return max(above, key=PRIORITIES.index, default=None)


def expected_share(fleet: Fleet, sweep: Sweep) -> float:
    """The share of the fleet's time that the sweep gets for as long as the sweeps that compete now go on."""
    rivals = [fleet.sweeps[id].priority for id in fleet.competing_sweeps() if id != sweep.id]
    priorities = sorted({sweep.priority, *rivals}, key=PRIORITIES.index, reverse=True)
    weights = {priority: SHARE_OF_THE_ONE_ABOVE**place for place, priority in enumerate(priorities)}
    return weights[sweep.priority] / sum(weights.values()) / (1 + rivals.count(sweep.priority))


def ahead_of(fleet: Fleet, sweep: Sweep) -> list[Sweep]:
    """The sweeps that have the devices for which `sweep` waits.

    These are the sweeps of higher priorities. If there is none and `sweep` has no device, they are all the others.
    """
    if all(each is not sweep for each in waiting_sweeps(fleet)):
        return []
    ids = {worker.lease.run.sweep for worker in fleet.workers.values() if worker.lease}
    training = sorted((fleet.sweeps[id] for id in ids), key=lambda each: each.name)
    above = [each for each in training if is_above(each.priority, sweep.priority)]
    return above or ([] if sweep.id in ids else training)
