"""Lets the ranks of the current task agree on things. For a run on one device, each function returns at once.

Every rank must make the same calls in the same order. The calls use a gloo group of their own, so they never wait for
a GPU and cannot get mixed up with training's collectives.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from tunefleet_gpuworker.process import progress_signal

T = TypeVar("T")

_BEAT_INTERVAL = timedelta(seconds=0.2)

_group: dist.ProcessGroup | None = None


@contextmanager
def using(group: dist.ProcessGroup | None) -> Iterator[None]:
    """With None, this rank acts alone within the block."""
    global _group
    before, _group = _group, group
    try:
        yield
    finally:
        _group = before


def count() -> int:
    return _group.size() if _group else 1


def own() -> int:
    return _group.rank() if _group else 0


def is_leader() -> bool:
    """Whether this is rank 0, which reports for the group and writes its models."""
    return own() == 0


def environment() -> dict[str, str]:
    """The variables that torchrun would set. A worker sees only its own GPU, so each rank's local rank is 0."""
    if _group is None:
        return {}
    place = {"RANK": str(own()), "WORLD_SIZE": str(count()), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return place | {"MASTER_ADDR": "127.0.0.1"}


def on_any(condition: bool) -> bool:
    """Whether `condition` holds on any rank. Waiting counts as progress, since the other ranks have watchdogs too."""
    if _group is None:
        return condition
    flag = torch.tensor([condition], dtype=torch.uint8, device="cpu")
    work = dist.all_reduce(flag, dist.ReduceOp.MAX, _group, async_op=True)
    while not work.is_completed():
        with suppress(RuntimeError):  # A time-out. A real error is raised again below.
            work.wait(_BEAT_INTERVAL)
        progress_signal.beat()
    work.wait()
    return bool(flag)


def wait_for_all() -> None:
    on_any(False)


def gather(value: T) -> list[T]:
    """Each rank's value, in the order of the ranks."""
    values = [value] * count()
    if _group:
        wait_for_all()
        dist.all_gather_object(values, value, _group)
    return values


def from_leader(value: T) -> T:
    return gather(value)[0]


@contextmanager
def entered_by_leader(make_context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """Rank 0 enters the context, all ranks get its value, and rank 0 leaves the context once all are done."""
    with ExitStack() as stack:
        values = gather([stack.enter_context(make_context())] if is_leader() else [])
        yield values[0][0]
        wait_for_all()
