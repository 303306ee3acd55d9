"""Checks that a host uses the same store as its controller. With another store, every run on the host would fail."""

import threading
from contextlib import suppress

from redis import Redis, RedisError

from tunefleet_common.errors import InputError
from tunefleet_common.protocol import broker
from tunefleet_common.store import Store
from tunefleet_common.store.ownership import read_owner


class StoreCheck:
    def __init__(self, redis: Redis, store: Store) -> None:
        self._redis, self._store = redis, store
        self._is_right: bool | None = None

    def look(self) -> None:
        """Compares the store's owner with the fleet's id. Decides nothing until a controller has marked its store."""
        lock, taken_by, fleet = self._redis.mget(broker.CONTROLLER_LOCK, broker.STORE_TAKEN, broker.FLEET_ID)
        if lock is not None and lock == taken_by:
            self._is_right = (owner := read_owner(self._store)) is not None and owner.fleet == fleet

    def watch(self, stopping: threading.Event) -> None:
        """Waits for a controller that starts after this host, and stops the host if the store is wrong."""
        while self._is_right is None and not stopping.wait(0.5):
            with suppress(RedisError, OSError):
                self.look()
        if self._is_right is False:
            stopping.set()

    def raise_if_wrong(self) -> None:
        if self._is_right is False:
            found = "is another fleet's" if self._store.check_format() else "is empty, or does not exist"
            raise InputError(
                f"{self._store.url} is not this fleet's store: it {found}. Set TUNEFLEET_STORE to the controller's, "
                "which must be a URL or a folder that both have mounted."
            )
