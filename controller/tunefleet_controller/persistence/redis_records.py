"""The controller's records in Redis. Only the controller that holds the lock can change them."""

import secrets
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from tunefleet_common.errors import FleetError
from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import RunKey, SnapshotEntry
from tunefleet_common.store import formats
from tunefleet_common.store.definitions import RunDefinition, SweepDefinition
from tunefleet_controller.persistence import history
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.persistence.migrations import StoredRun
from tunefleet_controller.scheduler.events import (
    Command,
    Dispatch,
    Forget,
    Interrupt,
    RecordRows,
    RecordSpan,
    Release,
    Restart,
)
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Changes, Sweep, Worker
from tunefleet_controller.scheduler.run_record import Run

LOCK_SECONDS = 10
BATCH = 256
"""The most reports that one transaction applies."""

_LOCK = broker.CONTROLLER_LOCK
_POSITION = "tunefleet:position"
_LEASES_ISSUED = "tunefleet:leases-issued"
_SWEEPS, _RUNS, _WORKERS, _CONFIGS = (f"tunefleet:{name}" for name in ("sweeps", "runs", "workers", "configs"))
_SPECS = "tunefleet:specs"
_RECEIPT, _RECEIPT_SECONDS = "tunefleet:receipt:", 24 * 3600
SWEEP, RUN, _WORKER = TypeAdapter(Sweep), TypeAdapter[Run](StoredRun), TypeAdapter(Worker)

_UNLOCK = "if redis.call('get', KEYS[1]) == ARGV[1] then redis.call('del', KEYS[1]) end"


class LockLost(FleetError):
    """The lock has expired, or another controller has moved the stream's position."""


class RedisRecords:
    def __init__(self, redis: Any) -> None:
        self._redis, self.histories = redis, history.Histories(redis)
        self._me = secrets.token_hex(8)
        self._presence = redis.pubsub()
        self._position = "0-0"
        self._entries: dict[RunKey, SnapshotEntry] = {}

    def lock(self) -> bool:
        """Tries to take the controller lock, and returns whether this controller holds it.

        A live controller subscribes to its own channel, so a dead controller's lock can be taken before it expires.
        Taking the lock from a live controller would be safe too, since each commit checks the lock's holder.
        """
        formats.check_records(self._redis)
        if not self._lives(self._me):
            self._presence.close()
            self._presence.subscribe(f"{_LOCK}:{self._me}")
            self._presence.get_message(timeout=broker.BLOCK_SECONDS)
        if (holder := self._redis.get(_LOCK)) and not self._lives(holder):
            self._redis.eval(_UNLOCK, 1, _LOCK, holder)
        self._redis.set(_LOCK, self._me, nx=True, ex=LOCK_SECONDS)
        return self._redis.get(_LOCK) == self._me

    def _lives(self, controller: str) -> bool:
        return bool(self._redis.pubsub_numsub(f"{_LOCK}:{controller}")[0][1])

    def unlock(self) -> None:
        self._redis.eval(_UNLOCK, 1, _LOCK, self._me)

    def fleet_id(self) -> str:
        self._redis.set(broker.FLEET_ID, secrets.token_hex(4), nx=True)
        return self._redis.get(broker.FLEET_ID)

    def require_fleet(self, id: str) -> None:
        """Raises if Redis has lost the fleet's data, in which case earlier reads may be incomplete."""
        if self._redis.get(broker.FLEET_ID) != id:
            raise LockLost("Redis has lost its data.")

    def has_sweeps(self) -> bool:
        return bool(self._redis.scard(broker.KEPT_SWEEPS))

    def sweep_ids(self) -> set[str]:
        """The ids of all sweeps, deleted sweeps included."""
        return set(self._redis.hkeys(_SWEEPS))

    def load(self) -> tuple[Fleet, Definitions]:
        pipe = self._redis.pipeline().mget(_POSITION, _LEASES_ISSUED)
        pipe.hvals(_SWEEPS).hvals(_RUNS).hvals(_WORKERS).hgetall(_CONFIGS).hgetall(_SPECS).hgetall(broker.SNAPSHOTS)
        (position, issued), sweeps, runs, workers, configs, specs, entries = pipe.execute()
        self._entries = {entry.run: entry for entry in map(SnapshotEntry.model_validate_json, entries.values())}
        self._position = position or "0-0"
        records = [RUN.validate_json(run) for run in runs]
        fleet = Fleet(
            self.fleet_id(),
            int(issued or 0),
            map(SWEEP.validate_json, sweeps),
            records,
            map(_WORKER.validate_json, workers),
        )
        return fleet, Definitions(
            {sweep: SweepDefinition.model_validate_json(text) for sweep, text in specs.items()},
            {run.key: RunDefinition.model_validate_json(configs[str(run.key)]) for run in records},
        )

    def receipt(self, key: str) -> str | None:
        return self._redis.get(_RECEIPT + key)

    def announce_store(self) -> None:
        self._redis.mset({formats.RECORDS_KEY: formats.RECORDS, broker.STORE_TAKEN: self._me})

    def read_reports(self, block: bool) -> list[tuple[str, str]]:
        """The next reports after the committed position, each with its own position."""
        wait = broker.BLOCK_SECONDS * 1000 if block else None
        streams = self._redis.xread({broker.REPORTS: self._position}, count=BATCH, block=wait)
        return [(position, fields["json"]) for _, entries in streams for position, fields in entries]

    def commit(
        self,
        fleet: Fleet,
        changes: Changes,
        commands: Iterable[Command],
        tasks: Iterable[tuple[str, str]],
        added: Definitions,
        position: str | None,
    ) -> None:
        """Stores the changed records, the commands' effects and the stream's position in one transaction."""
        with self._redis.pipeline() as pipe:
            pipe.watch(_LOCK, _POSITION)
            holder, stored = pipe.mget(_LOCK, _POSITION)
            if holder != self._me or (stored or "0-0") != self._position:
                raise LockLost("This controller has lost its lock.")
            pipe.multi()
            pipe.expire(_LOCK, LOCK_SECONDS).set(_LEASES_ISSUED, fleet.leases_issued)
            if position:
                pipe.set(_POSITION, position).xtrim(broker.REPORTS, minid=position)
            for key, run in added.runs.items():
                pipe.hset(_CONFIGS, str(key), run.model_dump_json())
                pipe.sadd(broker.data_key(key.sweep), run.config.data_key)
            for sweep, definition in added.sweeps.items():
                pipe.hset(_SPECS, sweep, definition.model_dump_json())
                if not fleet.sweeps[sweep].deleted:
                    pipe.sadd(broker.KEPT_SWEEPS, sweep)
            for key, recorded in added.histories.items():
                history.add_rows(pipe, key, recorded.rows)
                for span in recorded.chunks:
                    history.add_span(pipe, key, span)
            for request, outcome in added.receipts.items():
                pipe.set(_RECEIPT + request, outcome, ex=_RECEIPT_SECONDS)
            self._write_records(pipe, fleet, changes)
            for command in commands:
                _write_command(pipe, command)
            for queue, message in tasks:
                pipe.lpush(queue, message)
            pipe.execute()
        self._position = position or self._position

    def _write_records(self, pipe: Any, fleet: Fleet, changes: Changes) -> None:
        for sweep in changes.sweeps:
            pipe.hset(_SWEEPS, sweep, SWEEP.dump_json(fleet.sweeps[sweep]))
            (pipe.sadd if fleet.sweeps[sweep].is_data_released else pipe.srem)(broker.RELEASED_DATA, sweep)
            if fleet.sweeps[sweep].deleted:
                pipe.srem(broker.KEPT_SWEEPS, sweep).delete(broker.data_key(sweep))
        for key in changes.runs:
            pipe.hset(_RUNS, str(key), RUN.dump_json(fleet.run(key)))
            self._write_snapshot_entry(pipe, fleet.run(key))
        for model in changes.models:
            (pipe.sadd if model in fleet.needed_by else pipe.srem)(broker.NEEDED_MODELS, model)
        for worker in changes.workers:
            record = fleet.workers.get(worker)
            if record:
                pipe.hset(_WORKERS, worker, _WORKER.dump_json(record))
            else:
                pipe.hdel(_WORKERS, worker).delete(broker.queue_name(worker))
            pipe.delete(broker.released_key(worker), broker.vacate_key(worker))
            if record and record.leaving and not record.lease:
                pipe.set(broker.released_key(worker), broker.STILL_WRITING if record.saving else broker.RELEASED)
            if record and record.vacating_since is not None:
                pipe.set(broker.vacate_key(worker), 1)

    def _write_snapshot_entry(self, pipe: Any, run: Run) -> None:
        """Updates the run's entry in the snapshot registry, and wakes the janitors of the affected hosts."""
        old, new = self._entries.pop(run.key, None), None
        if run.saves.snapshot:
            status: Any = "none"
            if run.checkpointed:
                status = "written"
            elif run.saves.checkpoint_wanted:
                status = "wanted"
            new = self._entries[run.key] = SnapshotEntry(run=run.key, snapshot=run.saves.snapshot, checkpoint=status)
        if new == old:
            return
        if new:
            pipe.hset(broker.SNAPSHOTS, str(run.key), new.model_dump_json())
        else:
            pipe.hdel(broker.SNAPSHOTS, str(run.key))
        for host in {entry.snapshot.host for entry in (old, new) if entry}:
            _wake(pipe, broker.janitor_key(str(host)))


def _wake(pipe: Any, key: str) -> None:
    """Wakes the process that blocks on the list. Repeated calls leave only one pending wake-up."""
    pipe.lpush(key, 1).ltrim(key, 0, 0).expire(key, 60)


def _write_command(pipe: Any, command: Command) -> None:
    match command:
        case Dispatch():
            pipe.hset(broker.lease_key(command.lease), "run", str(command.run))
        case Interrupt():
            pipe.hset(broker.lease_key(command.lease), "stop", 1)
            _wake(pipe, broker.lease_news_key(command.lease))
        case Release():
            pipe.delete(broker.lease_key(command.lease))
            _wake(pipe, broker.lease_news_key(command.lease))
        case Restart():
            _wake(pipe, broker.restart_key(command.session))
        case Forget():
            history.forget(pipe, command.run, command.metrics)
        case RecordSpan():
            history.add_span(pipe, command.run, command.span)
        case RecordRows():
            history.add_rows(pipe, command.run, command.rows)
