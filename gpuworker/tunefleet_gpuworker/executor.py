"""The edge of the training process: takes a task, and turns whatever happens into one report."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from tunefleet_common import broker
from tunefleet_common.capacity import require_room
from tunefleet_common.messages import ChunkDone, ChunkFailed, ChunkTask, WorkerInfo
from tunefleet_common.settings import Settings
from tunefleet_common.store import FolderStore, store_of
from tunefleet_gpuworker import failures, heap, pulse
from tunefleet_gpuworker.assessment import assess
from tunefleet_gpuworker.builder import Builder
from tunefleet_gpuworker.chunk import Chunk
from tunefleet_gpuworker.frames import with_room
from tunefleet_gpuworker.lease import Lease, LeaseLost
from tunefleet_gpuworker.live import LiveRuns, default_budget
from tunefleet_gpuworker.probe import probe
from tunefleet_gpuworker.shm import HostFolder
from tunefleet_gpuworker.snapshot import StateFiles

_TIDY_SECONDS = 2
_IDLE_SECONDS = 300
"""A process that has trained ends after this long without a task, which gives its device's memory back."""


class Executor:
    def __init__(self, settings: Settings, worker: WorkerInfo, folder: HostFolder, neighbours: int) -> None:
        self._redis = broker.connect(settings.require_redis_url(), patient=True)
        self._worker, self._store = worker, store_of(settings)
        heap.keep_freed_memory()
        self._store.on_progress = pulse.beat
        self._files = StateFiles(folder, worker.host, self._store)
        budget = default_budget(neighbours) if settings.live_budget is None else int(settings.live_budget)
        self._live = LiveRuns(Builder(self._store, settings.cache_dir, folder), self._files, budget)
        self._folders = [self._store.workspace, settings.cache_dir]
        self._idle_since = 0.0
        self._deterministic: bool | None = None

    def execute(self, task: ChunkTask) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            with_room(self._execute, task)
        finally:
            self._idle_since = time.monotonic()
            signal.signal(signal.SIGALRM, self._on_idle)  # Users' functions may have had a handler of their own.
            signal.setitimer(signal.ITIMER_REAL, _TIDY_SECONDS)

    def _execute(self, task: ChunkTask) -> None:
        lease = Lease(self._redis, task.lease)
        if not lease.claim():
            return
        if self._collides(task):
            lease.report(ChunkDone(lease=lease.id))
            _make_way()
        with contextlib.suppress(LeaseLost):
            report = self._attempt(task, lease)
            if _may_end_its_run(report):
                self._publish_log(task)
            lease.report(report)
            if self._live.worn_out or (isinstance(report, ChunkFailed) and report.cause in ("device", "memory")):
                _make_way()

    def _on_idle(self, *_: object) -> None:
        """Runs between tasks. It is a signal's handler because only the main thread can end a parked loop."""
        if time.monotonic() - self._idle_since > _IDLE_SECONDS:
            _make_way()
        self._live.keep_only(self._redis.smembers(broker.NEEDED_MODELS))
        self._files.unmap_removed()
        heap.give_back()
        signal.setitimer(signal.ITIMER_REAL, _TIDY_SECONDS)

    def _collides(self, task: ChunkTask) -> bool:
        """`full_determinism` sizes cuBLAS's workspace, which is fixed once a process has used it."""
        wanted = bool(task.config.args.get("full_determinism"))
        previous, self._deterministic = self._deterministic, wanted
        return torch.cuda.is_initialized() and previous not in (None, wanted)

    def _attempt(self, task: ChunkTask, lease: Lease) -> ChunkDone | ChunkFailed:
        with contextlib.ExitStack() as stack:
            try:
                if isinstance(self._store, FolderStore):  # Or all that follows could go to an empty mount point.
                    self._store.require_reachable()
                for folder in self._folders:
                    require_room(folder)
                stack.enter_context(_output_to(self._store.log_path(task.run, task.log_piece)))
                return self._work(task, lease).model_copy(update={"holdings": self._live.holdings()})
            except (Exception, SystemExit) as caught:  # noqa: BLE001 - Users' code runs in here.
                cause = failures.cause_of(error := failures.behind(caught, self._store))
                if cause != "disk":
                    with contextlib.suppress(OSError):
                        traceback.print_exc()
                message = failures.explain(error, task.config, self._folders)
                return ChunkFailed(lease=lease.id, cause=cause, message=message, holdings=self._live.holdings())

    def _work(self, task: ChunkTask, lease: Lease) -> ChunkDone:
        if task.purpose == "train":
            return Chunk(task, lease, self._live, self._files, self._store, self._worker.name).run()
        if task.purpose == "evaluate":
            lease.report(assess(task, self._live, self._files))
        else:
            lease.report(probe(task, lease, self._live, self._files))
        return ChunkDone(lease=lease.id)

    def _publish_log(self, task: ChunkTask) -> None:
        """Whoever hears that the run has ended may read its log at once, before the courier has come by."""
        for piece in self._store.log_path(task.run, task.log_piece).parent.glob("*.txt"):
            with contextlib.suppress(OSError):
                self._store.publish(piece)


def _may_end_its_run(report: ChunkDone | ChunkFailed) -> bool:
    if isinstance(report, ChunkFailed):
        return report.cause != "disk"
    return report.model is not None or report.state is None


def _make_way() -> None:
    """Ends this process. Celery starts a fresh one."""
    os._exit(0)


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Redirects the descriptors themselves, so native code and child processes write to the file too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        originals = {stream: os.dup(stream) for stream in (1, 2)}
        for stream in originals:
            os.dup2(file.fileno(), stream)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
