"""The training task: trains one chunk, does at each step what the cadence asks for, and reports the outcome."""

import time
from functools import partial

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import (
    ChunkDone,
    ChunkTask,
    ModelWritten,
    PartialLooks,
    Progress,
    StateSaved,
    Values,
)
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.spec import chunking
from tunefleet_common.spec.looks import partial_name
from tunefleet_common.spec.policies import rung_step
from tunefleet_common.store import Store, layout
from tunefleet_common.system.capacity import require_room
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run import reproduction
from tunefleet_gpuworker.run.cadence import Clock, evaluations_of
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.run.selection import BestSoFar
from tunefleet_gpuworker.run.throughput import ThroughputMeter
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.pins import platform
from tunefleet_gpuworker.state.snapshot_files import StateFiles, StateWrite
from tunefleet_gpuworker.tasks import failures
from tunefleet_gpuworker.tasks.early_notice import EarlyNotice
from tunefleet_gpuworker.tasks.lease import Lease, LeaseLost
from tunefleet_gpuworker.tasks.predictions_file import with_predictions
from tunefleet_gpuworker.trainers.divergence import Diverged

_REPORT_SECONDS = 1
"""The time between progress reports within a chunk. Each report makes Redis sync its file."""


def _rows_due(looks: PartialLooks, training: Training) -> list[int]:
    """The row counts of the looks at this step. In a short run, several looks fall on one step."""
    return [rows for rung, rows in looks.rows.items() if rung_step(rung, training.total_steps) == training.global_step]


class Chunk:
    def __init__(
        self,
        task: ChunkTask,
        lease: Lease,
        live: LiveRuns,
        files: StateFiles,
        store: Store,
        worker: str,
        notice: EarlyNotice,
    ) -> None:
        self._task, self._lease, self._live = task, lease, live
        self._files, self._store, self._worker = files, store, worker
        self._reported_at = time.monotonic()
        self._meter: ThroughputMeter | None = None
        self._write: StateWrite | None = None
        self._best, self._notice = BestSoFar(task), notice

    def run(self) -> tuple[ChunkDone, StateWrite | None]:
        """Returns the report, still without its state, and the snapshot's write, which is None if no step was taken."""
        task = self._task
        if task.unsaved_state and not self._live.is_parked(task):
            # The run has been evicted, so it goes on only once its unsaved state is committed.
            return ChunkDone(lease=task.lease), None
        training = self._live.take(task)
        try:
            with failures.noting_sizes(training.trainer, task.config):
                done = self._wind_up(training) if task.only_model else self._run_unless_diverged(training)
        except BaseException:
            self._live.discard(training)
            raise
        finally:
            self._notice.close(training)
        if self._meter:
            done = done.model_copy(update={"peak_memory": self._meter.own_gpu_peak(self._live.parked_bytes())})
        self._live.put_back(task, training, None if task.only_model or done.model else self._state_id())
        return done, self._write

    def _state_id(self) -> str | None:
        """The id of the run's latest state."""
        if self._write:
            return self._write.id
        return self._task.unsaved_state or (self._task.state.id if self._task.state else None)

    def _wind_up(self, training: Training) -> ChunkDone:
        """Writes and scores the model of a run that was stopped. The model is kept even if the evaluation fails."""
        self._write_model(training)
        if not self._task.is_evaluated:
            self._repeat_partial_scores(training)
            training.evaluate_late()
        self._report(training)
        return ChunkDone(lease=self._task.lease)

    def _repeat_partial_scores(self, training: Training) -> None:
        """The row of a late evaluation replaces its step's row, which must not lose the scores of a look."""
        if (looks := self._task.partial_looks) and (state := self._task.state):
            names = [partial_name(looks.metric, rows) for rows in _rows_due(looks, training)]
            training.record({name: state.logged.metrics[name] for name in names if name in state.logged.metrics})

    def _run_unless_diverged(self, training: Training) -> ChunkDone:
        try:
            try:
                return self._run(training)
            except Exception as error:
                if failures.cause_of(error) == "exception":  # Weights that are not finite can make any code raise.
                    with ranks.using(None):  # The other ranks may be anywhere.
                        training.require_finite()
                raise
        except Diverged:
            training.void_filtered_losses()
            self._report(training)
            raise

    def _run(self, training: Training) -> ChunkDone:
        task, total = self._task, training.total_steps
        if training.is_over or training.global_step >= total:
            raise InputError(f"The run is at step {training.global_step} already, and its arguments end it at {total}.")
        rungs = {rung_step(share, total) for share in task.rungs}
        end = min(
            chunking.chunk_end(training.global_step, total, task.chunks),
            *(s for s in (*rungs, total) if s > training.global_step),
        )
        if end == total:  # A full disk should show before the chunk is trained, and not after.
            require_room(self._store.workspace, training.model_bytes)
        if training.global_step == 0 and task.baseline is None:
            training.evaluate()
        elif training.global_step == 0:
            training.record(task.baseline or {})
        if training.is_new:  # The build has taken a while, and may have turned up warnings.
            self._report(training)
            if task.only_length or self._lease.should_stop():
                return ChunkDone(lease=task.lease)
        meter = self._meter = ThroughputMeter(training, self._worker, self._files)
        checkpoint_due = self._train(training, meter, end, rungs)
        means: Values = training.take_means() if training.global_step == end or training.is_over else {}
        self._save(training)
        model = best_model = None
        if training.is_over:
            training.finish()
            training.evaluate()
            model = self._write_model(training, is_reported_later=True, rotating=self._trl_saves(training))
            best_model = model if self._best.note_step(training) else None
        self._report(training, best_model)
        span = meter.span().model_copy(update={"group": [member.name for member in task.group]})
        return ChunkDone(lease=task.lease, span=span, means=means, checkpoint_due=checkpoint_due, model=model)

    def _train(self, training: Training, meter: ThroughputMeter, end: int, rungs: set[int]) -> bool:
        """Takes steps until `end`, or until told to stop. Returns whether a checkpoint of the last step is due."""
        cadence, clock = self._task.cadence, Clock(training, self._task.chunks)
        evaluate = evaluations_of(training, cadence)
        while True:
            if training.global_step + 1 == end < training.total_steps and end not in rungs:
                self._notice.before_last_step(training)
            training.step()
            clock.note_step()
            meter.note_step()
            training.require_finite_losses()
            if self._write and self._write.saved.done():
                self._write.saved.result()  # Raises if the previous snapshot could not be written.
            if training.is_over:
                return True
            if clock.is_due("evaluate", evaluate):
                training.require_finite()
                training.evaluate()
            if training.global_step in rungs:
                self._evaluate_at_rung(training)
            model = None
            is_kept = clock.is_due("model", cadence.model) or reproduction.is_at_the_step(self._task.config, training)
            if is_kept or self._trl_saves(training):
                model = self._write_model(training, rotating=not is_kept)
            if self._best.note_step(training):
                self._report(training, best_model=model or self._write_model(training, is_reported_later=True))
            checkpoint_due = clock.is_due("checkpoint", cadence.checkpoint)
            awaits_verdict = self._task.judged_at_evaluations and training.evaluated_at == training.global_step
            if training.global_step >= end or awaits_verdict or self._lease.should_stop():
                return checkpoint_due
            # History must never lag the state that a run resumes from, so rows are reported before the snapshot.
            if checkpoint_due or time.monotonic() - self._reported_at >= _REPORT_SECONDS:
                self._report(training)
            if checkpoint_due:
                write = self._save(training)
                if self._lease.is_leading:
                    self._lease.reporter.send_later(partial(self._state_saved, write))

    def _evaluate_at_rung(self, training: Training) -> None:
        training.require_finite()
        if looks := self._task.partial_looks:
            for rows in _rows_due(looks, training):
                training.evaluate_partly(looks.metric, rows)
        else:
            training.evaluate()

    def _trl_saves(self, training: Training) -> bool:
        """Whether TRL would save at this step. Its default of every 500 steps counts only if the spec asks to save."""
        asks_for_saves = not {"save_strategy", "save_steps"}.isdisjoint(self._task.config.args)
        return training.trl_saved_at == training.global_step and asks_for_saves

    def _write_model(self, training: Training, is_reported_later: bool = False, rotating: bool = False) -> str:
        task = self._task
        self._require_sound(training)
        location = layout.model(task.run, training.global_step, task.leading_lease)
        require_room(self._store.workspace, training.model_bytes)
        self._live.builder.write_model(training, task.config, task.run.sweep, location)
        if self._lease.is_leading and not self._lease.keeps(self._store, location):
            raise LeaseLost
        limit = task.config.args.get("save_total_limit") or 0
        keep = limit if rotating and limit > 0 else None
        if keep or not is_reported_later:
            self._lease.report(ModelWritten(lease=task.lease, step=training.global_step, location=location, keep=keep))
        return location

    def _require_sound(self, training: Training) -> None:
        self._live.builder.require_pinned_files(self._task.config)
        training.require_finite()

    def _save(self, training: Training) -> StateWrite:
        self._require_sound(training)
        self._write = training.begin_write(self._files, self._task)
        return self._write

    def _state_saved(self, write: StateWrite) -> StateSaved | None:
        """Runs on the reporter's thread. The training loop raises the error of a write that has failed."""
        if write.saved.exception() or not self._lease.keeps_state(self._store, saved := write.saved.result()):
            return None
        return StateSaved(lease=self._task.lease, state=saved)

    def _report(self, training: Training, best_model: str | None = None) -> None:
        self._reported_at = time.monotonic()
        meter = self._meter
        rows = training.take_rows()
        throughput = meter.throughput() if meter else {}
        progress = Progress(
            lease=self._task.lease,
            step=training.global_step,
            total_steps=training.total_steps,
            seconds_per_step=meter.seconds_per_step() if meter else None,
            throughput=throughput,
            rows=[*rows[:-1], *(row.model_copy(update={"throughput": throughput}) for row in rows[-1:])],
            warnings=training.take_warnings(),
            platform=platform() if training.is_new else None,
            best_model=best_model,
            evaluation_seconds=training.evaluation_seconds,
        )
        training.is_new = False
        predictions = training.take_predictions()
        if self._lease.is_leading:
            self._lease.reporter.send_later(partial(self._with_predictions, progress, predictions))

    def _with_predictions(self, progress: Progress, predictions: Predictions | None) -> Progress:
        """Runs on the reporter's thread."""
        progress = with_predictions(progress, predictions, self._task, self._store)
        if progress.predictions:
            self._lease.keeps(self._store, progress.predictions)
        return progress
