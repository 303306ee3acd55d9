"""Drives a run in this process: TRL's own `train()` runs on a greenlet, one step at a time."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from greenlet import getcurrent
from transformers import TrainerCallback

from tunefleet_common.protocol.messages import ChunkTask, Row, Sample, Values
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.spec.looks import partial_name
from tunefleet_gpuworker.models.shared_models import storages
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.process.process_state import ProcessState
from tunefleet_gpuworker.run import partial_scores
from tunefleet_gpuworker.run.evaluation import evaluate_in_isolation
from tunefleet_gpuworker.run.pausable import pausable
from tunefleet_gpuworker.run.scoring import Scorer
from tunefleet_gpuworker.state import shards, snapshot_parts, trained_weights
from tunefleet_gpuworker.state.device_copy import may_read_in_background
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.snapshot_files import StateFiles, StateWrite
from tunefleet_gpuworker.state.training_state import ConfigKeys, TrainingState
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.divergence import Diverged


class _BeforeUpdate(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._action()


class Training:
    """Between calls, the loop stands at a step boundary. A parked run must be unparked before any other call.

    On several devices, every rank must make the same calls, but for those that only report.

    With `only_updates_write`, nothing but the optimizer's step changes the weights and the moments. The next forward
    and backward passes then run while a snapshot is still being copied. Otherwise the whole step waits for the copy.
    """

    def __init__(
        self,
        trainer: FleetTrainer,
        saved: TrainingState | None,
        pins: Pins,
        scorer: Scorer,
        config_keys: ConfigKeys,
        only_updates_write: bool,
    ) -> None:
        self._config_keys, self._only_updates_write = config_keys, only_updates_write
        self.is_new = True
        self.seconds_evaluated = 0.0
        self.evaluation_seconds: float | None = None
        """How long the fleet's last evaluation on all rows took."""
        self.ending_seconds: float | None = None
        """How long the run's latest chunk in this process took from the start of its last step."""
        self.evaluated_at: int | None = None
        self.last_times: dict[str, float] = saved.last_times if saved else {}
        self.trainer, self.pins, self._scorer = trainer, pins, scorer
        self._predictions: Predictions | None = None
        self._warnings_on_model: list[str] = []
        self._samples: dict[int, list[Sample]] = {}
        self._process_state: ProcessState | None = None
        self._pending: dict[int, dict[str, Any]] = {}
        self._logs_seen = len(saved.loop.progress.log_history) if saved else 0
        self._write: StateWrite | None = None
        trainer.prepare(getcurrent().switch, saved)
        trainer.tally = saved.tally if saved else {}
        trainer.loss_watch.overflowed_steps = saved.overflowed_steps if saved else []
        if only_updates_write:
            trainer.add_callback(_BeforeUpdate(self._wait_within_step))
        self._loop = pausable(trainer.train)
        self._loop.switch()
        trainer.reshard()
        self._weights_checked_at = self.global_step
        self._collect_logs()

    @property
    def global_step(self) -> int:
        return self.trainer.state.global_step

    @property
    def total_steps(self) -> int:
        return self.trainer.state.max_steps

    @property
    def is_over(self) -> bool:
        """Whether the last step has been taken. A callback may end training early."""
        return self.trainer.is_over

    @property
    def evaluates_itself(self) -> bool:
        return self.trainer.args.eval_strategy != "no"

    @property
    def trl_saved_at(self) -> int | None:
        """The last step at which TRL would have saved."""
        return self.trainer.saved_at

    @property
    def seconds_trained(self) -> float:
        return self.trainer.seconds_trained

    @property
    def tokens(self) -> int:
        return self.trainer.tokens_trained

    @property
    def model_bytes(self) -> int:
        """The approximate size of the exported model."""
        return sum(parameter.nbytes for parameter in self.trainer.trained_weights.parameters.values())

    @cached_property
    def flops_per_token(self) -> int:
        return trained_weights.flops_per_token(self.trainer.model)

    def require_finite_losses(self) -> None:
        """Raises Diverged if a loss was not finite. Does not wait for the GPU, so it may notice a step late."""
        self.trainer.tally_losses(wait=False)
        self.trainer.loss_watch.agree_with_other_ranks()
        if problem := self.trainer.loss_watch.problem:
            raise Diverged(problem)

    def require_finite(self) -> None:
        """Waits for the device, and checks the losses and the weights. Call this before scoring or writing anything."""
        self._wait_unless_only_updates_write()  # To write a model, a schedule-free optimizer swaps the weights.
        self.trainer.tally_losses(wait=True)
        self.require_finite_losses()
        if self._weights_checked_at != self.global_step and ranks.on_any(not self.trainer.trained_weights.is_finite()):
            raise Diverged(f"its weights were not finite at step {self.global_step}")
        self._weights_checked_at = self.global_step

    def step(self) -> None:
        """Trains one optimizer step: lets TRL's loop run until its next pause."""
        self._wait_unless_only_updates_write()
        began = time.monotonic()
        self._loop.switch()
        self.trainer.reshard()
        self.trainer.seconds_trained += time.monotonic() - began
        self._collect_logs()

    def finish(self) -> None:
        """Lets `train()` log its summary and return."""
        self.step()

    def evaluate(self) -> None:
        """Evaluates, unless there is no eval data or TRL has done so at this step."""
        if self.trainer.eval_dataset is not None and "eval_loss" not in self._pending.get(self.global_step, {}):
            self._wait_unless_only_updates_write()
            began = time.monotonic()
            self.record(evaluate_in_isolation(self.trainer))
            self.seconds_evaluated += time.monotonic() - began
            self._score()
            self.evaluation_seconds = time.monotonic() - began

    def evaluate_partly(self, metric: str, count: int) -> None:
        """Records `metric` on `count` of the eval rows. Where that is not possible, evaluates on all rows."""
        if (rows := partial_scores.chosen_rows(self.trainer, count)) is None:
            self.evaluate()
            return
        self._wait_unless_only_updates_write()
        began = time.monotonic()
        with partial_scores.only_on(self.trainer, rows):
            values = evaluate_in_isolation(self.trainer)
            values |= self._scorer.on_some_rows(self.trainer, rows, metric)
        self.record({partial_name(metric, count): values.get(metric)})
        self.seconds_evaluated += time.monotonic() - began

    def evaluate_late(self) -> None:
        """Evaluates at a step that has been reported.

        The new row replaces the old row, so it repeats the step's logs.
        """
        if self.trainer.eval_dataset is None:
            return
        for log in [log for log in self.trainer.state.log_history if log["step"] == self.global_step]:
            self.record({name: value for name, value in log.items() if name != "step" and not name.startswith("eval_")})
        self.evaluate()

    def void_filtered_losses(self) -> None:
        """Blanks the losses since the divergence. Transformers logs a non-finite loss as the mean so far, often 0."""
        first = self.trainer.loss_watch.diverged_at
        for step, values in self._pending.items():
            if first is not None and step >= first and "loss" in values:
                values["loss"] = None

    def shorten_evaluation(self, most: int) -> float:
        """Turns TRL's evaluation off, and keeps only the first `most` eval rows. Returns the old size over the new."""
        trainer, rows = self.trainer, self.trainer.eval_dataset
        trainer.args.eval_strategy, trainer.eval_dataset = "no", rows.take(min(most, len(rows)))
        self._scorer.keep_first(len(trainer.eval_dataset))
        return len(rows) / len(trainer.eval_dataset)

    def _score(self) -> None:
        """Called after each evaluation, whether TRL's or the fleet's."""
        self.evaluated_at, began = self.global_step, time.monotonic()
        scores = self._scorer(self.trainer)
        self.seconds_evaluated += time.monotonic() - began
        self._samples[self.global_step], self._predictions = scores.samples, scores.predictions
        self._warnings_on_model = scores.warnings
        self.record(scores.values)

    def record(self, values: dict[str, Any], step: int | None = None) -> None:
        self._pending.setdefault(self.global_step if step is None else step, {}).update(values)

    def _collect_logs(self) -> None:
        logs = self.trainer.state.log_history[self._logs_seen :]
        self._logs_seen += len(logs)
        for log in logs:
            self.record({name: value for name, value in log.items() if name != "step"}, log["step"])
        if any("eval_loss" in log for log in logs):
            self._score()

    def take_rows(self) -> list[Row]:
        """What has been logged since the last call, one row per step."""
        pending, self._pending = self._pending, {}
        return [
            Row(step=step, at=time.time(), values=numbers(values), samples=self._samples.pop(step, []))
            for step, values in pending.items()
        ]

    def unreported_values(self) -> Values:
        """What has been logged at this step, and is still to be reported."""
        return numbers(self._pending.get(self.global_step, {}))

    def take_predictions(self) -> Predictions | None:
        """Each row's result of the last evaluation, if there has been one since the last call."""
        predictions, self._predictions = self._predictions, None
        return predictions

    def take_warnings(self) -> list[str]:
        warnings, self.trainer.warnings = self.trainer.warnings, []
        if self.is_over and self.evaluated_at == self.global_step:  # Early in a run, a poor model is no news.
            warnings, self._warnings_on_model = warnings + self._warnings_on_model, []
        return warnings

    def take_means(self) -> Values:
        """The training values' means since the last call, whatever the logging interval."""
        self.trainer.tally_losses(wait=True)
        tally, self.trainer.tally = self.trainer.tally, {}
        sums = [of_rank["loss"] for of_rank in ranks.gather(tally) if "loss" in of_rank]  # TRL gathers its own values.
        if sums:
            tally["loss"] = (sum(total for total, _ in sums), sum(count for _, count in sums))
        return numbers({name: total / count for name, (total, count) in tally.items() if count})

    def capture(self) -> TrainingState:
        trainer = self.trainer
        trainer.tally_losses(wait=True)
        self.pins = self.pins.with_loaded_kernels()
        return TrainingState(
            weights=trainer.trained_weights.weights(),
            loop=trainer.capture(),
            pins=self.pins,
            config_keys=self._config_keys,
            tally=trainer.tally,
            last_times=self.last_times,
            overflowed_steps=trainer.loss_watch.overflowed_steps,
            sharded_weights=[
                name for name, each in trainer.trained_weights.parameters.items() if shards.is_sharded(each)
            ],
        )

    def begin_write(self, files: StateFiles, task: ChunkTask) -> StateWrite:
        """On several devices the write has ended on return, so that a group is never in two tasks at once."""
        if ranks.count() > 1:
            part = snapshot_parts.own_part(self.capture(), task.config.is_sharded, not self._only_updates_write)
            return files.write_together(task, self.global_step, part)
        updated = set(map(id, self.trainer.trained_weights.updated_tensors()))

        def stays(tensor: torch.Tensor) -> bool:
            is_unchanged = id(tensor) in updated or not self._only_updates_write
            return is_unchanged and may_read_in_background(tensor)

        self._write = files.begin_write(task, self.global_step, self.capture(), stays)
        return self._write

    def _wait_for_copy(self) -> None:
        if write := self._write:
            write.copied.wait()
            self._write = None

    def _wait_unless_only_updates_write(self) -> None:
        if not self._only_updates_write:
            self._wait_for_copy()

    def _wait_within_step(self) -> None:
        if self._write:
            began = time.monotonic()
            self._wait_for_copy()
            self.trainer.seconds_trained -= time.monotonic() - began

    def storages(self) -> dict[int, int]:
        return storages(self.trainer.trained_weights.tensors())

    @property
    def bucket_bytes(self) -> int:
        """The memory in which DDP sums gradients."""
        return self.trainer.gradient_buckets.nbytes

    def park(self) -> None:
        self._process_state = ProcessState.capture()

    def unpark(self) -> None:
        assert self._process_state is not None
        self._process_state.install()

    def close(self) -> None:
        """Unwinds the loop, which ends its loader's processes. Callbacks get no event."""
        self._wait_for_copy()
        self._loop.throw()
        self.trainer.end_helpers()
        self.trainer.trained_weights.optimizer.free_paged_moments()


def numbers(values: dict[str, Any]) -> Values:
    return {name: _finite(value) for name, value in values.items() if value is None or isinstance(value, Real)}


def _finite(value: Any) -> int | float | None:
    if value is None or not math.isfinite(value):
        return None
    return value if type(value) is int else float(value)
