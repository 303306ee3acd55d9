"""Asks for the next task shortly before a chunk ends, so that the task is in the worker's queue when it does."""

import threading
import time
from collections.abc import Callable

from tunefleet_common.protocol.messages import ChunkTask, Holdings, StepsDone
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.snapshot_files import state_id_of
from tunefleet_gpuworker.tasks.lease import Lease

_LEAD_SECONDS = 0.25
"""Far more than the controller needs to answer. Any earlier, the next run would be kept from other workers."""


class EarlyNotice:
    def __init__(self, task: ChunkTask, lease: Lease, holdings: Callable[[], Holdings]) -> None:
        self._task, self._lease, self._holdings = task, lease, holdings
        self._timer: threading.Timer | None = None
        self._last_step_began: float | None = None

    def before_last_step(self, training: Training) -> None:
        """The step, with its evaluation, is expected to take as long as at the end of the run's previous chunk."""
        self._last_step_began = time.monotonic()
        if training.ending_seconds is None or not self._task.may_report_early:
            return
        step, held = training.global_step + 1, self._holdings()
        state_id = state_id_of(self._task, step)
        held = held.model_copy(update={"live": [*held.live, (self._task.run, state_id)]})
        report = StepsDone(lease=self._task.lease, step=step, state_id=state_id, holdings=held, is_early=True)
        self._timer = threading.Timer(training.ending_seconds - _LEAD_SECONDS, self._lease.report, [report])
        self._timer.start()

    def close(self, training: Training) -> None:
        """After this, the notice has been queued or never will be."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._last_step_began is not None:
            training.ending_seconds = time.monotonic() - self._last_step_began
