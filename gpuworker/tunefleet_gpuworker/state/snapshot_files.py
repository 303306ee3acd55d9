"""Writes and reads a run's state as one safetensors file, whose header holds the JSON that describes the state.

For a run on several devices, the file is one such part for each rank, end to end.
"""

import errno
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from tunefleet_common.errors import TunefleetError
from tunefleet_common.protocol.messages import ChunkTask, Part, Saved
from tunefleet_common.store import Store, formats, layout
from tunefleet_common.system import files
from tunefleet_common.system.capacity import require_room
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.state import encoding, snapshot_parts, tensor_file
from tunefleet_gpuworker.state.memory_maps import Mappings
from tunefleet_gpuworker.state.tensor_file import Memory, TensorFile
from tunefleet_gpuworker.state.training_state import MOMENTS_PATH, TrainingState, Weights

_WEIGHTS = "weights/"


class StateLost(TunefleetError):
    """A snapshot or checkpoint is missing or damaged."""


class StateMissing(StateLost):
    """The store does not show a checkpoint. On a network mount that may be temporary."""


class WriteLost(TunefleetError):
    """Shared memory was wiped while a group wrote its snapshot. The committed states may well be sound."""


@dataclass(frozen=True)
class StateWrite:
    """A state that is being written in the background."""

    id: str
    step: int
    copied: threading.Event
    """Set once the run's tensors may change again, even if the write has failed."""
    saved: Future[Saved]


def _as_file(weights: Weights, values: Mapping[str, object], stays: Callable[[torch.Tensor], bool]) -> TensorFile:
    """Clones each tensor, unless `stays` says that the tensor does not change until the file has been written."""
    tensors: dict[str, torch.Tensor] = {}
    header = {
        "tunefleet": str(formats.SNAPSHOT),
        "state": json.dumps(encoding.encode(values, tensors), check_circular=False),
    }
    tensors |= {_WEIGHTS + name: tensor for name, tensor in weights.items()}
    return TensorFile({name: each if stays(each) else each.detach().clone() for name, each in tensors.items()}, header)


def _contents_of(memory: Memory, name: object) -> tuple[Weights, dict[str, Any]]:
    header, tensors = tensor_file.read(memory)
    formats.require_known(name, header["tunefleet"], formats.SNAPSHOT)
    weights = {name.removeprefix(_WEIGHTS): tensors[name] for name in tensors if name.startswith(_WEIGHTS)}
    # The optimizer's moments are most of a state, and a clone that starts from 'weights' does not read them.
    return weights, encoding.decode(json.loads(header["state"]), tensors, lazy_at=MOMENTS_PATH)


def write_values(path: Path, weights: Weights, values: Mapping[str, object]) -> None:
    """Writes any nested values in a snapshot's format, and waits for the write."""
    _as_file(weights, values, stays=lambda _: True).save(path)


def read_values(path: Path) -> tuple[Weights, dict[str, Any]]:
    return _contents_of(tensor_file.map_for_reading(path), path)


def state_id_of(task: ChunkTask, step: int) -> str:
    return f"{task.leading_lease}-step{step}"


class StateFiles:
    """Writes and reads runs' states, in this host's shared memory or in the store."""

    def __init__(self, folder: HostFolder, host: str, store: Store) -> None:
        self.folder, self._host, self._store = folder, host, store
        self._mappings = Mappings()
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="snapshots")

    @property
    def mapped_bytes(self) -> int:
        return self._mappings.size

    def unmap_removed(self) -> None:
        self._mappings.keep_only(self.folder.inodes())

    def begin_write(
        self, task: ChunkTask, step: int, state: TrainingState, stays: Callable[[torch.Tensor], bool]
    ) -> StateWrite:
        """Returns before the state is written. The tensors that `stays` accepts must not change until `copied`."""
        file = _as_file(state.weights, state.to_values(), stays)
        state_id, copied = state_id_of(task, step), threading.Event()

        def note_copied() -> None:
            file.release()
            copied.set()

        def write() -> Saved:
            try:
                host, location, checksum = self._write(task, step, state_id, file, note_copied)
            finally:
                note_copied()
            return Saved(id=state_id, step=step, host=host, location=location, bytes=file.size, checksum=checksum)

        return StateWrite(state_id, step, copied, self._writer.submit(write))

    def write_together(self, task: ChunkTask, step: int, part: TrainingState) -> StateWrite:
        """Call this on every rank. Each writes its part into one file, and all return once that file is whole."""
        file = _as_file(part.weights, part.to_values(), stays=lambda _: True)
        state_id, sizes = state_id_of(task, step), ranks.gather(file.padded_size)
        with ranks.entered_by_leader(partial(self._new_file, task, step, state_id, sum(sizes))) as (
            host,
            location,
            path,
        ):
            try:
                checksum = file.write_at(path, offset=sum(sizes[: ranks.own()]))
            except FileNotFoundError:
                if host is None:
                    raise
                raise WriteLost(f"{path} was removed while the snapshot of step {step} was written.") from None
            checksums = ranks.gather(checksum)
        parts = [Part(bytes=size, checksum=checksum) for size, checksum in zip(sizes, checksums, strict=True)]
        write = StateWrite(state_id, step, threading.Event(), Future())
        write.copied.set()
        write.saved.set_result(
            Saved(id=state_id, step=step, host=host, location=location, bytes=sum(sizes), checksum="", parts=parts)
        )
        return write

    @contextmanager
    def _new_file(self, task: ChunkTask, step: int, state_id: str, size: int) -> Iterator[tuple[str | None, str, Path]]:
        """Yields the host, location and path of a snapshot to fill or, if shared memory has no room, a checkpoint."""
        location = self.folder.snapshot_location(task.lease, step)
        try:
            self.folder.reserve(path := self.folder.snapshots / location, size, mapped=())
        except OSError as error:
            self._note_no_room(task, error)
        else:
            yield self._host, location, path
            return
        require_room(self._store.workspace, size)
        with self._store.writing(location := layout.checkpoint(task.run, state_id)) as path:
            path.touch()
            yield None, location, path

    def _note_no_room(self, task: ChunkTask, error: OSError) -> None:
        # The process's output may go to another run's log by now.
        with self._store.log_path(task.run, task.log_piece).open("a") as log:
            print(f"Shared memory cannot take this snapshot, so it goes to the store: {error.strerror}", file=log)

    def _write(
        self, task: ChunkTask, step: int, state_id: str, file: TensorFile, note_copied: Callable[[], None]
    ) -> tuple[str | None, str, str]:
        """Writes a snapshot or, if shared memory has no room, a checkpoint. Returns its host, location and checksum."""
        location = self.folder.snapshot_location(task.lease, step)
        try:
            self.folder.reserve(path := self.folder.snapshots / location, file.size, self._mappings)
            if path.stat().st_ino not in self._mappings:
                self.unmap_removed()
            memory = self._mappings.open(path)
        except OSError as error:
            self._note_no_room(task, error)
        else:
            file.copy_to(memory)
            note_copied()
            return self._host, location, xxhash.xxh3_128_hexdigest(memory)
        location = layout.checkpoint(task.run, state_id)
        require_room(self._store.workspace, file.size)
        with self._store.writing(location) as path:
            file.save(path)
            note_copied()
            return None, location, files.checksum(path)

    def read(self, saved: Saved) -> TrainingState:
        """The state from which this rank goes on. Call this on every rank."""
        return snapshot_parts.own_state(self._open(saved))

    def read_for_weights(self, saved: Saved) -> TrainingState:
        """A state with whole weights, from however many devices it comes. Call this on every rank."""
        return snapshot_parts.with_whole_weights(self._open(saved), len(saved.placed_parts))

    def _open(self, saved: Saved) -> snapshot_parts.ReadPart:
        name = self.folder.snapshots / saved.location if saved.host else self._store.url_of(saved.location)
        damaged = StateLost(f"The state at step {saved.step}, in {name}, is damaged.")

        def local_file() -> AbstractContextManager[Path]:
            return nullcontext(Path(name)) if saved.host else self._store.local_file(saved.location)

        try:
            with ranks.entered_by_leader(local_file) as path:
                if path.stat().st_size != saved.bytes:
                    raise damaged
                is_read_whole = saved.host and not saved.parts
                memory = self._mappings.open(path) if is_read_whole else tensor_file.map_for_reading(path)
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno not in (errno.ESTALE, errno.EIO):
                raise
            lost = StateLost if saved.host else StateMissing
            raise lost(f"The state at step {saved.step} is gone from {name}.") from None

        def read_part(rank: int) -> TrainingState:
            offset, part = saved.placed_parts[rank]
            # A view would keep a cached mapping from being resized.
            own = memoryview(memory)[offset : offset + part.bytes] if saved.parts else memory
            if xxhash.xxh3_128_hexdigest(own) != part.checksum:
                raise damaged
            return TrainingState.from_values(*_contents_of(own, name))

        return read_part
