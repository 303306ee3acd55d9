"""Background threads that pass the controller's changes on, as to the store or a tracker, off the scheduling path."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from redis import RedisError

from tunefleet_common.protocol.messages import RunKey
from tunefleet_controller.loop import Controller, NotScheduling
from tunefleet_controller.persistence.redis_records import LockLost
from tunefleet_controller.scheduler.records import Changes

log = logging.getLogger(__name__)

Publish = Callable[[str, Iterable[int]], None]
"""Brings a destination up to date with the given runs of a sweep, even deleted runs. Must be safe to repeat."""

_RETRY_SECONDS = 3
_MOST_ERRORS = 5
_SHARE_UNDER_LOAD = 0.1
"""The share of time that a follower may use while the controller has a backlog. All threads share the GIL."""


def for_each(runs: Iterable[int], publish: Callable[[int], None]) -> None:
    """Publishes each run, even if a few runs fail, and then raises the first error."""
    errors = []
    for run in runs:
        try:
            publish(run)
        except Exception as error:  # noqa: BLE001 - The first error is raised below.
            errors.append(error)
            if len(errors) == _MOST_ERRORS:  # The destination is down.
                break
    if errors:
        raise errors[0]


class Follower:
    """Calls `publish` on its own thread after each change, and retries until the call succeeds."""

    def __init__(self, name: str, publish: Publish, controller: Controller, pause_seconds: float = 1) -> None:
        self._name, self._publish, self._controller, self._pause_seconds = name, publish, controller, pause_seconds
        self._pending: defaultdict[str, set[int]] = defaultdict(set)
        self.problems: dict[str, str] = {}
        """A warning for users, for each sweep whose last `publish` failed."""
        self._lock = threading.Lock()
        self._marked, self._closing = threading.Event(), threading.Event()
        self._last_cpu_time = 0.0
        controller.listeners.append(self._mark)
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)
        self._thread.start()

    def _mark(self, changes: Changes) -> None:
        with self._lock:
            for sweep in changes.sweeps:
                self._pending.setdefault(sweep, set())
            for sweep, run in changes.runs:
                self._pending[sweep].add(run)
            self._marked.set()

    def close(self, seconds: float) -> None:
        """Flushes once more. Whatever that flush misses is published when the controller next starts."""
        with self._lock:
            self._closing.set()
            self._marked.set()
        self._thread.join(seconds)

    def _follow(self) -> None:
        succeeded = True
        while not self._closing.is_set() and self._marked.wait():
            if not self._closing.wait(self._pause_seconds if succeeded else _RETRY_SECONDS):
                succeeded = self._flush()
        self._flush()

    def _throttle(self) -> None:
        """While the controller has a backlog, sleeps in proportion to the CPU time that this thread has used."""
        used, self._last_cpu_time = time.thread_time() - self._last_cpu_time, time.thread_time()
        rested_at = time.monotonic() + used / _SHARE_UNDER_LOAD
        while self._controller.has_backlog and (left := rested_at - time.monotonic()) > 0:
            if self._closing.wait(min(left, 0.1)):
                return

    def _paced(self, runs: set[int]) -> Iterator[int]:
        for run in sorted(runs):
            yield run
            self._throttle()

    def _flush(self) -> bool:
        with self._lock:
            pending, self._pending = self._pending, defaultdict(set)
            self._marked.clear()
        succeeded = True
        for sweep, runs in pending.items():
            try:
                self._publish(sweep, self._paced(runs))
                self.problems.pop(sweep, None)
            except Exception as error:  # noqa: BLE001 - Whatever a destination raises must not end the thread.
                # The controller's loop already logs that it is waiting for Redis.
                if sweep not in self.problems and not isinstance(error, RedisError | NotScheduling | LockLost):
                    self.problems[sweep] = f"Cannot update {self._name} now, and will keep trying: {error!s:.300}"
                    log.warning("%s", self.problems[sweep])
                self._mark(Changes(sweeps={sweep}, runs={RunKey(sweep, run) for run in runs}))
                succeeded = False
            self._throttle()
        return succeeded
