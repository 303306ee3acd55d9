"""Executes tasks in the training process, and turns any outcome of a task into one final report."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import (
    ChunkDone,
    ChunkFailed,
    ChunkTask,
    Holdings,
    RunKey,
    StepsDone,
    Vacated,
    WorkerInfo,
)
from tunefleet_common.store import FolderStore, store_of
from tunefleet_common.system.capacity import require_room
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.process import malloc_tuning, native_settings, patch_watch, process_group, progress_signal
from tunefleet_gpuworker.process.call_frames import with_room
from tunefleet_gpuworker.process.hub_kernels import OtherKernelLoaded
from tunefleet_gpuworker.process.user_modules import Imports
from tunefleet_gpuworker.run import setup_checks
from tunefleet_gpuworker.run.builder import Builder
from tunefleet_gpuworker.run.live_runs import LiveRuns, live_budget
from tunefleet_gpuworker.state.snapshot_files import StateFiles, StateWrite
from tunefleet_gpuworker.tasks import failures
from tunefleet_gpuworker.tasks.answer import answer_chunk
from tunefleet_gpuworker.tasks.early_notice import EarlyNotice
from tunefleet_gpuworker.tasks.estimate import estimate_run
from tunefleet_gpuworker.tasks.evaluate import evaluate_baseline, evaluate_model
from tunefleet_gpuworker.tasks.group import Group, NeedsFreshProcess, ending_process_if_stuck
from tunefleet_gpuworker.tasks.lease import Lease, LeaseLost
from tunefleet_gpuworker.tasks.reporter import Reporter
from tunefleet_gpuworker.tasks.resample import resample_metrics
from tunefleet_gpuworker.tasks.train import Chunk

_Outcome = ChunkDone | ChunkFailed

_TEMPORARY_CAUSES = ("disk", "kernel", "missing")
"""The causes of failure for which the sweep only pauses."""
_TIDY_SECONDS = 2
_IDLE_SECONDS = 300
"""A process that has trained ends after this long without a task, which gives its device's memory back."""


class Executor:
    def __init__(self, settings: Settings, worker: WorkerInfo, folder: HostFolder, neighbours: int) -> None:
        self._redis = broker.connect(settings.require_redis_url(), patient=True)
        self._reporter = Reporter(self._redis)
        self._worker, self._store = worker, store_of(settings)
        # A GPU worker would keep all the host memory that loading a large model has used.
        if not torch.cuda.is_available():
            malloc_tuning.keep_freed_memory()
        self._store.on_progress = progress_signal.beat
        self._files = StateFiles(folder, worker.host, self._store)
        process_group.set_default_variables()
        budget = live_budget(settings.live_budget, worker.slots, neighbours)
        self._live = LiveRuns(Builder(self._store, settings.cache_dir, folder), self._files, budget)
        self._group = Group(self._redis, self._live, self._exit_process)
        self._folders = [self._store.workspace, settings.cache_dir]
        self._idle_since = 0.0
        self._deterministic: bool | None = None
        self._patched_by: RunKey | None = None
        self._imports = Imports()

    def execute(self, task: ChunkTask, on_end: Callable[[], None]) -> ChunkFailed | None:
        """Returns once the device is free. `on_end` is called from another thread, after the task's last report."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            return with_room(self._execute, task)
        finally:
            self._reporter.send_later(on_end)
            self._idle_since = time.monotonic()
            signal.signal(signal.SIGALRM, self._on_idle)  # Users' functions may have had a handler of their own.
            signal.setitimer(signal.ITIMER_REAL, _TIDY_SECONDS)

    def _execute(self, task: ChunkTask) -> ChunkFailed | None:
        lease = Lease(self._redis, self._reporter, task.lease, is_leading=task.rank == 0)
        if not lease.claim():
            return None
        if self._needs_fresh_process(task):
            self._hand_to_fresh_process(lease)
        with ending_process_if_stuck(lease) if task.group else contextlib.nullcontext():
            return self._execute_claimed(task, lease)

    def _execute_claimed(self, task: ChunkTask, lease: Lease) -> ChunkFailed | None:
        try:
            report, write = self._attempt(task, lease)
        except LeaseLost:
            self._note_patches(task)
            return None
        except (OtherKernelLoaded, NeedsFreshProcess):
            self._hand_to_fresh_process(lease)
        if (patches := self._note_patches(task)) and isinstance(report, ChunkDone):
            report = report.model_copy(update={"warnings": [setup_checks.on_patching(patches)]})
        holdings = self._group.holdings()
        if write and not (task.must_write_alone or write.saved.done()):
            lease.report(StepsDone(lease=lease.id, step=write.step, state_id=write.id, holdings=holdings))
        if lease.is_leading or isinstance(report, ChunkFailed):
            self._reporter.send_later(partial(self._last_report, task, lease, report, write, holdings))
        if isinstance(report, ChunkFailed) and report.cause in ("device", "memory"):
            self._exit_process()
        if task.group and isinstance(report, ChunkFailed):
            self._reporter.flush()  # Leaving makes the other ranks fail, and this rank's error must come first.
            self._group.break_up()
        return report if isinstance(report, ChunkFailed) else None

    def _note_patches(self, task: ChunkTask) -> list[str]:
        """Returns the task's patches to the libraries that would affect other runs, and notes which run made them."""
        if not task.config.runs_foreign_code:
            return []
        patches = sorted(name for name in patch_watch.patches() if not native_settings.is_swapped(name))
        if patches:
            self._patched_by = task.run
        return patches

    def _needs_fresh_process(self, task: ChunkTask) -> bool:
        """Once the libraries are patched, only the run that patched them may go on here, and only if it is parked."""
        goes_on = self._live.is_parked(task)
        if self._patched_by and not (goes_on and task.run == self._patched_by):
            return True
        if self._changes_determinism(task):
            return True
        return task.config.runs_foreign_code and not goes_on and self._imports.are_stale()

    def _last_report(
        self, task: ChunkTask, lease: Lease, report: _Outcome, write: StateWrite | None, holdings: Holdings
    ) -> _Outcome | None:
        """Runs on the reporter's thread, and waits for the snapshot."""
        if write and (error := write.saved.exception()):
            report = self._failure(task, error)
        elif write:
            if not lease.keeps_state(self._store, saved := write.saved.result()):
                return None
            warnings = [*getattr(report, "warnings", []), *self._files.folder.take_warnings()]
            report = report.model_copy(update={"state": saved, "warnings": warnings})
        if _may_end_its_run(report):
            self._publish_log(task)
        return report.model_copy(update={"holdings": holdings})

    def _hand_to_fresh_process(self, lease: Lease) -> NoReturn:
        self._reporter.send(ChunkDone(lease=lease.id))
        self._exit_process()

    def _exit_process(self) -> NoReturn:
        """Ends this process. Celery starts a fresh one."""
        self._reporter.flush()
        os._exit(0)

    def _on_idle(self, *_: object) -> None:
        """Frees memory between tasks. This is a signal handler because only the main thread can end a parked loop."""
        if time.monotonic() - self._idle_since > _IDLE_SECONDS:
            self._exit_process()
        if self._redis.exists(broker.vacate_key(self._worker.id)):
            self._vacate()
        self._live.keep_only(self._redis.smembers(broker.NEEDED_MODELS))
        self._files.unmap_removed()
        malloc_tuning.give_back()
        signal.setitimer(signal.ITIMER_REAL, _TIDY_SECONDS)

    def _vacate(self) -> None:
        """Frees this slot's share of the GPU, for a run on another slot."""
        self._group.break_up()  # NCCL keeps buffers on the GPU.
        self._live.keep_only(())
        self._live.give_back_unused_memory()
        self._reporter.send(Vacated(worker=self._worker.id, holdings=self._group.holdings()))

    def _changes_determinism(self, task: ChunkTask) -> bool:
        """Whether `full_determinism` has changed. That option sizes cuBLAS's workspace, which is fixed at first use."""
        wanted = bool(task.config.args.get("full_determinism"))
        previous, self._deterministic = self._deterministic, wanted
        return torch.cuda.is_initialized() and previous not in (None, wanted)

    def _attempt(self, task: ChunkTask, lease: Lease) -> tuple[_Outcome, StateWrite | None]:
        if task.config.runs_foreign_code:
            patch_watch.start()
        with contextlib.ExitStack() as stack:
            try:
                if isinstance(self._store, FolderStore):  # Otherwise the task could write to an empty mount point.
                    self._store.require_reachable()
                for folder in self._folders:
                    require_room(folder)
                stack.enter_context(_output_to(self._store.log_path(task.run, task.log_piece)))
                return self._work_as_rank(task, lease) if task.group else self._work(task, lease)
            except (LeaseLost, OtherKernelLoaded, NeedsFreshProcess):
                raise
            except BaseException as error:  # noqa: BLE001 - Users' code runs in here, and may raise anything.
                failure = self._failure(task, error)
                if failure.cause not in _TEMPORARY_CAUSES:
                    with contextlib.suppress(OSError):  # Users' code may have closed or replaced `sys.stderr`.
                        os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
                return failure, None

    def _failure(self, task: ChunkTask, caught: BaseException) -> ChunkFailed:
        error = failures.behind(caught, self._store)
        cause = failures.cause_of(error)
        if cause == "disk" and failures.is_users_own_disk(error, task.config, self._folders):
            cause = "exception"
        message = failures.explain(error, cause, task.config, self._folders)
        if task.group and cause in ("exception", "memory", "device", "crash"):
            message = f"On rank {task.rank} ({self._worker.name}): {message}"
        return ChunkFailed(lease=task.lease, cause=cause, message=message)

    def _work_as_rank(self, task: ChunkTask, lease: Lease) -> tuple[ChunkDone, StateWrite | None]:
        with self._group.joined(task, lease):
            if self._needs_fresh_process(task):  # Another rank may have evicted the run.
                raise NeedsFreshProcess
            done, write = self._work(task, lease)
            return self._group.conclude(done), write

    def _work(self, task: ChunkTask, lease: Lease) -> tuple[ChunkDone, StateWrite | None]:
        self._live.builder.require_pinned_files(task.config)
        done, write = ChunkDone(lease=lease.id), None
        if task.purpose == "resample":
            lease.report(resample_metrics(task, self._live, self._store))
        elif task.purpose == "estimate":
            lease.report(estimate_run(task, lease, self._live, self._files))
        elif not task.config.trainer_info.trains:
            done = answer_chunk(task, lease, self._live, self._store, self._worker.name)
        elif task.config.baseline:
            lease.report(evaluate_baseline(task, self._live, self._store))
        elif task.purpose == "evaluate":
            lease.report(evaluate_model(task, self._live, self._store))
        else:
            notice = EarlyNotice(task, lease, self._group.holdings)
            done, write = Chunk(task, lease, self._live, self._files, self._store, self._worker.name, notice).run()
        if self._worker.slots > 1:
            self._live.give_back_unused_memory()
        return done, write

    def _publish_log(self, task: ChunkTask) -> None:
        """Uploads the log now: a client that hears of the run's end may read it before the next regular upload."""
        for piece in self._store.log_path(task.run, task.log_piece).parent.glob("*.txt"):
            with contextlib.suppress(OSError):
                self._store.publish(piece)


def _may_end_its_run(report: _Outcome) -> bool:
    if isinstance(report, ChunkFailed):
        return report.cause not in _TEMPORARY_CAUSES
    return report.model is not None or report.state is None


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
        for output in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # Users' code may have closed or replaced the stream.
                output.flush()
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
