"""Says at which steps something is due. Only a cadence in seconds depends on how fast the run goes."""

import math

from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import Cadence, Every
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run.training import Training


def evaluations_of(training: Training, cadence: Cadence) -> Every | None:
    """How often the fleet evaluates the run: by default after each chunk, unless TRL's own evaluation is on."""
    if cadence.evaluate == Every():
        return None if training.evaluates_itself else Every(chunks=1)
    return cadence.evaluate


class Clock:
    def __init__(self, training: Training, chunks: int) -> None:
        self._training, self._chunks = training, chunks
        self._before = self._now = self._counts()

    def _counts(self) -> dict[str, float]:
        step, total = self._training.global_step, self._training.total_steps
        chunks = chunking.chunks_done(step, total, self._chunks)
        return {"chunks": chunks, "steps": step, "epochs": self._training.trainer.state.epoch or 0}

    def note_step(self) -> None:
        self._before, self._now = self._now, self._counts()

    def is_due(self, what: str, every: Every | None) -> bool:
        """Whether the last step reached or passed a multiple of `every`, or its seconds of training have elapsed."""
        if every is None:
            return False
        seconds, last_times = self._training.trainer.seconds_trained, self._training.last_times
        due = every.seconds is not None and ranks.on_any(seconds - last_times.get(what, 0) >= every.seconds)
        for unit in self._now:
            if size := getattr(every, unit):
                due |= math.floor(self._now[unit] / size + 1e-9) > math.floor(self._before[unit] / size + 1e-9)
        if due:
            last_times[what] = seconds
        return due
