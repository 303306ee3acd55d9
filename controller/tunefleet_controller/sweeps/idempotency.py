"""Makes a request that changes something safe to repeat, by its `Idempotency-Key` header.

The request's outcome is committed together with its change. A repeat finds that outcome, and changes nothing.
"""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import Depends, Header, Request

from tunefleet_controller.loop import Controller


@dataclass(frozen=True)
class Receipt:
    key: str | None = None
    """None for a request without the header, which is carried out each time."""

    def of(self, outcome: object) -> dict[str, str]:
        """What to commit with the change."""
        return {self.key: str(outcome)} if self.key else {}


async def _receipt(request: Request, idempotency_key: Annotated[str | None, Header()] = None) -> Receipt:
    """Hashes the key with the path and the body, so that a key reused for another request does not match."""
    if not idempotency_key:
        return Receipt()
    described = repr((idempotency_key, request.url.path, await request.body()))
    return Receipt(hashlib.sha256(described.encode()).hexdigest())


RequestReceipt = Annotated[Receipt, Depends(_receipt)]


class Receipts:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._in_progress: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def once(self, receipt: Receipt, change: Callable[[], object]) -> str:
        """Calls `change` at most once per receipt, and returns its outcome. `change` must commit the receipt.

        A repeated request waits for a first try that is still in progress.
        """
        if receipt.key is None:
            return str(change())
        with self._lock:
            same_request = self._in_progress.setdefault(receipt.key, threading.Lock())
        with same_request:
            with self._controller.reading():  # Only the lock's holder knows that no commit is in flight.
                outcome = self._controller.redis_records.receipt(receipt.key)
            return str(change()) if outcome is None else outcome
