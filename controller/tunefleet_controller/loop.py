"""The controller's loop: read events, apply them, store the result, and only then act on it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from celery import Celery
from celery.exceptions import OperationalError
from pydantic import ValidationError
from redis import RedisError

from tunefleet_common import broker, chunking
from tunefleet_common.errors import FleetError
from tunefleet_common.messages import REPORT, ChunkTask, Report
from tunefleet_common.policies import Plateau
from tunefleet_common.store import Store, remove
from tunefleet_controller.definitions import Definitions
from tunefleet_controller.registry import BATCH, Registry
from tunefleet_controller.scheduler.events import Command, Dispatch, Event, Recovered, RemoveFromStore, Tick
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.machine import Scheduler
from tunefleet_controller.scheduler.state import Changes, Run, Sweep

log = logging.getLogger(__name__)


class NotScheduling(FleetError):
    """The controller is waiting for Redis or for its lock."""


def _parsed(reports: Iterable[str]) -> Iterator[Report]:
    for text in reports:
        try:
            yield REPORT.validate_json(text)
        except ValidationError:
            log.warning("Skipping a report that this release cannot read. Do the workers run another? %.200s", text)


def _part(sweep: Sweep, run: Run, command: Dispatch) -> str:
    """What Flower shows of a task, beside its sweep and run."""
    if command.only_model:
        return "writing its model"
    if run.total_steps is None:
        return "chunk 1"
    done = chunking.chunks_done(run.step, run.total_steps, sweep.chunks)
    return f"chunk {done + 1} of {min(sweep.chunks, run.total_steps)}"


class Controller:
    """Owns the scheduler. Other threads read it through `reading` and change it through `apply`."""

    def __init__(self, registry: Registry, celery: Celery, store: Store, lease_seconds: float) -> None:
        self.registry, self.store = registry, store
        self.definitions = Definitions()
        self.listeners: list[Callable[[Changes], None]] = []
        """Each is told what has changed, and must not block."""
        self._celery, self._lease_seconds = celery, lease_seconds
        self._lock = threading.RLock()
        self._scheduler: Scheduler | None = None
        self._ticked_at = 0.0
        self._complaint: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Schedules until `stop` is set and the reports so far are applied. Outlasts a restart of Redis."""
        while True:
            stopping = stop.is_set()
            try:
                if self._scheduler is None:
                    self._recover()
                    log.info("Scheduling")
                    self._complaint = None
                if self._turn(block=not stopping):
                    continue
            except (RedisError, OperationalError, FleetError) as error:
                self._scheduler = None
                if self._complaint != str(error):
                    self._complaint = str(error)
                    log.warning("Waiting: %s", error)
                stop.wait(0.1)
            if stopping:
                return

    def _recover(self) -> None:
        if not self.registry.lock():
            raise FleetError("Another controller holds the lock. This one takes over when that one ends.")
        with self._lock:
            fleet, self.definitions = self.registry.load()
            self._scheduler = Scheduler(fleet, self._lease_seconds)
            self.apply([Recovered()])
        for listener in self.listeners:
            listener(Changes(sweeps=set(fleet.sweeps), runs=set(self.definitions.runs)))

    def _turn(self, block: bool) -> bool:
        """Applies the next reports or, once there is no backlog, the passing of time. True if there were any."""
        reports = self.registry.read_reports(block)
        if reports:
            self.apply(list(_parsed(text for _, text in reports)), position=reports[-1][0])
        # Heartbeats that are still in the stream must be heard before anyone is judged silent.
        if time.monotonic() - self._ticked_at >= broker.BLOCK_SECONDS and len(reports) < BATCH:
            self._ticked_at = time.monotonic()
            self.apply([Tick()])
        return bool(reports)

    @contextmanager
    def reading(self) -> Iterator[Fleet]:
        """The committed state, which holds still until the block ends."""
        with self._lock:
            yield self._ready().fleet

    def _ready(self) -> Scheduler:
        if self._scheduler is None:
            raise NotScheduling(
                f"The controller is waiting ({self._complaint or 'it is starting'}). Try again in a moment. "
                "If this lasts, `tunefleet doctor` on its machine checks Redis and the disk."
            )
        return self._scheduler

    def apply(self, events: Iterable[Event], added: Definitions | None = None, position: str | None = None) -> None:
        """When this returns, the events' effects are in Redis. `added` defines what they add."""
        with self._lock:
            scheduler, now = self._ready(), time.monotonic()
            try:
                commands = [command for event in events for command in scheduler.apply(event, now)]
                changes = scheduler.fleet.take_changes()
                self.registry.commit(scheduler.fleet, changes, commands, added or Definitions(), position)
                self.definitions.update(added or Definitions())
                for command in commands:
                    self._send(scheduler.fleet, command)
            except BaseException:
                self._scheduler = None  # It may be ahead of Redis, so the loop loads it again.
                raise
        for listener in self.listeners if changes.runs or changes.sweeps else ():
            listener(changes)

    def _send(self, fleet: Fleet, command: Command) -> None:
        if isinstance(command, RemoveFromStore):
            with suppress(OSError):  # The sweeper removes what is missed here.
                remove(self.store.path(command.location))
        elif isinstance(command, Dispatch):
            sweep, run = fleet.sweeps[command.run.sweep], fleet.run(command.run)
            task = ChunkTask(
                lease=command.lease,
                run=command.run,
                config=self.definitions.runs[command.run].config,
                chunks=sweep.chunks,
                rungs=[] if run.spared else sweep.rungs,
                judged_at_evaluations=isinstance(sweep.prune, Plateau) and not run.spared,
                cadence=sweep.cadence,
                state=command.state,
                weights=run.origin if run.begins == "weights" else None,
                only_model=command.only_model,
                baseline=command.baseline,
                evict=command.evict,
                alone=run.alone,
            )
            self._celery.send_task(
                broker.CHUNK_TASK,
                args=[task.model_dump_json()],
                argsrepr=f"sweep {sweep.name}, run {command.run.run}, {_part(sweep, run, command)}",
                queue=broker.queue_name(command.worker),
                ignore_result=True,
            )
