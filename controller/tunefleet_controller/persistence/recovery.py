"""Writes and reads the store's copy of the scheduler's records, from which a fleet recovers if Redis is empty."""

from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, ValidationError

from tunefleet_common.errors import InputError
from tunefleet_common.store import Store, layout
from tunefleet_common.store.archive import read_history
from tunefleet_common.store.definitions import StoredDefinitions
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.persistence.migrations import StoredRun
from tunefleet_controller.scheduler.events import Restored
from tunefleet_controller.scheduler.records import Sweep

_READERS = 16


class _Records(BaseModel):
    sweep: Sweep
    runs: list[StoredRun]


def write_records(store: Store, sweep_id: str, sweep: bytes, runs: Iterable[bytes]) -> None:
    """Takes each record as JSON. The definitions and histories must be in the store already."""
    store.write(layout.records(sweep_id), b'{"sweep":%b,"runs":[%b]}' % (sweep, b",".join(runs)))


def read_sweeps(store: Store, but: Container[str]) -> tuple[list[Restored], Definitions]:
    """Reads the store's sweeps, except the ids in `but`.

    A folder without records is skipped, because its sweep was being submitted or deleted.
    """
    sweeps, definitions = [], Definitions()
    for id in [id for id in store.names(layout.SWEEPS) if id not in but]:
        if not (text := store.find(layout.records(id))) or not (defined := store.find(layout.definitions(id))):
            continue
        try:
            records, stored = _Records.model_validate_json(text), StoredDefinitions.model_validate_json(defined)
            keys = [run.key for run in records.runs if run.state != "deleted"]
            with ThreadPoolExecutor(_READERS) as pool:
                definitions.histories.update(zip(keys, pool.map(read_history, [store] * len(keys), keys), strict=True))
        except ValidationError as error:
            raise InputError(
                f"The sweep in {store.url_of(layout.sweep(id))} is damaged ({error.errors()[0]['msg']}). Restore that "
                "folder from a backup, or move it out of the store."
            ) from None
        if records.sweep.deleted:
            continue
        sweeps.append(Restored(records.sweep, records.runs))
        definitions.sweeps[id] = stored.sweep
        definitions.runs |= {run.key: stored.runs[run.key.run] for run in records.runs}
    return sweeps, definitions
