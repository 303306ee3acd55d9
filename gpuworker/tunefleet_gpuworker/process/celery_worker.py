"""One Celery worker, on a queue of its own. Its parent process never touches the device; its one child trains."""

import faulthandler
import multiprocessing
import multiprocessing.process
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from celery import signals
from celery.exceptions import SecurityWarning

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import ChunkTask, WorkerInfo
from tunefleet_common.system.settings import Settings, load_settings
from tunefleet_gpuworker.host.idle_limit import BusyMark, idle_seconds
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.process import fast_imports
from tunefleet_gpuworker.process.heartbeat import HeartbeatSender
from tunefleet_gpuworker.process.watchdog import STACK_SIGNAL

if TYPE_CHECKING:
    from tunefleet_gpuworker.tasks.executor import Executor


_EXECUTOR = "tunefleet_gpuworker.tasks.executor"


class ChunkError(Exception):
    """Makes Celery, and so Flower, count the task as failed. The controller gets a separate report."""


def _allow_children() -> None:
    """Lets this process start data loaders' processes. Celery's child is a daemon, which may not have children."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config["daemon"] = False
    config["authkey"] = multiprocessing.process.AuthenticationString(config["authkey"])  # type: ignore[attr-defined]
    os.setpgid(0, 0)  # A process group, so that the loaders can be killed together if this process is lost.


def _on_sigterm(*_: object) -> None:
    """Slurm and systemd may send SIGTERM to all of a host's processes. Only the supervisor should act on it.

    The signal has also killed any data loaders, whose error would fail the run for good. A lost process is retried.
    """
    if multiprocessing.process._children:  # type: ignore[attr-defined]
        os._exit(1)


def _outlive_sigterm(**_: object) -> None:
    """Call this after Celery has set its own handlers, which would raise SystemExit in the middle of a step."""
    signal.signal(signal.SIGTERM, _on_sigterm)


def _preload() -> Callable[[], None]:
    """Imports what a child can inherit, so that a new child starts at once. Returns what the child must call first.

    CUDA does not survive a fork, and the libraries above torch start CUDA when they are imported. A pool of OpenMP
    threads does not survive a fork either.
    """
    fast_imports.load("torch")
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        fast_imports.load(_EXECUTOR)
    return partial(torch.set_num_threads, threads)


def main(settings: Settings, worker: WorkerInfo, shm_root: Path, neighbours: int) -> None:
    app = broker.celery_app(settings.require_redis_url())
    heartbeats = HeartbeatSender(settings, worker, BusyMark(shm_root, worker.session) if idle_seconds() else None)
    heartbeats.start()
    restore_threads = _preload()
    executor: Executor
    signals.worker_ready.connect(_outlive_sigterm)
    # A pool of processes in users' code is ended with SIGTERM, so no forked process may keep that handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    @signals.worker_process_init.connect(weak=False)
    def load_training_stack(**_: object) -> None:
        nonlocal executor
        _allow_children()
        restore_threads()
        faulthandler.enable()  # A crash in native code leaves its stack in the run's log.
        faulthandler.register(STACK_SIGNAL)
        from tunefleet_gpuworker.process.device_check import gpu_memory, wait_for_device

        wait_for_device(heartbeats.announce_problem)
        fast_imports.load(_EXECUTOR)
        from tunefleet_gpuworker.tasks.executor import Executor
        from tunefleet_gpuworker.trainers import compat

        if problem := compat.problem():
            heartbeats.announce_problem(problem)
            threading.Event().wait()  # Only another installation can help.
        if os.environ.get("CUDA_VISIBLE_DEVICES") and not gpu_memory():
            os._exit(1)  # The GPU has gone since the device check, and this process would train on the CPU.
        executor = Executor(settings, worker, HostFolder(shm_root, settings.shm_budget), neighbours)
        heartbeats.announce_child(gpu_memory())

    @app.task(name=broker.CHUNK_TASK, throws=(ChunkError,))
    def chunk(text: str) -> None:
        _outlive_sigterm()
        task = ChunkTask.model_validate_json(text)
        heartbeats.watch(task)
        if failure := executor.execute(task, on_end=heartbeats.end_oldest_watch):
            raise ChunkError(failure.message)

    host, _, slot = worker.name.rpartition(".")
    options = ["--pool=prefork", "--concurrency=1", "--without-gossip", "--without-mingle", "--loglevel=WARNING"]
    app.start(["--quiet", "worker", f"--hostname={slot}@{host}", f"--queues={broker.queue_name(worker.id)}", *options])


if __name__ == "__main__":
    # Celery warns about root because of pickled messages, which this worker does not accept.
    warnings.simplefilter("ignore", SecurityWarning)
    main(load_settings(), WorkerInfo.model_validate_json(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
