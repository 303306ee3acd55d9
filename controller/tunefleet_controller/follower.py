"""Follows the controller's changes, off the scheduling path."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable

from redis import RedisError

from tunefleet_common.messages import RunKey
from tunefleet_controller.loop import NotScheduling
from tunefleet_controller.scheduler.state import Changes

log = logging.getLogger(__name__)

Publish = Callable[[str, set[int]], None]
"""Brings a destination up to date with these runs of a sweep, even deleted ones. It may be called twice."""

_RETRY_SECONDS = 3


class Follower:
    """Calls `publish` on a thread of its own, and tries again for as long as it fails."""

    def __init__(self, name: str, publish: Publish, pause_seconds: float = 1) -> None:
        self._pause_seconds = pause_seconds
        self._name, self._publish = name, publish
        self._pending: defaultdict[str, set[int]] = defaultdict(set)
        self.problems: dict[str, str] = {}
        """For each sweep whose last try failed, what its user should know."""
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)
        self._thread.start()

    def mark(self, changes: Changes) -> None:
        with self._lock:
            for sweep in changes.sweeps:
                self._pending.setdefault(sweep, set())
            for sweep, run in changes.runs:
                self._pending[sweep].add(run)

    def close(self, seconds: float) -> None:
        """Makes one last try. What that misses is published when the controller next starts."""
        self._closing.set()
        self._thread.join(seconds)

    def _follow(self) -> None:
        succeeded = True
        while not self._closing.wait(self._pause_seconds if succeeded else _RETRY_SECONDS):
            succeeded = self._flush()
        self._flush()

    def _flush(self) -> bool:
        with self._lock:
            pending, self._pending = self._pending, defaultdict(set)
        succeeded = True
        for sweep, runs in pending.items():
            try:
                self._publish(sweep, runs)
                self.problems.pop(sweep, None)
            except Exception as error:  # noqa: BLE001 - Whatever a destination raises must not end the thread.
                # A controller that waits for Redis says so itself.
                if sweep not in self.problems and not isinstance(error, RedisError | NotScheduling):
                    self.problems[sweep] = f"Cannot update {self._name} now, and will keep trying: {error!s:.300}"
                    log.warning("%s", self.problems[sweep])
                self.mark(Changes(sweeps={sweep}, runs={RunKey(sweep, run) for run in runs}))
                succeeded = False
        return succeeded
