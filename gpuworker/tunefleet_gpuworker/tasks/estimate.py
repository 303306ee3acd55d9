"""The task of `tunefleet estimate`: times a few steps of a run, and each other thing that the run would do."""

import itertools
import math
import time
from collections.abc import Callable
from typing import TypeVar

from tunefleet_common.protocol.messages import ChunkTask, Progress, Row
from tunefleet_common.protocol.timings import Timings
from tunefleet_common.store import layout
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run.cadence import evaluations_of
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.run.throughput import ThroughputMeter
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.snapshot_files import StateFiles
from tunefleet_gpuworker.tasks import answer, failures
from tunefleet_gpuworker.tasks.lease import Lease

T = TypeVar("T")

_EVAL_BATCHES = 4
_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 3, 50, 5


def _timed(action: Callable[[], T]) -> tuple[T, float]:
    began = time.monotonic()
    return action(), time.monotonic() - began


def estimate_run(task: ChunkTask, lease: Lease, live: LiveRuns, files: StateFiles) -> Progress:
    timings, warnings = _time_training(task, lease, live, files) if task.config.trains else _time_answering(task, live)
    row = Row(step=1, at=time.time(), values=timings.model_dump())
    return Progress(lease=task.lease, step=1, total_steps=1, rows=[row], warnings=warnings)


def _time_training(task: ChunkTask, lease: Lease, live: LiveRuns, files: StateFiles) -> tuple[Timings, list[str]]:
    timings, warnings = _try_out(task, lease, live, files)
    again, building = _timed(lambda: live.take(task))
    live.discard(again)
    timings.warming_up += max(0, timings.building - building)
    timings.building = building
    return timings, warnings


def _time_answering(task: ChunkTask, live: LiveRuns) -> tuple[Timings, list[str]]:
    """With `trainer: none`, each chunk builds the run, and scores all its answers so far."""
    _, first_build = _timed(lambda: answer.build(task, live))
    run, building = _timed(lambda: answer.build(task, live))
    _, answering = _timed(lambda: list(itertools.islice(run.batches_until(run.total_steps), _EVAL_BATCHES)))
    _, scoring = _timed(run.scored)
    chunks = min(task.chunks, run.total_steps)
    timings = Timings(
        total_steps=run.total_steps,
        step=(answering + scoring * (chunks + 1) / 2) / run.step,
        evaluations=0,
        evaluation=0,
        warming_up=max(0, first_build - building),
        building=building * chunks,
        snapshots=0,
        peak_memory=0,
        tokens_per_second=0,
    )
    return timings, run.warnings


def _try_out(task: ChunkTask, lease: Lease, live: LiveRuns, files: StateFiles) -> tuple[Timings, list[str]]:
    training, building = _timed(lambda: live.take(task))
    try:
        with failures.noting_sizes(training.trainer, task.config):
            timings = _measure(task, lease, training, files)
            location = layout.model(task.run, training.global_step, task.leading_lease)
            _, writing = _timed(lambda: live.builder.write_model(training, task.config, task.run.sweep, location))
    finally:
        live.discard(training)
    return timings.model_copy(update={"building": building, "writing_model": writing}), training.trainer.warnings


def _measure(task: ChunkTask, lease: Lease, training: Training, files: StateFiles) -> Timings:
    args = training.trainer.args
    evaluations = _evaluations(task, training)
    scale = 0.0
    if training.trainer.eval_dataset is not None:
        scale = training.shorten_evaluation(_EVAL_BATCHES * args.per_device_eval_batch_size)
    meter = ThroughputMeter(training, "", files)
    _, first_step = _timed(training.step)
    round_steps = training.trainer.steps_per_round  # Only whole rounds are timed.
    times: list[float] = []
    while not (training.is_over or lease.should_stop() or (_enough(times) and len(times) % round_steps == 0)):
        times.append(_timed(training.step)[1])
    step = sum(times) / len(times) if times else first_step
    _, evaluation = _timed(training.evaluate)
    throughput = meter.throughput()
    _, snapshot = _timed(lambda: training.begin_write(files, task).saved.result())
    return Timings(
        total_steps=training.total_steps,
        step=step,
        evaluations=evaluations(step),
        evaluation=evaluation * scale,
        warming_up=max(0, first_step - step),
        snapshots=snapshot * min(task.chunks, training.total_steps),
        peak_memory=int(throughput["peak_memory"] or 0),
        tokens_per_second=throughput["tokens_per_second"] or 0,
    )


def _enough(times: list[float]) -> bool:
    return len(times) >= _MOST_STEPS or (len(times) >= _FEWEST_STEPS and ranks.on_any(sum(times) >= _SECONDS))


def _evaluations(task: ChunkTask, training: Training) -> Callable[[float], float]:
    """Returns a function from seconds per step to the run's number of evaluations, by the rule that asks for most."""
    state, total, every = training.trainer.state, training.total_steps, evaluations_of(training, task.cadence)
    strategy = training.trainer.args.eval_strategy
    by_trl = total / state.eval_steps if strategy == "steps" else state.num_train_epochs * (strategy == "epoch")

    def count(step_seconds: float) -> float:
        units = {"chunks": min(task.chunks, total), "steps": total, "epochs": state.num_train_epochs}
        units["seconds"] = total * step_seconds
        by_cadence = [amount / size for unit, amount in units.items() if (size := getattr(every, unit, None))]
        return min(total, math.ceil(max(1, by_trl, *by_cadence)))

    return count
