"""Sends heartbeats from the Celery parent, even while the child is busy, and reports a hung or replaced child."""

import contextlib
import multiprocessing
import os
import threading
import time

import psutil
from redis import RedisError

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import ChunkFailed, ChunkTask, Heartbeat, Report, WorkerInfo
from tunefleet_common.store import store_of
from tunefleet_common.system.processes import is_running, kill_group
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host.idle_limit import BusyMark
from tunefleet_gpuworker.process.watchdog import Watchdog

_LOOK_SECONDS = 0.2


class HeartbeatSender:
    def __init__(self, settings: Settings, worker: WorkerInfo, busy_mark: BusyMark | None = None) -> None:
        self._busy_mark = busy_mark
        self._redis = broker.connect(settings.require_redis_url())
        self._settings, self._worker, self._store = settings, worker, store_of(settings)
        self._parents_end, self._childs_end = multiprocessing.Pipe()
        self._child: psutil.Process | None = None
        self._memory = 0
        self._problem: str | None = None
        self._sending = threading.Lock()
        self._leases: list[str] = []
        """The leases that the child works on, oldest first."""
        self._watchdog: Watchdog | None = None

    def start(self) -> None:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    # In the child

    def announce_problem(self, problem: str) -> None:
        """Reports why the device cannot be used. The problem stands until `announce_child` is called."""
        self._tell_parent(problem)

    def announce_child(self, memory: int) -> None:
        """Returns once the parent has reported this process, so the controller learns of it before any of its work."""
        self._tell_parent((os.getpid(), memory))
        while self._childs_end.recv() != os.getpid():
            pass

    def watch(self, task: ChunkTask) -> None:
        self._tell_parent((task.lease, self._store.log_path(task.run, task.log_piece)))

    def end_oldest_watch(self) -> None:
        """A task is watched until its snapshot has been written, and the next task may have begun by then."""
        self._tell_parent(None)

    def _tell_parent(self, message: object) -> None:
        with self._sending:
            self._childs_end.send(message)

    # In the parent

    def _beat(self) -> None:
        reported_pid, reported_problem, due = None, None, 0.0
        while True:
            self._watch()
            pid = self._child.pid if self._child else None
            lease = self._leases[-1] if self._leases else None
            saving = self._leases[0] if self._leases else None
            beat = Heartbeat(
                worker=self._worker, pid=pid, lease=lease, saving=saving, memory=self._memory, problem=self._problem
            )
            has_news = pid != reported_pid or self._problem != reported_problem
            if (has_news or time.monotonic() >= due) and self._send(beat):
                if pid and pid != reported_pid:
                    self._parents_end.send(pid)
                reported_pid, reported_problem = pid, self._problem
                due = time.monotonic() + self._settings.lease_seconds / 6
            if self._child:  # Waking at each of the child's messages would slow the child between two chunks.
                time.sleep(_LOOK_SECONDS)
            else:
                self._parents_end.poll(_LOOK_SECONDS)

    def _send(self, report: Report) -> bool:
        try:
            broker.send(self._redis, report)
        except RedisError:
            if self._watchdog:
                self._watchdog.forgive()  # The child waits for Redis too.
            return False
        return True

    def _watch(self) -> None:
        had_task = bool(self._leases)
        while self._parents_end.poll():
            match self._parents_end.recv():
                case str(problem):
                    self._clean_up_child()
                    self._problem = problem
                case (int(pid), int(memory)):
                    self._memory, self._problem = memory, None
                    self._clean_up_child()
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self._child = psutil.Process(pid)
                case (lease, log) if self._child:
                    had_task = True
                    self._leases.append(lease)
                    self._watchdog = Watchdog(self._child, log, self._settings.stall_seconds)
                case _:
                    self._leases = self._leases[1:]
        if had_task and self._busy_mark:
            self._busy_mark.set()
        if self._leases and self._watchdog and self._watchdog.is_stalled():
            self._send(ChunkFailed(lease=self._leases[-1], cause="stall", message=self._watchdog.kill()))
            self._clean_up_child()
        elif self._child and not is_running(self._child):
            self._clean_up_child()

    def _clean_up_child(self) -> None:
        if self._child:
            kill_group(self._child.pid)
        self._child, self._watchdog, self._leases = None, None, []
