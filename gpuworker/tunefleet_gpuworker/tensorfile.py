"""Writes and reads the safetensors format in memory that is mapped already, which the library itself cannot."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic_core import from_json, to_json
from safetensors.torch import _TYPES

_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_PIECE_BYTES = 256 << 10
"""Small enough to be still in the processor's cache when it is hashed."""
_STAGED_BYTES = 256 << 20


def _staged(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors in the host's memory. Those on a GPU come in batches, each through pinned memory with one wait."""
    batch, size = [], 0
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor, size = tensor.detach().contiguous().to("cpu", non_blocking=True), size + tensor.nbytes
        batch.append(tensor if tensor.is_contiguous() else tensor.detach().contiguous())
        if size >= _STAGED_BYTES:
            torch.cuda.synchronize()
            yield batch
            batch, size = [], 0
    if size:
        torch.cuda.synchronize()
    yield batch


@functools.lru_cache(maxsize=32)
def _layout(tensors: tuple[tuple[str, torch.dtype, torch.Size], ...]) -> tuple[list[int], bytes, int]:
    """The tensors' order, the header's entries for them, and their size. A run's snapshots mostly share these."""
    # The format allows no gaps, so only this order keeps each tensor aligned.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index][1].itemsize)
    entries, offset = {}, 0
    for name, dtype, shape in map(tensors.__getitem__, order):
        place = (offset, offset := offset + shape.numel() * dtype.itemsize)
        entries[name] = {"dtype": _NAMES[dtype], "shape": tuple(shape), "data_offsets": place}
    return order, to_json(entries)[1:-1], offset


class TensorFile:
    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        order, entries, size = _layout(tuple((name, each.dtype, each.shape) for name, each in tensors.items()))
        self._tensors = list(map(list(tensors.values()).__getitem__, order))
        text = b'{"__metadata__":%b,%b}' % (to_json(metadata), entries)
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + size

    def write(self, write: Callable[[Any], object]) -> str:
        """Passes the file's bytes to `write`, and returns their checksum."""
        checksum = xxhash.xxh3_128(self._header)
        write(self._header)
        for batch in _staged(self._tensors):
            for tensor in batch:
                start, size = tensor.data_ptr(), tensor.nbytes
                for at in range(0, size, _PIECE_BYTES):
                    # Going through NumPy would cost more than copying most of an adapter's tensors.
                    piece = (ctypes.c_char * min(_PIECE_BYTES, size - at)).from_address(start + at)
                    write(piece)
                    checksum.update(piece)
        return checksum.hexdigest()

    def save(self, path: Path) -> str:
        with path.open("wb") as file:
            return self.write(file.write)


def read(memory: mmap.mmap) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """The file's metadata and its tensors, which are views: they hold only while the memory stays as it is."""
    start = 8 + int.from_bytes(memory[:8], "little")
    entries, tensors = from_json(memory[8:start]), {}
    metadata = entries.pop("__metadata__")
    for name, entry in entries.items():
        dtype, count, offset = _TYPES[entry["dtype"]], math.prod(entry["shape"]), start + entry["data_offsets"][0]
        flat = (
            torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)
        )
        tensors[name] = flat.view(entry["shape"])
    return metadata, tensors
