"""Ensures that only one fleet uses a store at a time, through a heartbeat in the store's owner file.

The method needs no atomic write and no shared clock, since stores have neither.
"""

import logging
import os
import secrets
import threading
import time
from contextlib import suppress

from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.store import Store, layout
from tunefleet_common.store.ownership import StoreOwner, read_owner

log = logging.getLogger(__name__)


class StoreOwnership:
    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._lock = threading.Lock()
        self._fleet: str | None = None
        self._seen_at = 0.0
        self._watched: tuple[StoreOwner, float] | None = None
        """Another fleet's owner record, and when this controller first saw that record."""

    def take(self, fleet: str, has_sweeps: bool) -> None:
        """Claims the store. Raises a FleetError if the caller must wait, and an InputError if the claim is refused."""
        with self._lock:
            if self._fleet == fleet:
                return
            owner = read_owner(self._store)
            if has_sweeps and (owner is None or owner.fleet != fleet):
                raise InputError(self._mismatch(owner))
            if owner and owner.beat and owner.fleet not in (fleet, self._fleet):
                self._await_silence(owner)
            with suppress(*[OSError] * has_sweeps):  # A fleet must start on a full disk, so that users can free space.
                self._store.mark_format()
                self._write(fleet, secrets.token_hex(4))
            self._fleet, self._watched = fleet, None

    def _mismatch(self, owner: StoreOwner | None) -> str:
        if owner is None:
            return (
                f"The store {self._store.url} holds nothing of this fleet's sweeps. Set TUNEFLEET_STORE back, or copy "
                "the old store's files there, or start another fleet with a new TUNEFLEET_HOME or an empty Redis."
            )
        return (
            f"The store {self._store.url} belongs to another fleet. Correct TUNEFLEET_STORE or, to go on with what "
            "that store holds, start with a new TUNEFLEET_HOME or an empty Redis."
        )

    def _await_silence(self, owner: StoreOwner) -> None:
        seen, since = self._watched = self._watched or (owner, time.monotonic())
        if seen != owner:
            raise InputError(
                f"Another fleet is using the store {self._store.url}. Set TUNEFLEET_URL to its controller, or stop it, "
                "or give this fleet another TUNEFLEET_STORE."
            )
        if time.monotonic() - since < owner.seconds:
            raise FleetError(
                f"The store's last fleet did not stop in order. Waiting {owner.seconds:g} s to see if it still runs."
            )

    def _write(self, fleet: str, beat: str | None) -> None:
        self._store.write(
            layout.OWNER, StoreOwner(fleet=fleet, beat=beat, seconds=self._seconds).model_dump_json().encode()
        )

    def require(self) -> None:
        """Call this before changing the store. Raises an OSError if the store's owner cannot be read."""
        self._store.require_reachable()
        with self._lock:
            if time.monotonic() - self._seen_at > self._seconds / 2:
                self._look()

    def _look(self) -> None:
        """Ends the process if another fleet took the store while this controller could not reach it."""
        if self._fleet and (owner := read_owner(self._store)) and owner.fleet != self._fleet:
            log.error("Another fleet has taken the store %s, so this controller ends.", self._store.url)
            os._exit(2)
        self._seen_at = time.monotonic()

    def _mark(self, beat: str | None) -> None:
        with self._lock, suppress(OSError):
            if fleet := self._fleet:
                self._store.require_reachable()
                self._look()
                self._write(fleet, beat)

    def keep(self, until: threading.Event) -> None:
        while not until.wait(self._seconds / 3):
            self._mark(secrets.token_hex(4))

    def hand_over(self) -> None:
        """Leaves the store to another controller of the same fleet."""
        self._fleet = None

    def leave(self) -> None:
        self._mark(None)
        self._fleet = None
