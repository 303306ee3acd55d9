"""Forms, hides and ends this process's torch.distributed group."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from tunefleet_gpuworker.process import ranks

_LOOPBACK = "127.0.0.1"
_NO_TIME_OUT = timedelta(days=7)
"""A lost rank is noticed by its heartbeat, and a hung rank by its watchdog. torch's own time-out is not needed."""
_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # NCCL's monitor would write to the logs of unrelated runs once rank 0's process is gone.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def set_default_variables() -> None:
    """Call this before any run's environment is captured, so that groups which users' code makes get them too."""
    os.environ.update(_DEFAULTS | dict(os.environ))


def backend_for(ddp_backend: str | None) -> str:
    """FSDP's CPU offload needs gloo beside NCCL."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and ddp_backend != "gloo" else "gloo"


def _connect_store(rank: int, size: int, share_port: Callable[[int], int]) -> dist.Store:
    if rank > 0:
        return dist.TCPStore(_LOOPBACK, share_port(0), size, timeout=_NO_TIME_OUT)
    listener = socket.create_server((_LOOPBACK, 0))  # torch's own socket would listen on every interface.
    port = listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(_LOOPBACK, port, size, timeout=_NO_TIME_OUT, **options)
    share_port(port)
    return store


class ProcessGroup:
    """A process has at most one. Between the group's tasks it is hidden, so that a run on one device sees no group."""

    def __init__(self, rank: int, size: int, backend: str, share_port: Callable[[int], int]) -> None:
        """`share_port` is called on every rank, and returns the port that rank 0 gave it."""
        self._uses_nccl = "nccl" in backend
        store = _connect_store(rank, size, share_port)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NO_TIME_OUT)
        self._world = dist.GroupMember.WORLD
        try:
            if self._uses_nccl:  # NCCL connects at its first use. A failure to connect is not a run's error.
                dist.all_reduce(torch.zeros(1, device="cuda"))
            self._for_agreeing = dist.new_group(backend="gloo", timeout=_NO_TIME_OUT)
        except BaseException:
            self.end()
            raise
        dist.GroupMember.WORLD = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        dist.GroupMember.WORLD = self._world
        try:
            with ranks.using(self._for_agreeing):
                yield
        finally:
            dist.GroupMember.WORLD = None

    def end(self) -> None:
        """Needs no other rank. NCCL's orderly shutdown would wait for the other ranks, which may be gone."""
        dist.GroupMember.WORLD = self._world
        if self._uses_nccl:
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
