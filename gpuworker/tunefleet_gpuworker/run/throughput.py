"""Measures one chunk: where its time goes, how fast it trains, and the most memory that it takes."""

import contextlib
import re
import time
from pathlib import Path

import torch

from tunefleet_common.protocol.messages import ChunkSpan, Values
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.snapshot_files import StateFiles


def _reset_peak() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        # Some sandboxes forbid the reset. The peak then covers the process's whole life.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _peak(mapped_snapshots: int) -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    peak = re.search(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
    return max(0, (int(peak[1]) << 10) - mapped_snapshots) if peak else 0


class ThroughputMeter:
    def __init__(self, training: Training, worker: str, files: StateFiles) -> None:
        self._files, self._mapped = files, files.mapped_bytes
        self._training, self._worker = training, worker
        self._step, self._tokens = training.global_step, training.tokens
        self._trained, self._evaluated = training.seconds_trained, training.seconds_evaluated
        _reset_peak()
        self._began = self._stepped_at = time.time()

    def note_step(self) -> None:
        self._stepped_at = time.time()

    def seconds_per_step(self) -> float:
        """The wall time per step, including all else that the chunk does."""
        return (time.time() - self._began) / max(1, self._training.global_step - self._step)

    def throughput(self) -> Values:
        training = self._training
        speed = (training.tokens - self._tokens) / (training.seconds_trained - self._trained)
        return {
            "tokens_per_second": speed,
            "tflops_per_second": speed * training.flops_per_token / 1e12,
            "peak_memory": _peak(max(self._mapped, self._files.mapped_bytes)),
            "seconds_left": self.seconds_per_step() * (training.total_steps - training.global_step),
        }

    def own_gpu_peak(self, parked_bytes: int) -> int | None:
        """The most that the process has taken from its GPU during the chunk, without the other runs that it holds."""
        return max(0, torch.cuda.max_memory_reserved() - parked_bytes) if torch.cuda.is_initialized() else None

    def span(self) -> ChunkSpan:
        return ChunkSpan(
            worker=self._worker,
            from_step=self._step,
            to_step=self._training.global_step,
            first_step_at=self._began,
            last_step_at=self._stepped_at,
            ended_at=time.time(),
            step_seconds=self._training.seconds_trained - self._trained,
            eval_seconds=self._training.seconds_evaluated - self._evaluated,
        )
