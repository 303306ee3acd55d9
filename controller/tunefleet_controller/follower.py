"""Follows the controller's changes, off the scheduling path."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from redis import RedisError

from tunefleet_common.protocol.messages import RunKey
from tunefleet_controller.loop import Controller, NotScheduling
from tunefleet_controller.persistence.registry import LockLost
from tunefleet_controller.scheduler.records import Changes

log = logging.getLogger(__name__)

Publish = Callable[[str, Iterable[int]], None]
"""Brings a destination up to date with these runs of a sweep, even deleted ones. It may be called twice."""

_RETRY_SECONDS = 3
_MOST_ERRORS = 5
_SHARE_UNDER_LOAD = 0.1
"""Of the time, while the controller has a backlog. All its threads share one interpreter."""


def for_each(runs: Iterable[int], publish: Callable[[int], None]) -> None:
    """A few runs that fail keep none of the others waiting. It raises the first error in the end."""
    errors = []
    for run in runs:
        try:
            publish(run)
        except Exception as error:  # noqa: BLE001 - It is raised below.
            errors.append(error)
            if len(errors) == _MOST_ERRORS:  # The destination is down.
                break
    if errors:
        raise errors[0]


class Follower:
    """Calls `publish` on a thread of its own, and tries again for as long as it fails."""

    def __init__(self, name: str, publish: Publish, controller: Controller, pause_seconds: float = 1) -> None:
        self._name, self._publish, self._controller, self._pause_seconds = name, publish, controller, pause_seconds
        self._pending: defaultdict[str, set[int]] = defaultdict(set)
        self.problems: dict[str, str] = {}
        """For each sweep whose last try failed, what its user should know."""
        self._lock = threading.Lock()
        self._marked, self._closing = threading.Event(), threading.Event()
        self._paid_until = 0.0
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
        """Makes one last try. What that misses is published when the controller next starts."""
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

    def _give_way(self) -> None:
        """Rests in proportion to the processor time that this thread has used, for as long as the backlog lasts."""
        used, self._paid_until = time.thread_time() - self._paid_until, time.thread_time()
        rested_at = time.monotonic() + used / _SHARE_UNDER_LOAD
        while self._controller.has_backlog and (left := rested_at - time.monotonic()) > 0:
            if self._closing.wait(min(left, 0.1)):
                return

    def _paced(self, runs: set[int]) -> Iterator[int]:
        for run in sorted(runs):
            yield run
            self._give_way()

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
                # A controller that waits for Redis says so itself.
                if sweep not in self.problems and not isinstance(error, RedisError | NotScheduling | LockLost):
                    self.problems[sweep] = f"Cannot update {self._name} now, and will keep trying: {error!s:.300}"
                    log.warning("%s", self.problems[sweep])
                self._mark(Changes(sweeps={sweep}, runs={RunKey(sweep, run) for run in runs}))
                succeeded = False
            self._give_way()
        return succeeded
