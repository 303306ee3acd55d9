"""Writes and reads the safetensors format in memory that is already mapped, which the safetensors library cannot do."""

import ctypes
import functools
import math
import mmap
import warnings
from pathlib import Path

import torch
import xxhash
from pydantic_core import from_json, to_json
from safetensors.torch import _TYPES

from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.state import device_copy

# Tensors that view a read-only mapping are only copied from, never written to.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

Memory = mmap.mmap | memoryview

_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_PIECE_BYTES = 64 << 20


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
    """A file that is yet to be written. Its tensors are not copied, so they must not change until the write."""

    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        order, entries, size = _layout(tuple((name, each.dtype, each.shape) for name, each in tensors.items()))
        self._tensors = list(map(list(tensors.values()).__getitem__, order))
        text = b'{"__metadata__":%b,%b}' % (to_json(metadata), entries)
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + size
        self._ready = device_copy.mark_ready() if torch.cuda.is_initialized() else None

    def _write(self, write: device_copy.Write) -> None:
        def in_pieces(address: int, size: int) -> None:
            for start in range(0, size, _PIECE_BYTES):
                write(address + start, min(_PIECE_BYTES, size - start))
                progress_signal.beat()

        header = ctypes.create_string_buffer(self._header)
        in_pieces(ctypes.addressof(header), len(self._header))
        if self._ready:
            device_copy.copy_from_device(self._tensors, self._ready, in_pieces)
        else:
            device_copy.copy_from_host(self._tensors, in_pieces)

    def copy_to(self, memory: mmap.mmap) -> None:
        """Writes into a mapping with `memmove`, which releases the GIL. A mapping's own `write` does not."""
        assert len(memory) == self.size
        position = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def write(address: int, size: int) -> None:
            nonlocal position
            ctypes.memmove(position, address, size)
            position += size

        self._write(write)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:

            def write(address: int, size: int) -> None:
                file.write((ctypes.c_char * size).from_address(address))

            self._write(write)

    def write_at(self, path: Path, offset: int) -> str:
        """Writes into an existing file, beside other processes. Returns the checksum of the bytes written."""
        digest = xxhash.xxh3_128()
        with path.open("r+b") as file:
            file.seek(offset)

            def write(address: int, size: int) -> None:
                digest.update(piece := (ctypes.c_char * size).from_address(address))
                file.write(piece)

            self._write(write)
            file.write(padding := bytes(self.padded_size - self.size))
        digest.update(padding)
        return digest.hexdigest()

    @property
    def padded_size(self) -> int:
        """The bytes that `write_at` writes. The padding keeps the next file's tensors aligned."""
        return self.size + -self.size % mmap.PAGESIZE

    def release(self) -> None:
        """Drops the tensors, so that an evicted run's memory is freed at once."""
        self._tensors = []


def map_for_reading(path: Path) -> mmap.mmap:
    """Maps read-only. A writable mapping counts against the kernel's limit, and fails if it exceeds the memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def view_of(memory: Memory, dtype: torch.dtype, count: int, offset: int) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset) if count else torch.empty(0, dtype=dtype)


def read(memory: Memory) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    """The file's metadata and tensors. The tensors are views, valid only while `memory` is unchanged."""
    start = 8 + int.from_bytes(memory[:8], "little")
    entries, tensors = from_json(bytes(memory[8:start])), {}
    metadata = entries.pop("__metadata__")
    for name, entry in entries.items():
        dtype, count, offset = _TYPES[entry["dtype"]], math.prod(entry["shape"]), start + entry["data_offsets"][0]
        tensors[name] = view_of(memory, dtype, count, offset).view(entry["shape"])
    return metadata, tensors
