"""Chooses which run goes to which workers next, or which run the workers must wait for."""

from typing import NamedTuple

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.spec.policies import Priority, is_above
from tunefleet_controller.scheduler import options, priorities, reservations
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.options import Option
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import Pool, device_of


class Start(NamedTuple):
    run: Run
    workers: list[Worker]
    """By rank."""
    passed_over: list[Run]
    """The runs that had as good a claim, and let this run go first because that keeps more devices busy."""


class Reserve(NamedTuple):
    run: Run
    pool: Pool
    passed_over: list[Run]


def next_placement(fleet: Fleet) -> Start | Reserve | None:
    """What to do with the free workers next, or None if nothing can be done with them.

    Runs that have ended and need their model come first. Then each priority has its runs with a reservation, and then
    its sweeps' queues.
    """
    if not fleet.free:
        return None
    # A user may be waiting to export an ended run, and writing a model is quick, so reserved workers do it too.
    unwritten = [run for run in fleet.winding_up.values() if not run.leased]
    for run in unwritten:
        if start := _start_at_once(fleet, run, fleet.free):
            return start
    free, held = dict(fleet.free), list(reservations.held_devices(fleet))
    order, waiting = priorities.in_order(fleet), by_share(fleet)
    for place, priority in enumerate(order):
        for run, devices in [each for each in held if priorities.place_of(fleet, each[0], order) == place]:
            if start := _start_at_once(fleet, run, free):
                return start
            for worker in reservations.all_slots(fleet, devices):
                free.pop(worker.info.id, None)
        for run in unwritten if place == 0 else ():
            if run.key not in fleet.reservations and (waits := options.of_run(fleet, run, free.values())):
                return Reserve(run, _best(waits).pool, [])
        sweeps = [sweep for sweep in waiting if fleet.sweeps[sweep].priority == priority]
        waiting = waiting[len(sweeps) :]
        if placement := _from_queues(fleet, sweeps, list(free.values()), followers=waiting):
            return placement
        free = {id: worker for id, worker in free.items() if not _is_saving_for(fleet, worker, priority)}
    return None


def _is_saving_for(fleet: Fleet, worker: Worker, priority: Priority) -> bool:
    """Whether the worker writes the snapshot of a run of this priority, which may want to go on once that is done."""
    run = worker.saving and fleet.run(worker.saving.run)
    return bool(run and run.active and fleet.sweeps[run.key.sweep].priority == priority)


def by_share(fleet: Fleet) -> list[str]:
    """The sweeps with queued runs: by priority, then fewest devices first, then least time served."""
    waiting = [sweep for sweep in fleet.admitted if fleet.queues[sweep].places]
    if len(waiting) > 1:
        order = priorities.in_order(fleet)
        waiting.sort(key=lambda sweep: (fleet.devices_in_use(sweep), fleet.sweeps[sweep].seconds_served, sweep))
        waiting.sort(key=lambda sweep: order.index(fleet.sweeps[sweep].priority))
    return waiting


def _best(choices: list[Option]) -> Option:
    return min(choices, key=lambda option: option.cost)


def _start_at_once(fleet: Fleet, run: Run, free: dict[str, Worker]) -> Start | None:
    ready = [option for option in options.of_run(fleet, run, free.values()) if not option.cost.must_wait]
    return Start(run, _best(ready).workers, []) if ready else None


def _from_queues(fleet: Fleet, sweeps: list[str], free: list[Worker], followers: list[str]) -> Start | Reserve | None:
    """Takes the best run that no task blocks, unless that would take a host's workers from a run that is ahead of it.

    A blocked run gets a reservation only then. While no other run wants the workers, it stays in its queue.
    `sweeps` are of one priority, and `followers` are the sweeps of other priorities that would get the workers next.
    """
    blocked: list[Option] = []
    last_resort: Reserve | None = None
    for sweep in sweeps if free else ():
        choices = options.in_queue(fleet, sweep, free, moving=False)
        unblocked = [option for option in choices if not option.is_blocked]
        best = _best(unblocked) if unblocked else None
        ahead = _blocked_ahead(choices, best)
        blocked += ahead
        if best is None:
            continue
        if overtaken := _on_same_host(ahead, best):
            # It is not `best`'s turn. Whether the sweep may make workers wait depends on the sweeps that follow.
            last_resort = last_resort or Reserve(overtaken[0].run, overtaken[0].pool, [])
            continue
        overtaken = _on_same_host(blocked, best)
        for option in overtaken:
            if _is_owed_a_turn(fleet, option.run, rival=sweep):
                return Reserve(option.run, option.pool, [])
        passed_over = list({option.run.key: option.run for option in (*overtaken, *_lost_ties(choices, best))}.values())
        if best.cost.must_wait:  # Idle slots must vacate first.
            return Reserve(best.run, best.pool, passed_over)
        return Start(best.run, best.workers, passed_over)
    for option in blocked if followers else ():
        if _holds_off(fleet, option, followers):
            return Reserve(option.run, option.pool, [])
    awaited_hosts = {option.pool.host for option in blocked}
    unawaited = [each for each in free if each.info.host not in awaited_hosts]
    return last_resort or _stay_after_all(fleet, sweeps, unawaited)


def _holds_off(fleet: Fleet, option: Option, followers: list[str]) -> bool:
    """Whether a blocked run must keep the idle workers from the sweeps of other priorities.

    A group need not while it waits for tasks that it cannot end anyway. It takes the lower priorities' devices later.
    """
    priority = fleet.sweeps[option.run.key.sweep].priority
    if option.run.devices == 1 or any(is_above(fleet.sweeps[id].priority, priority) for id in followers):
        return True
    workers = fleet.topology.pools[option.pool]
    busy = [(device_of(each), fleet.sweeps[each.lease.run.sweep].priority) for each in workers if each.lease]
    out_of_reach = {device for device, other in busy if not is_above(priority, other)}
    return len(set(map(device_of, workers)) - out_of_reach) >= option.run.devices


def _blocked_ahead(choices: list[Option], best: Option | None) -> list[Option]:
    """The options, best first, of the runs that would go before `best` if no task blocked them."""
    ahead = [option for option in choices if option.is_blocked and (best is None or option.cost < best.cost)]
    return sorted(ahead, key=lambda option: option.cost)


def _on_same_host(choices: list[Option], other: Option) -> list[Option]:
    return [option for option in choices if option.pool.host == other.pool.host]


def _lost_ties(choices: list[Option], best: Option) -> list[Option]:
    """The options that lose to `best` for their size alone, and not for their progress."""
    return [
        option
        for option in choices
        if option.cost.must_wait or option.run.devices != best.run.devices
        if option.cost.progress == best.cost.progress and option.run is not best.run
    ]


def _is_owed_a_turn(fleet: Fleet, run: Run, rival: str) -> bool:
    """Whether workers should idle for a blocked run, although the rival sweep has a run that could start.

    Gathering devices wastes their time, so a sweep may do so only once it is behind the rival by a chunk of the run.
    """
    sweep = fleet.sweeps[run.key.sweep]
    seconds_behind = fleet.sweeps[rival].seconds_served - sweep.seconds_served
    return seconds_behind >= run.devices * sweep.chunk_seconds(run) or options.is_overdue(fleet, run)


def _stay_after_all(fleet: Fleet, sweeps: list[str], free: list[Worker]) -> Start | None:
    """Starts a run that is marked as moving on its own host, which has nothing else to do."""
    for sweep in sweeps if free else ():
        if ready := [each for each in options.in_queue(fleet, sweep, free, moving=True) if not each.cost.must_wait]:
            best = _best(ready)
            return Start(best.run, best.workers, [])
    return None


def unreserved_workers(fleet: Fleet) -> list[Worker]:
    """The free workers whose devices no reservation holds."""
    held = _held_for(fleet)
    return [worker for id, worker in fleet.free.items() if id not in held]


def _held_for(fleet: Fleet) -> dict[str, RunKey]:
    return {
        worker.info.id: run.key
        for run, devices in reservations.held_devices(fleet)
        for worker in reservations.all_slots(fleet, devices)
    }


def awaited_runs(fleet: Fleet) -> dict[str, RunKey]:
    """By the id of an idle worker, the run that will have its device once other tasks have ended. For the views."""
    awaited, free = _held_for(fleet), unreserved_workers(fleet)
    for sweep in by_share(fleet) if free else ():
        for option in _blocked_ahead(options.in_queue(fleet, sweep, free, moving=False), best=None):
            if option.run.key not in awaited.values():
                for worker in option.workers:
                    awaited.setdefault(worker.info.id, option.run.key)
    return {id: key for id, key in awaited.items() if id in fleet.free}
