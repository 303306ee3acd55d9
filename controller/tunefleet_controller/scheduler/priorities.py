"""Shares the devices among the priorities. The highest goes first, and each other gets a ninth of the time above it.

A lower priority earns *credit*, in seconds of a device, at its share of all training, and spends it by training.
With enough credit it gets a *turn*: a task that goes before the runs of higher priorities, and that they cannot end at
once. `preemption.py` ends the other tasks of lower priorities.
"""

from collections import defaultdict

from tunefleet_common.spec.policies import PRIORITIES, Priority, is_above
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

SHARE_OF_THE_ONE_ABOVE = 1 / 9
TURN_SECONDS = 60
"""How long a turn may last from its first step, so that building the run is worth its time."""
_CREDIT_FOR_A_TURN = 5
_MOST_DEBT = 600
"""A priority also spends credit on devices that nobody else wanted. That must not cost it its turns for long."""
_MOST_CREDIT = 4 * 3600
"""Nor may a priority whose runs could not start for a long time then keep the higher ones waiting as long."""


def present(fleet: Fleet) -> list[Priority]:
    """The priorities of the sweeps that have runs in progress, the highest first."""
    return sorted({fleet.sweeps[id].priority for id in fleet.admitted}, key=PRIORITIES.index, reverse=True)


def _competing(fleet: Fleet) -> list[Sweep]:
    """The sweeps that have workers or could take one. A paused sweep, or one that no host can hold, has no claim."""
    hosts = {worker.info.host for worker in fleet.workers.values() if worker.usable}

    def has_a_claim(sweep: Sweep) -> bool:
        fits = any(
            needs.devices <= (fleet.largest_group or needs.devices) for needs, _ in fleet.queues[sweep.id].heads()
        )
        return bool(fleet.running[sweep.id]) or (fits and not all(map(sweep.is_paused_on, hosts)))

    return list(filter(has_a_claim, (fleet.sweeps[id] for id in fleet.admitted)))


def _shares(sweeps: list[Sweep]) -> dict[Priority, float]:
    """The share of the device time that each of these sweeps' priorities is to get."""
    priorities = sorted({sweep.priority for sweep in sweeps}, key=PRIORITIES.index, reverse=True)
    weights = {priority: SHARE_OF_THE_ONE_ABOVE**place for place, priority in enumerate(priorities)}
    return {priority: weight / sum(weights.values()) for priority, weight in weights.items()}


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
    for priority, share in list(_shares(_competing(fleet)).items())[1:]:
        earned = seconds * (share * sum(devices.values()) - devices[priority])
        fleet.credits[priority] = min(max(-_MOST_DEBT, fleet.credits[priority] + earned), _MOST_CREDIT)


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


def highest_passed(fleet: Fleet, priority: Priority) -> Priority | None:
    """If the priority is owed a turn, the highest of those that it goes before."""
    order = in_order(fleet)
    passed = [each for each in order[order.index(priority) :] if is_above(each, priority)] if priority in order else []
    return max(passed, key=PRIORITIES.index, default=None)


def expected_share(fleet: Fleet, sweep: Sweep) -> float:
    """The share of the fleet's time that the sweep gets for as long as the sweeps that compete now go on."""
    sweeps = [sweep, *(each for each in _competing(fleet) if each.id != sweep.id)]
    return _shares(sweeps)[sweep.priority] / sum(each.priority == sweep.priority for each in sweeps)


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
