"""Heartbeats, from the Celery parent: they go on while the child is busy, and say when it has been replaced."""

import contextlib
import multiprocessing
import os
import threading
import time

import psutil
from redis import RedisError

from tunefleet_common import broker
from tunefleet_common.messages import Heartbeat, WorkerInfo
from tunefleet_common.processes import is_running, kill_group
from tunefleet_common.settings import Settings


class Heart:
    def __init__(self, settings: Settings, worker: WorkerInfo) -> None:
        self._redis = broker.connect(settings.require_redis_url())
        self._worker = worker
        self._interval = settings.lease_seconds / 6
        self._from_child, self._to_parent = multiprocessing.Pipe(duplex=False)

    def start(self) -> None:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def announce_child(self) -> None:
        """Called in the child, once it can train. Only the parent reports, so its reports are in order."""
        self._to_parent.send(os.getpid())

    def _beat(self) -> None:
        child, reported, due = None, None, 0.0
        while True:
            pid = child.pid if child else None
            if pid != reported or time.monotonic() >= due:
                with contextlib.suppress(RedisError):
                    broker.send(self._redis, Heartbeat(worker=self._worker, pid=pid))
                    reported, due = pid, time.monotonic() + self._interval
            if child and not is_running(child):
                kill_group(child.pid)
                child = None
            elif self._from_child.poll(0.2):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child = psutil.Process(self._from_child.recv())
