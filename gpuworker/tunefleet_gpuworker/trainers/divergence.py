"""Notices a loss or probabilities that are no longer finite, without making a step wait for the device."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from tunefleet_common.errors import TunefleetError
from tunefleet_gpuworker.process import ranks

MOST_OVERFLOWS = 10
"""Under fp16 the scaler skips a step that overflows. After this many such steps in a row, the run has diverged."""
CANNOT_SAMPLE = "its probabilities were not finite"


class Diverged(TunefleetError):
    """The run's loss, weights or probabilities are not finite."""


@contextmanager
def guarded_sampling() -> Iterator[list[torch.Tensor]]:
    """Makes sampling uniform where probabilities are NaN. Yields a list that gets one flag per draw, true for a NaN.

    On CUDA, sampling from NaN trips a device-side assert, which looks like a hardware fault and ends the process.
    Finite probabilities give the same draws as without the guard.
    """
    flags: list[torch.Tensor] = []
    multinomial = torch.multinomial

    def guarded(input: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        is_nan = input.isnan()
        flags.append(is_nan.any())
        return multinomial(input.masked_fill(is_nan, 1), *arguments, **keywords)

    with mock.patch("torch.multinomial", guarded):
        yield flags


@dataclass(frozen=True)
class _Reading:
    """A number on its way from the device to the host."""

    step: int
    value: torch.Tensor
    arrived: torch.cuda.Event | None
    weight: float | None
    """A loss's share of its step. None for a flag from `guarded_sampling`."""

    @classmethod
    def of(cls, step: int, tensor: torch.Tensor, weight: float | None) -> "_Reading":
        value = tensor.to("cpu", non_blocking=True)
        return cls(step, value, torch.cuda.current_stream().record_event() if tensor.is_cuda else None, weight)


class LossWatch:
    """Checks each batch's own loss, which `logging_nan_inf_filter` hides from the logs."""

    def __init__(self, has_scaler: bool) -> None:
        self.problem: str | None = None
        self.diverged_at: int | None = None
        self.overflowed_steps: list[int] = []
        """The latest unbroken series of steps with a loss that was not finite."""
        self._has_scaler = has_scaler
        self._readings: deque[_Reading] = deque()

    def note_loss(self, step: int, loss: torch.Tensor, weight: float) -> None:
        self._readings.append(_Reading.of(step, loss, weight))

    def note_sampling(self, step: int, flags: list[torch.Tensor]) -> None:
        if flags:
            self._readings.append(_Reading.of(step, torch.stack(flags).any(), None))

    def take_losses(self, wait: bool) -> Iterator[tuple[float, float]]:
        """The finite losses with their weights: all with `wait`, and otherwise those that have reached the host."""
        while self._readings:
            if arrived := self._readings[0].arrived:
                if not (wait or arrived.query()):
                    return
                arrived.synchronize()
            reading = self._readings.popleft()
            value = reading.value.item()
            if reading.weight is None:
                if value:
                    self._diverge(CANNOT_SAMPLE, reading.step)
            elif math.isfinite(value):
                yield value, reading.weight
            else:
                self._note_overflow(reading.step)

    def agree_with_other_ranks(self) -> None:
        """Call this on every rank. Afterwards all have the earliest problem that any of them has met."""
        if ranks.on_any(self.problem is not None):
            found = ranks.gather((self.diverged_at, self.problem))
            self.diverged_at, self.problem = min(each for each in found if each[1] is not None)

    def _note_overflow(self, step: int) -> None:
        if step - 1 not in self.overflowed_steps and step not in self.overflowed_steps:
            self.overflowed_steps = []
        self.overflowed_steps = sorted({*self.overflowed_steps, step})
        if not self._has_scaler:
            self._diverge("its loss was not finite", step)
        elif len(self.overflowed_steps) >= MOST_OVERFLOWS:
            self._diverge(f"its loss had overflowed fp16 for {MOST_OVERFLOWS} steps in a row", step)

    def _diverge(self, how: str, step: int) -> None:
        if self.problem is None:
            self.problem, self.diverged_at = f"{how} at step {step}", step
