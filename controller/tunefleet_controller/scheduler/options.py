"""Lists the ways in which waiting runs could use the free workers, and ranks those ways."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tunefleet_controller.scheduler import device_sharing, eligibility
from tunefleet_controller.scheduler.holdings import intact_group, live_runs
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_queue import Needs, Place
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import Pool, device_of

PASSES_UNTIL_OVERDUE = 64
"""How often a run lets others go first for the sake of busy devices, before it insists on its turn."""


class Cost(NamedTuple):
    """The sort key of an option within its sweep. The lowest key is the best."""

    progress: float
    can_be_passed: bool
    """False once the run is overdue, so that the preferences below cannot starve it."""
    must_wait: bool
    keeps_no_group: bool
    discards_runs: bool
    """Whether a new group would break groups that have parked runs, which must then be rebuilt."""
    minus_devices: int
    """Larger runs go first, since smaller runs can fill whatever they leave."""
    device_load: int
    must_rebuild: bool
    must_load_base: bool
    occupies_a_group: bool
    """A run on one device leaves the ranks of a process group free, if other workers suit it as well."""
    number: int
    first_worker: str


class Option(NamedTuple):
    cost: Cost
    run: Run
    workers: list[Worker]
    """By rank. If the run must wait, these are the free workers that it would wait with."""
    is_blocked: bool
    """Whether the run must wait for other tasks to end. If it must wait and is not blocked, slots must vacate."""

    @property
    def pool(self) -> Pool:
        return Pool.of(self.workers[0])


class Candidate(NamedTuple):
    needs: Needs
    place: Place


def is_overdue(fleet: Fleet, run: Run) -> bool:
    """Whether the run has let others go first for longer than one round of its sweep takes."""
    passes = run.times_passed_over
    return passes >= PASSES_UNTIL_OVERDUE and passes >= fleet.sweeps[run.key.sweep].concurrent


def in_queue(fleet: Fleet, sweep: str, free: Iterable[Worker], moving: bool) -> list[Option]:
    """The options of the first queued run of each kind, and of the queued runs that the free workers hold live."""
    queue, workers = fleet.queues[sweep], _open_to(fleet, sweep, free)
    heads = [head for head in map(Candidate._make, queue.heads()) if head.needs.moving == moving]
    options: list[Option] = []
    for_groups = dict.fromkeys(head for head in heads if head.needs.devices > 1)
    for worker in workers if heads else ():
        numbers = {key.run for key in live_runs(fleet, worker) if key.sweep == sweep}
        parked = [Candidate(*queue.places[number]) for number in numbers if number in queue.places]
        parked = [candidate for candidate in parked if candidate.needs.moving == moving]
        options += _on_one_device(fleet, sweep, worker, [*heads, *parked], numbers)
        for_groups |= dict.fromkeys(candidate for candidate in parked if candidate.needs.devices > 1)
    for candidate in for_groups:
        options += _on_several_devices(fleet, sweep, workers, candidate)
    return options


def of_run(fleet: Fleet, run: Run, free: Iterable[Worker]) -> list[Option]:
    """The options of a run that goes before the queues: it has ended and needs its model, or has a reservation."""
    sweep, number = run.key
    workers, candidate = _open_to(fleet, sweep, free), Candidate(Needs.of_next_task(run), (0.0, number))
    if run.devices > 1:
        return list(_on_several_devices(fleet, sweep, workers, candidate))
    options: list[Option] = []
    for worker in workers:
        live = {number} if run.key in live_runs(fleet, worker) else set()
        options += _on_one_device(fleet, sweep, worker, [candidate], live)
    return options


def _open_to(fleet: Fleet, sweep: str, free: Iterable[Worker]) -> list[Worker]:
    is_paused_on = fleet.sweeps[sweep].is_paused_on
    return [each for each in free if not (is_paused_on(each.info.host) or device_sharing.is_taken_whole(fleet, each))]


def _on_one_device(
    fleet: Fleet, sweep: str, worker: Worker, candidates: list[Candidate], live: set[int]
) -> Iterator[Option]:
    load, is_in_group = device_sharing.load(fleet, worker), bool(intact_group(fleet, worker))
    for needs, (progress, number) in candidates:
        if needs.devices > 1 or not eligibility.can_take(fleet, worker, needs):
            continue
        run = fleet.runs[sweep][number]
        in_the_way = device_sharing.slots_in_the_way(fleet, run, worker)
        must_wait = in_the_way != []
        if must_wait and needs.worker:  # Once its snapshot is written, the run can wait for any worker.
            continue
        cost = Cost(
            progress=progress,
            can_be_passed=not is_overdue(fleet, run),
            must_wait=must_wait,
            keeps_no_group=True,
            discards_runs=False,
            minus_devices=-1,
            device_load=load,
            must_rebuild=number not in live,
            must_load_base=needs.base != worker.holdings.base,
            occupies_a_group=is_in_group,
            number=number,
            first_worker=worker.info.id,
        )
        yield Option(cost, run, [worker], is_blocked=in_the_way is None)


def _on_several_devices(fleet: Fleet, sweep: str, free: list[Worker], candidate: Candidate) -> Iterator[Option]:
    needs, (progress, number) = candidate
    run, by_pool = fleet.runs[sweep][number], defaultdict(list)
    for worker in free:
        if needs.host in (None, worker.info.host):
            by_pool[Pool.of(worker)].append(worker)
    for pool, workers in by_pool.items():
        able = {worker.info.id for worker in eligibility.able_in_pool(fleet, needs, pool)}
        if workers := [worker for worker in workers if worker.info.id in able]:
            yield from _in_pool(fleet, run, progress, workers)


def _in_pool(fleet: Fleet, run: Run, progress: float, free: list[Worker]) -> Iterator[Option]:
    """The options of a run on several devices, with the free workers of one pool."""
    in_the_way = {worker.info.id: device_sharing.slots_in_the_way(fleet, run, worker) for worker in free}
    ready = {worker.info.id: worker for worker in free if in_the_way[worker.info.id] == []}
    drained = _one_for_each_device(worker for worker in free if in_the_way[worker.info.id] is not None)

    def option(workers: list[Worker], keeps_group: bool = False, must_wait: bool = False) -> Option:
        cost = Cost(
            progress=progress,
            can_be_passed=not is_overdue(fleet, run),
            must_wait=must_wait,
            keeps_no_group=not keeps_group,
            discards_runs=not keeps_group and any(_has_group_runs(fleet, worker) for worker in workers),
            minus_devices=-run.devices,
            device_load=run.devices - len(workers),  # A run waits in the pool in which it lacks the fewest devices.
            must_rebuild=not (keeps_group and all(run.key in live_runs(fleet, worker) for worker in workers)),
            must_load_base=any(run.models[0] != worker.holdings.base for worker in workers),
            occupies_a_group=any(intact_group(fleet, worker) for worker in workers),
            number=run.key.run,
            first_worker=workers[0].info.id,
        )
        return Option(cost, run, workers, is_blocked=len(drained) < run.devices)

    for id, worker in ready.items():
        ids = worker.holdings.group
        if len(ids) == run.devices and ids[0] == id and ready.keys() >= set(ids) and intact_group(fleet, worker):
            yield option([ready[each] for each in ids], keeps_group=True)
    members = _one_for_each_device(sorted(ready.values(), key=lambda worker: _loss_by_regrouping(fleet, run, worker)))
    if len(members) >= run.devices:
        yield option(sorted(members[: run.devices], key=lambda worker: worker.info.id))
    else:
        yield option(drained[: run.devices] or free[:1], must_wait=True)


def _has_group_runs(fleet: Fleet, worker: Worker) -> bool:
    return any(fleet.run(key).devices > 1 for key in live_runs(fleet, worker))


def _loss_by_regrouping(fleet: Fleet, run: Run, worker: Worker) -> tuple[bool, list[str], bool, str]:
    """Sorts workers with no group's runs first, and the ranks of each group together, so that few groups break."""
    group = [rank.info.id for rank in intact_group(fleet, worker)]
    return _has_group_runs(fleet, worker), group, run.models[0] != worker.holdings.base, worker.info.id


def _one_for_each_device(workers: Iterable[Worker]) -> list[Worker]:
    first: dict[tuple[str, str], Worker] = {}
    for worker in workers:
        first.setdefault(device_of(worker), worker)
    return list(first.values())
