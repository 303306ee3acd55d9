"""The task of a run with `trainer: none`: answers the next chunk of the eval prompts, and scores all answers so far.

The run's only state is its predictions in the store, so it goes on from there on any host.
"""

import time
from contextlib import suppress

from pydantic import ValidationError

from tunefleet_common.protocol.messages import ChunkDone, ChunkSpan, ChunkTask, Progress, Row
from tunefleet_common.spec import chunking
from tunefleet_common.store import Store, layout
from tunefleet_common.store.archive import read_predictions
from tunefleet_gpuworker.run.answering import Answering
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.run.training import numbers
from tunefleet_gpuworker.state.pins import Pins, platform
from tunefleet_gpuworker.tasks.lease import Lease, LeaseLost


def build(task: ChunkTask, live: LiveRuns) -> Answering:
    live.make_room_for(task)
    live.adopt(task, pins := Pins.of(task.config))
    live.note_garbage()
    return live.builder.answering(task.config, pins)


def answer_chunk(task: ChunkTask, lease: Lease, live: LiveRuns, store: Store, worker: str) -> ChunkDone:
    run = build(task, live)
    with suppress(ValidationError):  # Without its earlier answers the run begins again, and the sweep gets a warning.
        if earlier := task.predictions and read_predictions(store, task.predictions):
            run.restore(earlier)
    start, total = run.step, run.total_steps
    end = min(total, chunking.chunk_end(start, total, task.chunks))
    began = time.time()
    for _ in run.batches_until(end):
        if lease.should_stop():
            break
    answered_at = time.time()
    generated, predictions = run.scored()
    look = run.look(task.races_by, generated) if task.races_by and run.step == end < total else None
    location = layout.predictions(task.run, run.step, task.lease)
    store.write(location, predictions.model_dump_json().encode())
    if not lease.keeps(store, location):
        raise LeaseLost
    progress = Progress(
        lease=task.lease,
        step=run.step,
        total_steps=total,
        seconds_per_step=(answered_at - began) / (run.step - start) if run.step > start else None,
        rows=[Row(step=run.step, at=time.time(), values=numbers(generated.values), samples=generated.samples)],
        warnings=run.warnings + (generated.warnings if run.step == total else []),
        platform=platform(),
        predictions=location,
        look=look,
    )
    lease.report(progress)
    span = ChunkSpan(
        worker=worker,
        from_step=start,
        to_step=run.step,
        first_step_at=began,
        last_step_at=answered_at,
        ended_at=time.time(),
        step_seconds=answered_at - began,
        eval_seconds=time.time() - answered_at,
    )
    return ChunkDone(lease=task.lease, span=span)
