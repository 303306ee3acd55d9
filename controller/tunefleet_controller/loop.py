"""The controller's loop: read events, apply them, and store the result together with the tasks that follow."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from celery import Celery
from pydantic import ValidationError
from redis import RedisError

from tunefleet_common.errors import FleetError
from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import REPORT, ChunkFailed, Report, RunKey
from tunefleet_common.store import Store
from tunefleet_controller.dispatcher import Dispatcher
from tunefleet_controller.persistence import recovery
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.persistence.redis_records import BATCH, RedisRecords
from tunefleet_controller.persistence.store_ownership import StoreOwnership
from tunefleet_controller.scheduler.events import Command, Dispatch, Event, Recovered, RemoveFromStore, Restored, Tick
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.machine import Scheduler
from tunefleet_controller.scheduler.records import Changes

log = logging.getLogger(__name__)

_AWAY_SECONDS = 2 * broker.BLOCK_SECONDS
"""Even an idle loop applies a tick more often than this. A longer gap means that the controller was stalled."""


class NotScheduling(FleetError):
    """The controller is waiting for Redis or for its lock."""


def _parsed(reports: Iterable[str]) -> Iterator[Report]:
    for text in reports:
        try:
            report = REPORT.validate_json(text)
        except ValidationError:
            log.warning("Skipping a report that this release cannot read. Do the workers run another? %.200s", text)
            continue
        if isinstance(report, ChunkFailed):  # `tunefleet selftest` reads this line too.
            log.warning("A task failed, with the cause '%s': %.300s", report.cause, report.message)
        yield report


class Controller:
    """Owns the scheduler. Other threads read the fleet through `reading`, and change it through `apply`."""

    def __init__(self, redis_records: RedisRecords, celery: Celery, store: Store, lease_seconds: float) -> None:
        self.redis_records, self.store = redis_records, store
        self.definitions = Definitions()
        self.listeners: list[Callable[[Changes], None]] = []
        """Called with the changes of each commit. A listener must not block."""
        self.discarded: defaultdict[RunKey, set[str]] = defaultdict(set)
        """Each run's obsolete locations in the store, which `StoreCleaner` removes."""
        self.store_ownership = StoreOwnership(store, lease_seconds)
        self.archiving = threading.Lock()
        """Held while the store's copy of the records is written, or read back."""
        self.has_backlog = False
        self._dispatcher, self._lease_seconds = Dispatcher(celery), lease_seconds
        self._lock = threading.RLock()
        self._scheduler: Scheduler | None = None
        self._ticked_at = self._applied_at = -math.inf
        self._wait_reason: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Schedules until `stop` is set and the reports so far are applied. Outlasts a restart of Redis."""
        while True:
            stopping = stop.is_set()
            try:
                if self._scheduler is None:
                    self._recover()
                    log.info("Scheduling")
                    self._wait_reason = None
                if self._turn(block=not stopping):
                    continue
            except (RedisError, FleetError) as error:
                self._scheduler = None
                if self._wait_reason != str(error):
                    self._wait_reason = str(error)
                    log.warning("Waiting: %s", error)
                stop.wait(0.1)
            if stopping:
                return

    def _recover(self) -> None:
        self._take_lock()
        fleet_id, has_sweeps = self.redis_records.fleet_id(), self.redis_records.has_sweeps()
        self.store_ownership.take(fleet_id, has_sweeps)
        restored, added = list[Restored](), Definitions()
        if not has_sweeps:
            with self.archiving:
                restored, added = recovery.read_sweeps(self.store, but=self.redis_records.sweep_ids())
        self._take_lock()  # Reading the store may have taken longer than the lock lasts.
        self.redis_records.require_fleet(fleet_id)
        with self._lock:
            fleet, self.definitions = self.redis_records.load()
            if any(each.sweep.id in fleet.sweeps for each in restored):
                raise FleetError("Another controller has read the store's sweeps meanwhile.")
            self._scheduler, self._applied_at = Scheduler(fleet, self._lease_seconds), -math.inf
            self.apply(restored, added)
            self.redis_records.announce_store()
            if restored:
                log.info("Redis was empty, so %d sweeps have been read from the store", len(restored))
            self._announce(Changes(sweeps=set(fleet.sweeps), runs=set(self.definitions.runs)))

    def _take_lock(self) -> None:
        if not self.redis_records.lock():
            self.store_ownership.hand_over()
            raise FleetError("Another controller holds the lock. This one takes over when that one ends.")

    def _announce(self, changes: Changes) -> None:
        for listener in self.listeners if changes.runs or changes.sweeps else ():
            listener(changes)

    def _turn(self, block: bool) -> bool:
        """Applies the next reports, and a tick if there is no backlog. Returns whether there were any reports."""
        reports = self.redis_records.read_reports(block)
        self.has_backlog = len(reports) > BATCH // 8
        if reports:
            self.apply(list(_parsed(text for _, text in reports)), position=reports[-1][0])
        # Heartbeats that are still in the stream must be applied before a tick declares a worker silent.
        if time.monotonic() - self._ticked_at >= broker.BLOCK_SECONDS and len(reports) < BATCH:
            self._ticked_at = time.monotonic()
            self.apply([Tick()])
        return bool(reports)

    @contextmanager
    def reading(self) -> Iterator[Fleet]:
        """Yields the committed state, which cannot change until the block ends."""
        with self._lock:
            yield self._ready().fleet

    def _ready(self) -> Scheduler:
        if self._scheduler is None:
            raise NotScheduling(
                f"The controller is waiting ({self._wait_reason or 'it is starting'}). Try again in a moment. "
                "If this lasts, `tunefleet doctor` on its machine checks Redis and the disk."
            )
        return self._scheduler

    def apply(self, events: Iterable[Event], added: Definitions | None = None, position: str | None = None) -> None:
        """Applies the events and commits their effects to Redis. `added` defines any new sweeps and runs."""
        with self._lock:
            scheduler, now = self._ready(), time.monotonic()
            if now - self._applied_at > _AWAY_SECONDS:
                events = [Recovered(), *events]
            self._applied_at = now
            try:
                commands = [command for event in events for command in scheduler.apply(event, now)]
                self._commit(scheduler.fleet, commands, added or Definitions(), position)
            except BaseException:
                self._scheduler = None  # The scheduler's state may be ahead of Redis, so the loop reloads it.
                raise

    def _commit(self, fleet: Fleet, commands: list[Command], added: Definitions, position: str | None) -> None:
        changes = fleet.take_changes()
        self.definitions.update(added)
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        tasks = [self._dispatcher.message(fleet, self.definitions, each) for each in dispatches]
        self.redis_records.commit(fleet, changes, commands, tasks, added, position)
        for removal in [command for command in commands if isinstance(command, RemoveFromStore)]:
            self.discarded[removal.run].add(removal.location)
        self._announce(changes)
