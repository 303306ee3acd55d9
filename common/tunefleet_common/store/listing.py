"""Lists sweeps with what they have cost, for `tunefleet ls`. It reads only views and the store."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tunefleet_common.protocol.housekeeping import ListedSweep, SweepFilter
from tunefleet_common.protocol.messages import ChunkSpan, RunKey
from tunefleet_common.protocol.views import SweepBrief, SweepView
from tunefleet_common.store import Store, layout
from tunefleet_common.store.archive import read_history

_READERS = 16


def list_sweeps(store: Store, sweeps: Iterable[SweepView], wanted: SweepFilter) -> list[ListedSweep]:
    """The newest first."""
    chosen = [each for each in sweeps if wanted.owner in (None, each.owner) and set(wanted.tag) <= set(each.tags)]
    with ThreadPoolExecutor(_READERS) as pool:
        listed = filter(None, pool.map(partial(_listed, store, wanted.since), chosen))
        return sorted(listed, key=lambda each: (-(each.submitted_at or 0), each.name))


def stored_chunks(store: Store, sweep: SweepView) -> list[ChunkSpan]:
    """A sweep from before format 4 has recorded its times nowhere else."""
    return [chunk for run in sweep.runs for chunk in read_history(store, RunKey(sweep.id, run.id)).chunks]


def _device_seconds(chunk: ChunkSpan) -> float:
    return ((chunk.ended_at or chunk.last_step_at) - chunk.first_step_at) * (len(chunk.group) or 1)


def _listed(store: Store, since: float | None, sweep: SweepView) -> ListedSweep | None:
    submitted_at, device_seconds = sweep.submitted_at, sweep.device_seconds
    if submitted_at is None:
        chunks = stored_chunks(store, sweep)
        submitted_at = min((chunk.first_step_at for chunk in chunks), default=None)
        device_seconds = sum(map(_device_seconds, chunks))
    if since is not None and (submitted_at is None or submitted_at < since):
        return None
    return ListedSweep(
        **SweepBrief.of(sweep).model_dump(exclude={"waits_behind"}),
        tags=sweep.tags,
        submitted_at=submitted_at,
        metric=sweep.metric,
        best=sweep.best,
        best_score=sweep.run(sweep.best).ranked_by if sweep.best else None,
        device_hours=device_seconds / 3600,
        bytes=store.size(layout.sweep(sweep.id)),
    )
