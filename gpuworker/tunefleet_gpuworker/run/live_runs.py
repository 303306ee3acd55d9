"""Keeps runs parked in this process between their chunks. This is only a cache: results are the same without it."""

import gc
from collections.abc import Collection
from dataclasses import dataclass

import torch

from tunefleet_common.protocol.messages import ChunkTask, Holdings, RunKey
from tunefleet_common.spec import chunking
from tunefleet_common.system.capacity import memory_limit
from tunefleet_gpuworker.process import hub_kernels
from tunefleet_gpuworker.process.device_check import gpu_memory
from tunefleet_gpuworker.run.builder import Builder
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.snapshot_files import StateFiles

_DEFAULT_SHARE = 0.25


def live_budget(wanted: int | None, slots: int, neighbours: int) -> int:
    """The memory for a worker's parked runs. A device's `slots` divide its budget.

    The default is a share of the GPU's memory, or of the main memory that the `neighbours` of a CPU fleet divide.
    """
    if wanted is not None:
        return wanted // slots
    return int((gpu_memory() / slots or memory_limit() / neighbours) * _DEFAULT_SHARE)


@dataclass
class _Parked:
    training: Training
    state_id: str
    progress: float
    models: list[str]
    is_in_group: bool


class LiveRuns:
    def __init__(self, builder: Builder, files: StateFiles, budget: int) -> None:
        self.builder, self._files, self._budget = builder, files, budget
        self._parked: dict[RunKey, _Parked] = {}
        self._models: list[str] = []
        """The keys of the models of the run that is training, or that trained last."""
        self._own_bytes: dict[Training, int] = {}
        """The memory that each run holds apart from the shared models."""
        self._garbage_bytes = 0

    def is_parked(self, task: ChunkTask) -> bool:
        """Whether the task's run is parked here, at the state that the task resumes from."""
        state_id = task.unsaved_state or (task.state and task.state.id)
        return task.run in self._parked and self._parked[task.run].state_id == state_id

    def take(self, task: ChunkTask) -> Training:
        """Returns the task's run, ready for its next step: unparked if possible, and otherwise built."""
        if self.is_parked(task):
            training = self._parked.pop(task.run).training
            self.make_room_for(task, hurry=True)
            self.adopt(task, training.pins)
            training.unpark()
            return training
        self.make_room_for(task)
        saved = self._files.read(task.state) if task.state else None
        weights_from = self._files.read_for_weights(task.weights) if task.weights and not saved else None
        source = saved or weights_from
        self.adopt(task, source.pins if source else Pins.of(task.config))
        return self.builder.build(task.config, saved, weights_from, task.run)

    def adopt(self, task: ChunkTask, pins: Pins) -> None:
        """Readies the process for a trainer with these pins. Call `make_room_for` first."""
        hub_kernels.use(pins.kernels)
        if task.needs_whole_gpu and self.builder.keep_only_views_of(task.config, pins):
            self._collect_garbage()

    def make_room_for(self, task: ChunkTask, hurry: bool = False) -> None:
        self._models = [model.key for model in task.config.models]
        stale = set(self._parked) if task.needs_whole_gpu else {task.run, *task.evict}
        self._make_room(stale, hurry and not task.needs_whole_gpu)

    def put_back(self, task: ChunkTask, training: Training, state_id: str | None) -> None:
        """Parks the run at `state_id`, or closes the run if `state_id` is None.

        The budget is applied at the next task, so a run that comes straight back is never rebuilt.
        """
        if state_id is None or self._budget == 0:
            self.discard(training)
            return
        training.park()
        progress = chunking.progress(training.global_step, training.total_steps, task.chunks)
        self._parked[task.run] = _Parked(training, state_id, progress, self._models, bool(task.group))
        self._measure(training)

    def _measure(self, training: Training) -> None:
        if training not in self._own_bytes:
            shared = self.builder.models.storages(self._models)
            own = sum(size for at, size in training.storages().items() if at not in shared)
            self._own_bytes[training] = own + training.bucket_bytes

    def discard(self, training: Training) -> None:
        self._garbage_bytes += self._own_bytes.pop(training, self._budget + 1)
        training.close()

    def note_garbage(self) -> None:
        """Notes that a trainer which was never a live run has been dropped, so that the next task collects garbage."""
        self._garbage_bytes += self._budget + 1

    def holdings(self) -> Holdings:
        live = [(run, parked.state_id) for run, parked in self._parked.items()]
        holdings = Holdings(live=live, base=next(iter(self._models), None))
        if not torch.cuda.is_initialized():
            return holdings
        return holdings.model_copy(
            update={"memory": torch.cuda.memory_reserved(), "parked_memory": self.parked_bytes()}
        )

    def group_runs(self) -> list[tuple[RunKey, str]]:
        """The parked runs on several devices, each with the id of its state."""
        return [(run, parked.state_id) for run, parked in self._parked.items() if parked.is_in_group]

    def keep_group_runs(self, kept: Collection[tuple[RunKey, str]]) -> None:
        """Evicts the other runs on several devices. Such a run can go on only if all its ranks hold it."""
        for run, _ in set(self.group_runs()) - set(kept):
            self.discard(self._parked.pop(run).training)

    def keep_only(self, needed: Collection[str]) -> None:
        """Drops the models that no active run needs, and evicts the parked runs that use those models."""
        self._models = [model for model in self._models if model in needed]
        self._make_room({run for run, parked in self._parked.items() if not set(parked.models) <= set(needed)})

    def _make_room(self, stale: set[RunKey], hurry: bool = False) -> None:
        """Evicts the stale runs, then the runs that the scheduler will need last, until the rest fit the budget.

        With `hurry`, closed runs stay in memory if they fit too, because collecting them takes longer than a switch.
        """
        for run in stale & self._parked.keys():
            self.discard(self._parked.pop(run).training)
        while (held := self.parked_bytes()) > self._budget:
            last = max(self._parked, key=lambda run: (self._parked[run].progress, run))
            self.discard(self._parked.pop(last).training)
        may_stay = self._budget - held if hurry else 0
        if self.builder.keep_only({*self._models, *self._parked_models()}) or self._garbage_bytes > may_stay:
            self._collect_garbage()

    def give_back_unused_memory(self) -> None:
        """For a worker that shares its GPU: the other slots can use neither its closed runs nor torch's cache."""
        if self._garbage_bytes and torch.cuda.is_initialized():
            self._collect_garbage()
        torch.cuda.empty_cache()

    def _collect_garbage(self) -> None:
        self._garbage_bytes = 0
        gc.collect()  # A trainer is full of reference cycles.
        torch.cuda.empty_cache()

    def _parked_models(self) -> set[str]:
        return {model for parked in self._parked.values() for model in parked.models}

    def parked_bytes(self) -> int:
        only_theirs = self.builder.models.storages(self._parked_models() - set(self._models))
        return sum(only_theirs.values()) + sum(self._own_bytes[parked.training] for parked in self._parked.values())
