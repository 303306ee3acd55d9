"""Says which workers a run may go to, whether or not they are busy."""

from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_queue import Needs
from tunefleet_controller.scheduler.topology import Pool, in_large_pools


def able_workers(fleet: Fleet, needs: Needs) -> list[Worker]:
    """The workers, busy or not and on any host, that a run with these needs may go to."""
    workers = in_large_pools([worker for worker in fleet.workers.values() if worker.usable], needs.devices)
    if needs.outgrown is not None:
        workers = _large_enough(workers, needs.outgrown, needs.devices)
    if needs.sound_worker:
        workers = in_large_pools([worker for worker in workers if not worker.failures], needs.devices) or workers
    return workers


def _large_enough(workers: list[Worker], outgrown: int, devices: int) -> list[Worker]:
    """The workers whose GPUs have more memory than `outgrown`.

    Once too few such GPUs are left for the run, the largest remaining GPUs may try again.
    """
    smaller_sizes = sorted({worker.memory for worker in workers if worker.memory <= outgrown}, reverse=True)
    for least in (outgrown + 1, *smaller_sizes):
        if large := in_large_pools([worker for worker in workers if worker.memory >= least], devices):
            return large
    return []


def able_in_pool(fleet: Fleet, needs: Needs, pool: Pool) -> list[Worker]:
    """The pool's part of `able_workers`. Empty if the pool cannot hold the run."""
    if needs.is_choosy:
        return [worker for worker in able_workers(fleet, needs) if Pool.of(worker) == pool]
    return in_large_pools([worker for worker in fleet.topology.pools.get(pool, ()) if worker.usable], needs.devices)


def fits(fleet: Fleet, worker: Worker, needs: Needs) -> bool:
    """Whether a usable worker suits a run on one device, wherever the run's snapshot is."""
    return not needs.is_choosy or any(each is worker for each in able_workers(fleet, needs))


def can_take(fleet: Fleet, worker: Worker, needs: Needs) -> bool:
    """Whether a usable worker suits a run on one device, and can reach the run's state."""
    if needs.worker:
        return needs.worker == worker.info.id
    return needs.host in (None, worker.info.host) and fits(fleet, worker, needs)
