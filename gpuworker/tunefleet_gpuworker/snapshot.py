"""A run's state as one safetensors file, with the JSON that describes it in the file's header."""

import json
import mmap
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from tunefleet_common import formats, layout
from tunefleet_common.capacity import require_room
from tunefleet_common.errors import TunefleetError
from tunefleet_common.messages import ChunkTask, Saved
from tunefleet_common.store import Store
from tunefleet_gpuworker import codec, tensorfile
from tunefleet_gpuworker.mappings import Mappings
from tunefleet_gpuworker.shm import HostFolder
from tunefleet_gpuworker.tensorfile import TensorFile

_WEIGHTS = "weights/"


class StateLost(TunefleetError):
    """A snapshot or checkpoint is missing or damaged."""


@dataclass(frozen=True)
class State:
    """`weights` may be mapped from the file, so they are for copying from. `rest` owns its memory."""

    weights: dict[str, torch.Tensor]
    rest: dict[str, Any]


def _as_file(state: State) -> TensorFile:
    tensors: dict[str, torch.Tensor] = {}
    header = {
        "tunefleet": str(formats.SNAPSHOT),
        "state": json.dumps(codec.encode(state.rest, tensors), check_circular=False),
    }
    return TensorFile(tensors | {_WEIGHTS + name: tensor for name, tensor in state.weights.items()}, header)


def write_state(state: State, path: Path) -> None:
    _as_file(state).save(path)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _state_in(memory: mmap.mmap, name: object) -> State:
    header, tensors = tensorfile.read(memory)
    formats.require_known(name, header["tunefleet"], formats.SNAPSHOT)
    weights = {name.removeprefix(_WEIGHTS): tensors[name] for name in tensors if name.startswith(_WEIGHTS)}
    return State(weights, codec.decode(json.loads(header["state"]), tensors))


def read_state(path: Path) -> State:
    return _state_in(_mapped(path), path)


class StateFiles:
    """Where this host's workers write states, and find them."""

    def __init__(self, folder: HostFolder, host: str, store: Store) -> None:
        self.folder, self._host, self._store = folder, host, store
        self._mappings = Mappings()

    @property
    def mapped_bytes(self) -> int:
        return self._mappings.size

    def unmap_removed(self) -> None:
        self._mappings.keep_only(self.folder.inodes())

    def write(self, task: ChunkTask, step: int, state: State) -> Saved:
        """Writes a snapshot or, if shared memory has no room, a checkpoint."""
        file, location = _as_file(state), self.folder.snapshot_location(task.lease, step)
        saved = partial(Saved, id=(state_id := f"{task.lease}-step{step}"), step=step, bytes=file.size)
        try:
            self.folder.reserve(path := self.folder.snapshots / location, file.size, self._mappings)
            if path.stat().st_ino not in self._mappings:
                self.unmap_removed()
            return saved(host=self._host, location=location, checksum=file.write(self._mappings.open(path).write))
        except OSError as error:
            print(f"Shared memory cannot take this snapshot, so it goes to the store: {error.strerror}")
        location = layout.checkpoint(task.run, state_id)
        require_room(self._store.workspace, file.size)
        with self._store.writing(location) as path:
            return saved(host=None, location=location, checksum=file.save(path))

    def read(self, saved: Saved) -> State:
        name = self.folder.snapshots / saved.location if saved.host else self._store.url_of(saved.location)
        try:
            with nullcontext(Path(name)) if saved.host else self._store.local_file(saved.location) as path:
                is_whole = path.stat().st_size == saved.bytes
                memory = is_whole and (self._mappings.open(path) if saved.host else _mapped(path))
        except FileNotFoundError:
            raise StateLost(f"The state at step {saved.step} is gone from {name}.") from None
        if not memory or xxhash.xxh3_128_hexdigest(memory) != saved.checksum:
            raise StateLost(f"The state at step {saved.step}, in {name}, is damaged.")
        return _state_in(memory, name)
