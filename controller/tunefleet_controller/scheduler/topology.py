"""Which workers share a device as its slots, and which can be the ranks of one group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tunefleet_controller.scheduler.records import Worker


class Pool(NamedTuple):
    """The workers of one host that can form groups with each other. With no `network`, they can form none."""

    host: str
    network: str
    is_cpu: bool

    @classmethod
    def of(cls, worker: Worker) -> "Pool":
        return cls(worker.info.host, worker.info.network, worker.info.device.startswith("CPU"))


def device_of(worker: Worker) -> tuple[str, str]:
    """Equal for the slots of one device."""
    return worker.info.host, worker.info.device_id or worker.info.id


def group_sizes(workers: Iterable[Worker]) -> dict[Pool, int]:
    """For each pool, the most devices that these workers could give one run."""
    devices = defaultdict(set)
    for worker in workers:
        devices[Pool.of(worker)].add(device_of(worker))
    return {pool: len(each) if pool.network else 1 for pool, each in devices.items()}


def in_large_pools(workers: list[Worker], devices: int) -> list[Worker]:
    """The workers that could hold a run on so many devices, together with others of the list."""
    if devices == 1:
        return workers
    sizes = group_sizes(workers)
    return [worker for worker in workers if sizes[Pool.of(worker)] >= devices]


class Topology:
    """An index of the workers. `Fleet` builds a new index when a worker joins, leaves or changes its `info`."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        workers = sorted(workers, key=lambda worker: worker.info.id)
        self.infos = {worker.info.id: worker.info for worker in workers}
        self.pools: dict[Pool, list[Worker]] = {}
        slots = defaultdict(list)
        for worker in workers:
            self.pools.setdefault(Pool.of(worker), []).append(worker)
            slots[device_of(worker)].append(worker)
        self._siblings = {
            worker.info.id: [other for other in slots[device_of(worker)] if other is not worker] for worker in workers
        }

    def siblings(self, worker: Worker) -> list[Worker]:
        """The other slots of the worker's device."""
        return self._siblings[worker.info.id]
