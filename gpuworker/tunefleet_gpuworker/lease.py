"""A worker's side of a lease: claim it once, ask whether to go on, and report under it."""

import secrets
from typing import Any

from tunefleet_common import broker
from tunefleet_common.messages import Report, Started

# The claimant's own token also succeeds, because the client may send the script twice.
_CLAIM = """
if redis.call('exists', KEYS[1]) == 0 then return 0 end
if redis.call('hsetnx', KEYS[1], 'claim', ARGV[1]) == 1 then redis.call('xadd', KEYS[2], '*', 'json', ARGV[2]) end
return redis.call('hget', KEYS[1], 'claim') == ARGV[1] and 1 or 0
"""


class LeaseLost(BaseException):
    """The controller has taken the run back, so nothing that is done under this lease would count."""


class Lease:
    def __init__(self, redis: Any, id: str) -> None:
        self.id = id
        self._redis, self._key = redis, broker.lease_key(id)

    def claim(self) -> bool:
        """True for exactly one delivery of the task, and only while the lease holds."""
        started = Started(lease=self.id).model_dump_json()
        return bool(self._redis.eval(_CLAIM, 2, self._key, broker.REPORTS, secrets.token_hex(8), started))

    def should_stop(self) -> bool:
        claim, stop = self._redis.hmget(self._key, "claim", "stop")
        if claim is None:
            raise LeaseLost
        return stop is not None

    def report(self, report: Report) -> None:
        broker.send(self._redis, report)
