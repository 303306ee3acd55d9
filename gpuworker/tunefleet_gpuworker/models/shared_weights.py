"""Splits a model into its structure and its tensors, so that many model objects can share the same weights."""

import io
import mmap
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch

from tunefleet_gpuworker.state import tensor_file
from tunefleet_gpuworker.state.trained_weights import may_change

_ALIGNMENT = 64
_MAP_NORESERVE = 0x4000
"""The `mmap` module has this constant only from Python 3.13 on."""


def _map_privately(path: Path) -> mmap.mmap:
    """Maps the file copy-on-write. Few pages are ever written to, so the kernel is told to reserve no memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class _Room:
    """A placeholder for a tensor, without its values. Keeps the alignment, as `ModelTemplate.write` does."""

    like: torch.Tensor
    device: torch.device
    misalignment: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Room":
        return cls(tensor.to("meta"), tensor.device, tensor.data_ptr() % _ALIGNMENT)

    def make(self) -> torch.Tensor:
        if self.device.type != "cpu" or not self.like.numel():
            return torch.empty_like(self.like, device=self.device)
        memory = numpy.empty(self.like.nbytes + _ALIGNMENT, numpy.uint8)
        offset = (self.misalignment - memory.ctypes.data) % _ALIGNMENT
        flat = torch.frombuffer(memory, dtype=self.like.dtype, count=self.like.numel(), offset=offset)
        return flat.as_strided(self.like.shape, self.like.stride())


def _make_tensor(kind: type, data: torch.Tensor, requires_grad: bool, own_copy: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(kind, data.clone() if own_copy else data, requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


class _Pickler(cloudpickle.Pickler):
    """Pickles a model without its tensors' data. Their classes and attributes stay, since quantization needs both."""

    def __init__(self, file: io.BytesIO, model: torch.nn.Module) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._own = {id(buffer) for buffer in model.buffers() if may_change(buffer)}

    def persistent_id(self, value: object) -> int | None:
        return value.index if type(value) is _Slot else None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        with torch._C.DisableTorchFunctionSubclass():
            self.tensors.append(value.detach().as_subclass(torch.Tensor))
        arguments = (type(value), _Slot(len(self.tensors) - 1), value.requires_grad, id(value) in self._own)
        return _make_tensor, arguments, value.__dict__ or None, None, None, _set_attributes


@dataclass(frozen=True)
class ModelTemplate:
    structure: bytes
    tensors: list[Any]

    @classmethod
    def of(cls, model: torch.nn.Module) -> "ModelTemplate":
        pickler = _Pickler(buffer := io.BytesIO(), model)
        pickler.dump(model)
        return cls(buffer.getvalue(), pickler.tensors)

    @classmethod
    def hollow(cls, model: torch.nn.Module) -> "ModelTemplate":
        """A template without the trainable weights. Each model built from it gets uninitialized memory for them."""
        whole, trained = cls.of(model), {each.data_ptr() for each in model.parameters() if each.requires_grad}
        changing = {each.data_ptr() for each in model.buffers() if may_change(each)}
        tensors: list[Any] = []
        for tensor in whole.tensors:
            if tensor.data_ptr() in trained:
                tensors.append(_Room.of(tensor))
            elif tensor.data_ptr() in changing:
                tensors.append(tensor.clone())
            else:
                tensors.append(tensor)
        return cls(whole.structure, tensors)

    def build(self) -> Any:
        """A new model object, which PEFT and TRL may patch. Its weights are the template's tensors, not copies."""
        tensors = self.tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return tensors[index].make() if isinstance(tensors[index], _Room) else tensors[index]

        return Unpickler(io.BytesIO(self.structure)).load()

    def write(self, path: Path) -> None:
        """Fills a reserved file. Each tensor keeps its alignment, on which a matrix product's last bits depend."""
        layout, places = [], dict[tuple[int, int], int]()
        with path.open("r+b") as file:
            for tensor in self.tensors:
                # A view is written in the order of its memory, so that it keeps its strides.
                span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                flat = tensor.as_strided([span if tensor.numel() else 0], [1])
                if (key := (flat.data_ptr(), flat.nbytes)) not in places:
                    file.write(bytes((flat.data_ptr() - file.tell()) % _ALIGNMENT))
                    places[key] = file.tell()
                    file.write(flat.cpu().view(torch.uint8).numpy().data)
                layout.append((places[key], len(flat), tensor.dtype, tensor.shape, tensor.stride(), tensor.device))
            start = file.tell()
            pickle.dump((self.structure, layout), file)
            file.write(start.to_bytes(8))
            file.truncate()

    @classmethod
    def read(cls, path: Path) -> "ModelTemplate":
        """Loads a template. A GPU worker copies the tensors; CPU workers share their pages, copy-on-write."""
        copies = torch.cuda.is_available()
        memory = tensor_file.map_for_reading(path) if copies else _map_privately(path)
        structure, layout = pickle.loads(memory[int.from_bytes(memory[-8:]) : -8])
        tensors, flats = [], dict[tuple[int, int, torch.dtype], torch.Tensor]()
        for offset, count, dtype, shape, strides, device in layout:
            if (key := (offset, count, dtype)) not in flats:
                flats[key] = tensor_file.view_of(memory, dtype, count, offset).to(device, copy=copies)
            tensors.append(flats[key].as_strided(shape, strides))
        return cls(structure, tensors)
