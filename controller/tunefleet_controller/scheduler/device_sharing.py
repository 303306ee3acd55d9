"""Decides whether a run fits on a device beside what the device's other slots run and keep."""

from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Worker
from tunefleet_controller.scheduler.run_record import Run

CUDA_CONTEXT_BYTES = 600 * 2**20
"""What each slot's process takes of a GPU before it holds any tensor."""
USABLE_SHARE = 0.92
"""The rest of a GPU's memory is a margin for fragmentation, and for batches that are longer than those measured."""


def note_peak(fleet: Fleet, run: Run, peak: int) -> None:
    """Records a chunk's peak memory. A group lends its peak to no other run, since a rank may hold only a shard."""
    run.peak_memory = max(peak, run.peak_memory or 0)
    if run.devices == 1:
        peaks, base = fleet.sweeps[run.key.sweep].peak_memory, run.models[0]
        peaks[base] = max(peak, peaks.get(base, 0))


def _expected_peak(fleet: Fleet, run: Run, worker: Worker) -> int | None:
    """The bytes of the worker's GPU that the run will take, or None if nothing like the run has been measured."""
    if not worker.memory:  # The worker has no GPU.
        return 0
    if run.peak_memory is None and run.devices == 1:
        return fleet.sweeps[run.key.sweep].peak_memory.get(run.models[0])
    return run.peak_memory


def must_run_alone(fleet: Fleet, run: Run, worker: Worker) -> bool:
    """Whether no other lease may be on the worker's device beside the run, however much memory is free."""
    is_timed = fleet.sweeps[run.key.sweep].purpose == "estimate"
    return run.devices > 1 or run.failures.needs_whole_gpu or is_timed or _expected_peak(fleet, run, worker) is None


def is_taken_whole(fleet: Fleet, worker: Worker) -> bool:
    """Whether another slot has the worker's device to itself."""
    return any(
        other.abandoned_lease or (other.lease and must_run_alone(fleet, fleet.run(other.lease.run), other))
        for other in fleet.topology.siblings(worker)
    )


def load(fleet: Fleet, worker: Worker) -> int:
    """The number of the device's other slots that have a task."""
    return sum(other.lease is not None for other in fleet.topology.siblings(worker))


def slots_in_the_way(fleet: Fleet, run: Run, worker: Worker) -> list[Worker] | None:
    """The idle slots that must vacate before the run can start on the free worker. Empty if the run can start now.

    None if vacating is not enough, and the run must wait for other tasks on the device to end.
    """
    siblings = fleet.topology.siblings(worker)
    if not siblings:
        return []
    if is_taken_whole(fleet, worker):
        return None
    if must_run_alone(fleet, run, worker) and any(other.leases for other in siblings):
        return None
    idle = [other for other in siblings if not (other.lease or other.is_empty)]
    if run.failures.needs_whole_gpu:
        return idle

    keeping = sorted((other for other in idle if other.holdings.memory), key=lambda other: -other.holdings.memory)
    peak = _expected_peak(fleet, run, worker)
    if peak is None:
        return keeping
    lacking, in_the_way = peak - _free_memory(fleet, worker), []
    for other in keeping:
        if lacking > 0:
            in_the_way.append(other)
            lacking -= other.holdings.memory
    # With no task beside it, a run may always try: it could get no more room by waiting.
    return in_the_way if lacking <= 0 or not load(fleet, worker) else None


def _free_memory(fleet: Fleet, worker: Worker) -> float:
    """The bytes that a run on the worker may take, beside all that the device's slots run and keep."""
    if not worker.memory:
        return 0
    siblings = fleet.topology.siblings(worker)
    taken = CUDA_CONTEXT_BYTES * max(worker.info.slots, len(siblings) + 1) + worker.holdings.parked_memory
    for other in siblings:
        if other.lease:
            taken += (_expected_peak(fleet, fleet.run(other.lease.run), other) or 0) + other.holdings.parked_memory
        else:
            taken += other.holdings.memory
    return worker.memory * USABLE_SHARE - taken
