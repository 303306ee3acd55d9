"""A run's state as one safetensors file, with the JSON that describes it in the file's header."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tunefleet_common.errors import TunefleetError
from tunefleet_common.messages import ChunkTask, Saved
from tunefleet_common.store import Store, remove, replacing
from tunefleet_gpuworker import codec
from tunefleet_gpuworker.shm import HostFolder

FORMAT = 1
_WEIGHTS = "weights/"


class StateLost(TunefleetError):
    """A snapshot or checkpoint is missing or damaged."""


@dataclass(frozen=True)
class State:
    """`weights` may be mapped from the file, so they are for copying from. `rest` owns its memory."""

    weights: dict[str, torch.Tensor]
    rest: dict[str, Any]


def write_state(state: State, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    header = {"tunefleet": str(FORMAT), "state": json.dumps(codec.encode(state.rest, tensors))}
    tensors |= {_WEIGHTS + name: tensor.detach() for name, tensor in state.weights.items()}
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage()
        # The format has no views and no two names for one tensor.
        tensors[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    save_file(tensors, path, header)


def read_state(path: Path) -> State:
    with safe_open(path, "pt") as file:
        header = file.metadata()
        if int(header["tunefleet"]) > FORMAT:
            raise TunefleetError(f"{path} was written by a newer tunefleet. Upgrade this worker.")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - It is no mapping.
    weights = {name.removeprefix(_WEIGHTS): tensors[name] for name in tensors if name.startswith(_WEIGHTS)}
    return State(weights, codec.decode(json.loads(header["state"]), tensors))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StateFiles:
    """Where this host's workers write states, and find them."""

    def __init__(self, folder: HostFolder, store: Store) -> None:
        self._folder, self._store, self._host = folder, store, folder.host

    def write(self, task: ChunkTask, step: int, state: State) -> Saved:
        """Writes a snapshot or, if shared memory has no room, a checkpoint."""
        state_id, location = f"{task.lease}-step{step}", self._folder.snapshot_location(task.lease, step)
        path = self._folder.snapshots / location
        try:
            path.parent.mkdir(exist_ok=True)
            write_state(state, path)
            return Saved(id=state_id, step=step, host=self._host, location=location, bytes=path.stat().st_size)
        except (OSError, SafetensorError) as error:
            print(f"Shared memory cannot take this snapshot, so it goes to the store: {error}")
            remove(path)
        location = self._store.checkpoint_location(task.run, state_id)
        with replacing(self._store.path(location)) as partial:
            write_state(state, partial)
            size, sha256 = partial.stat().st_size, _sha256(partial)
        return Saved(id=state_id, step=step, host=None, location=location, bytes=size, sha256=sha256)

    def read(self, saved: Saved) -> State:
        path = self._folder.snapshots / saved.location if saved.host else self._store.path(saved.location)
        try:
            if path.stat().st_size != saved.bytes or (saved.sha256 and _sha256(path) != saved.sha256):
                raise ValueError("it is not what was written")
            return read_state(path)
        except (FileNotFoundError, SafetensorError, ValueError, KeyError) as error:
            raise StateLost(f"The state at step {saved.step}, in {path}, cannot be read: {error}") from error
