"""A run in this process: TRL's own `train()`, on a greenlet, moved on one step at a time."""

import math
import time
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from greenlet import getcurrent

from tunefleet_common.messages import Row, Sample, Values
from tunefleet_gpuworker import learned
from tunefleet_gpuworker.coroutine import pausable
from tunefleet_gpuworker.evaluation import aside, evaluate_aside
from tunefleet_gpuworker.generation import Scorer
from tunefleet_gpuworker.models import storages
from tunefleet_gpuworker.process_state import ProcessState
from tunefleet_gpuworker.snapshot import State


@dataclass(frozen=True)
class Pins:
    """What a run takes from its first device and keeps on every other, because it changes the results."""

    dtype: str
    bf16: bool
    threads: int


class Training:
    """Between calls the loop stands at a step boundary. Only one that is not parked may be called."""

    def __init__(
        self, trainer: Any, saved: State | None, pins: Pins, scorer: Scorer | None, identity: dict[str, str]
    ) -> None:
        self._identity = identity
        self.is_new, self.seconds_evaluated = True, 0.0
        self.evaluated_at: int | None = None
        self.last_times: dict[str, float] = saved.rest["last_times"] if saved else {}
        """When each thing on the cadence was last due, in seconds of training."""
        self.trainer, self.pins, self._scorer = trainer, pins, scorer
        self._samples: dict[int, list[Sample]] = {}
        self._process_state: ProcessState | None = None
        self._pending: dict[int, dict[str, Any]] = {}
        self._logs_seen = len(saved.rest["progress"]["log_history"]) if saved else 0
        trainer.prepare(getcurrent().switch, saved)
        trainer.tally = saved.rest["tally"] if saved else {}
        self._loop = pausable(trainer.train)
        self._loop.switch()
        self._collect_logs()

    @property
    def step(self) -> int:
        return self.trainer.state.global_step

    @property
    def total_steps(self) -> int:
        return self.trainer.state.max_steps

    @property
    def over(self) -> bool:
        """Whether the last step has been taken. A callback may make that one come early."""
        return self.trainer.over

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
        return self.trainer.tokens_trained()

    @property
    def model_bytes(self) -> int:
        """About the size of its exported model."""
        return sum(parameter.nbytes for parameter in self.trainer.learned.parameters.values())

    @cached_property
    def flops_per_token(self) -> int:
        return learned.flops_per_token(self.trainer.model)

    def divergence(self) -> str | None:
        """This looks at each batch's own loss, which `logging_nan_inf_filter` hides from the logs."""
        if not self.trainer.losses_finite:
            return "its loss was not finite"
        return None if self.trainer.learned.is_finite() else "its weights were not finite"

    def advance(self) -> None:
        began = time.monotonic()
        self._loop.switch()
        self.trainer.seconds_trained += time.monotonic() - began
        self._collect_logs()

    def finish(self) -> None:
        """Lets `train()` log its summary and return."""
        self.advance()

    def evaluate(self) -> None:
        """Evaluates, unless there is no eval data or TRL has done so at this step."""
        if self.trainer.eval_dataset is not None and "eval_loss" not in self._pending.get(self.step, {}):
            began = time.monotonic()
            self.record(evaluate_aside(self.trainer))
            self.seconds_evaluated += time.monotonic() - began
            self._score()

    def shorten_evaluation(self, most: int) -> float:
        """From now on only the fleet evaluates, on the first rows. Returns how many times more rows there were."""
        trainer, rows = self.trainer, self.trainer.eval_dataset
        trainer.args.eval_strategy, trainer.eval_dataset = "no", rows.take(min(most, len(rows)))
        if self._scorer:
            self._scorer.keep_first(len(trainer.eval_dataset))
        return len(rows) / len(trainer.eval_dataset)

    def _score(self) -> None:
        """Follows each evaluation, TRL's or the fleet's."""
        self.evaluated_at = self.step
        if self._scorer:
            began = time.monotonic()
            with aside(self.trainer):
                values, self._samples[self.step] = self._scorer(self.trainer)
            self.seconds_evaluated += time.monotonic() - began
            self.record(values)

    def record(self, values: dict[str, Any], step: int | None = None) -> None:
        self._pending.setdefault(self.step if step is None else step, {}).update(values)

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

    def take_means(self) -> Values:
        """The training values' means since the last call, whatever the logging interval."""
        tally, self.trainer.tally = self.trainer.tally, {}
        return numbers({name: total / count for name, (total, count) in tally.items() if count})

    def capture(self) -> State:
        state: State = self.trainer.capture()
        ours = {
            "pins": asdict(self.pins),
            "identity": self._identity,
            "tally": self.trainer.tally,
            "last_times": self.last_times,
        }
        return State(state.weights, state.rest | ours)

    def storages(self) -> dict[int, int]:
        return storages(self.trainer.learned.tensors())

    def park(self) -> None:
        self._process_state = ProcessState.capture()

    def unpark(self) -> None:
        assert self._process_state is not None
        self._process_state.install()

    def close(self) -> None:
        """Unwinds the loop, which ends its loader's processes. Callbacks hear nothing of it."""
        self._loop.throw()
        self.trainer.end_helpers()


def numbers(values: dict[str, Any]) -> Values:
    return {name: _finite(value) for name, value in values.items() if value is None or isinstance(value, Real)}


def _finite(value: Any) -> int | float | None:
    if value is None or not math.isfinite(value):
        return None
    return value if type(value) is int else float(value)
