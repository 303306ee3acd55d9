"""A worker's side of a lease: claim it once, ask whether to go on, and report under it."""

import secrets
import threading
import time
from contextlib import suppress

from redis import Redis, RedisError

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import Report, Saved, Started
from tunefleet_common.store import Store
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.tasks.reporter import Reporter

# The claimant's own token also succeeds, because the client may send the script twice.
_CLAIM = """
if redis.call('exists', KEYS[1]) == 0 then return 0 end
if redis.call('hsetnx', KEYS[1], 'claim', ARGV[1]) == 1 then redis.call('xadd', KEYS[2], '*', 'json', ARGV[2]) end
return redis.call('hget', KEYS[1], 'claim') == ARGV[1] and 1 or 0
"""


class LeaseLost(BaseException):
    """The controller has taken the run back, so nothing that is done under this lease would count."""


class Lease:
    def __init__(self, redis: Redis, reporter: Reporter, id: str, is_leading: bool = True) -> None:
        """Of a group's leases only rank 0's is leading. The other ranks report nothing but their failures."""
        self.id, self.reporter, self.is_leading = id, reporter, is_leading
        self._redis, self._key = redis, broker.lease_key(id)
        self._stop_is_asked = False
        self.lost = threading.Event()

    def claim(self) -> bool:
        """True for exactly one delivery of the task, and only while the lease holds."""
        started = Started(lease=self.id).model_dump_json()
        if not self._redis.eval(_CLAIM, 2, self._key, broker.REPORTS, secrets.token_hex(8), started):
            return False
        threading.Thread(target=self._listen, name="lease", daemon=True).start()
        return True

    def _listen(self) -> None:
        """Follows the lease until it ends, so that a step need not ask Redis."""
        while not self.lost.is_set():
            try:
                if self.holds():
                    self._redis.blpop(broker.lease_news_key(self.id), broker.BLOCK_SECONDS)
            except RedisError:
                time.sleep(broker.BLOCK_SECONDS)

    def holds(self) -> bool:
        """Asks Redis whether the lease still holds, and notes any request to stop."""
        claim, stop = self._redis.hmget(self._key, "claim", "stop")
        if claim is None:
            self.lost.set()
        if stop is not None:
            self._stop_is_asked = True
        return not self.lost.is_set()

    def require_held(self) -> None:
        if self.lost.is_set():
            raise LeaseLost

    def should_stop(self) -> bool:
        """All ranks of a group get the same answer."""
        self.require_held()
        return ranks.on_any(self._stop_is_asked)

    def report(self, report: Report) -> None:
        if self.is_leading:
            self.reporter.send(report)

    def keeps(self, store: Store, location: str) -> bool:
        """Whether the lease still holds. If not, removes what was written at `location`, since nobody else would."""
        if not self.holds():
            with suppress(OSError):
                store.remove(location)
        return not self.lost.is_set()

    def keeps_state(self, store: Store, saved: Saved) -> bool:
        """Like `keeps`, for a saved state. A snapshot in shared memory is left for the janitor to remove."""
        return saved.host is not None or self.keeps(store, saved.location)
