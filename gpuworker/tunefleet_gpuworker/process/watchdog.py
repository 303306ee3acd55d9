"""Watches a task from outside its process: that it makes progress, and that its log keeps to the limit."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from tunefleet_common.limits import MAX_LOG_BYTES
from tunefleet_common.system.capacity import shown
from tunefleet_gpuworker.process import progress_signal

STACK_SIGNAL = signal.SIGRTMIN
"""Makes the training process print its stack, even from within native code."""
_BYTES_OF_PROGRESS = 1 << 20


def shorten(log: Path) -> None:
    """Cuts out the middle of the log. Works in place, since the writer has the file open for appending."""
    keep = MAX_LOG_BYTES // 16
    with log.open("r+b") as file:
        file.seek(-keep, os.SEEK_END)
        end = file.read(2 * keep)
        file.truncate(keep)
    with log.open("ab") as file:
        file.write(f"\n[The log passed its limit of {shown(MAX_LOG_BYTES)}, so lines are cut here.]\n".encode() + end)


def _last_download() -> float:
    """When the Hugging Face cache last got data. Workers that need a file wait for the worker that downloads it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return max((path.stat().st_mtime for path in Path(HF_HUB_CACHE).glob("*/blobs/*.incomplete")), default=0)


class Watchdog:
    """Detects a stalled task.

    Progress is any of: a `progress_signal` beat, which each pass through the model gives; data read; or data written
    other than to the log.
    """

    def __init__(self, process: psutil.Process, log: Path, stall_seconds: float) -> None:
        self._process, self._log, self._stall_seconds = process, log, stall_seconds
        self._last_beat, self._written, self._log_size = b"", 0, 0
        self._checked_at, self._quiet_seconds = time.monotonic(), 0.0

    def forgive(self) -> None:
        self._quiet_seconds = 0

    def is_stalled(self) -> bool:
        """Call this several times a second. Time in which the watching process did not run is not counted."""
        now = time.monotonic()
        self._quiet_seconds += min(now - self._checked_at, 1)
        self._checked_at = now
        with contextlib.suppress(OSError, psutil.Error):
            self._look()
        return self._quiet_seconds > self._stall_seconds

    def _bytes_moved(self) -> int:
        """The bytes written and read. Reads count only if they reach a disk, as when a large model is loaded."""
        counters = self._process.io_counters()
        return counters.write_chars + counters.read_bytes

    def _look(self) -> None:
        if self._last_beat != (beat := progress_signal.last_beat()):
            self._last_beat = beat
            self.forgive()
        written, size = self._bytes_moved(), self._log.stat().st_size
        self._written += size - self._log_size
        self._log_size = size
        if size > MAX_LOG_BYTES:
            shorten(self._log)
            self._written, self._log_size = self._bytes_moved(), self._log.stat().st_size
        elif not self._quiet_seconds or written - self._written > _BYTES_OF_PROGRESS:
            self._written = written
            self.forgive()
        if self._quiet_seconds > self._stall_seconds and time.time() - _last_download() < self._stall_seconds:
            self.forgive()

    def kill(self) -> str:
        """Kills the process after dumping its stack to the log, and returns the message for the user."""
        message = (
            f"The run made no progress for {self._stall_seconds:g} s, and was killed. Its log shows where it hung. "
            "If it needs that long, raise TUNEFLEET_STALL_SECONDS."
        )
        with contextlib.suppress(OSError), self._log.open("a") as log:
            print(f"\nNo progress for {self._stall_seconds:g} s, so the process is killed. It was here:", file=log)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(STACK_SIGNAL)
            time.sleep(0.5)
            self._process.kill()
        return message
