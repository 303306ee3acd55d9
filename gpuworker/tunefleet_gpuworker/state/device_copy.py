"""Copies a snapshot's tensors to host memory, without holding up the kernels that the device runs meanwhile."""

import functools
import platform
import threading
from collections.abc import Callable, Iterator

import torch

Write = Callable[[int, int], None]
"""Takes the address and the size of the next bytes, in the host's memory."""

BUFFER_BYTES = 64 << 20

_BUFFERS_IN_USE = threading.Lock()
"""The main thread may write a file while the snapshot thread copies another run's state."""


def mark_ready() -> torch.cuda.Event:
    """Records an event after all the work that is queued so far. Waiting for the event blocks and does not spin."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event


@functools.cache
def _pinned_buffers() -> list[torch.Tensor]:
    """All the pinned memory that snapshots ever take. torch never gives pinned memory back."""
    return [torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def may_read_in_background(tensor: torch.Tensor) -> bool:
    """Under WSL, reading a paged optimizer's managed memory while any kernel runs crashes the process."""
    return not (getattr(tensor, "is_paged", False) and "microsoft" in platform.release().lower())


def copy_from_host(tensors: list[torch.Tensor], write: Write) -> None:
    for tensor in tensors:
        dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        write(dense.data_ptr(), dense.nbytes)


def copy_from_device(tensors: list[torch.Tensor], ready: torch.cuda.Event, write: Write) -> None:
    """Copies with two buffers: one is filled on a side stream while the other is written out."""
    ready.synchronize()
    with _BUFFERS_IN_USE, torch.cuda.stream(_side_stream()):
        arriving = None
        for filled in _fill_in_turn(tensors, _pinned_buffers()):
            previous, arriving = arriving, (filled, mark_ready())
            if previous:
                _write_on_arrival(*previous, write)
        if arriving:
            _write_on_arrival(*arriving, write)


def _write_on_arrival(filled: torch.Tensor, arrived: torch.cuda.Event, write: Write) -> None:
    arrived.synchronize()
    write(filled.data_ptr(), filled.nbytes)


def _fill_in_turn(tensors: list[torch.Tensor], buffers: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Queues the copies of the tensors' bytes, and yields each buffer once all its copies are queued."""
    (buffer, other), used = buffers, 0
    for tensor in filter(torch.numel, tensors):
        rest = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        while size := min(len(rest), len(buffer) - used):
            buffer[used : used + size].copy_(rest[:size], non_blocking=True)
            rest, used = rest[size:], used + size
            if used == len(buffer):
                yield buffer
                buffer, other, used = other, buffer, 0
    if used:
        yield buffer[:used]
