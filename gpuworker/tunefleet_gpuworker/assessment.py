"""The task of `tunefleet evaluate`: scores a run's weights on the task's eval data."""

import time

from tunefleet_common.messages import ChunkTask, Progress, Row
from tunefleet_gpuworker import failures, learned
from tunefleet_gpuworker.divergence import Diverged
from tunefleet_gpuworker.evaluation import aside, evaluate_aside
from tunefleet_gpuworker.live import LiveRuns
from tunefleet_gpuworker.snapshot import StateFiles
from tunefleet_gpuworker.training import numbers


def assess(task: ChunkTask, live: LiveRuns, files: StateFiles) -> Progress:
    """The trainer is built as the run's own was, so DPO and GRPO have the reference that they trained against."""
    assert task.weights is not None
    live.make_room_for(task)
    state = files.read(task.weights)
    pins = live.adopt_pins(task, state)
    trainer, scorer = live.builder.trainer(task.config, pins, run=task.run)
    try:
        with failures.noting_sizes(trainer):
            live.builder.models.unshare(trainer.model, state.weights)
            learned.copy_weights(trainer.model, state.weights)
            values = evaluate_aside(trainer)
            with aside(trainer):
                scores, samples = scorer(trainer) if scorer else ({}, [])
    finally:
        trainer.end_helpers()
        live.note_garbage()
    trainer.count_losses(wait=True)
    if trainer.loss_watch.problem:
        raise Diverged(trainer.loss_watch.problem)
    values = {name: value for name, value in (values | scores).items() if name.startswith("eval_")}
    row = Row(step=1, at=time.time(), values=numbers(values), samples=samples)
    warnings = [warning for warning in trainer.warnings if " train rows " not in warning]
    return Progress(lease=task.lease, step=1, total_steps=1, rows=[row], warnings=warnings)
