"""Stops a supervisor whose workers have had no task for TUNEFLEET_IDLE_SECONDS, so that a job gives its node back."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from tunefleet_common.errors import InputError

log = logging.getLogger(__name__)


def idle_seconds() -> int:
    """0, the default, stands for no limit."""
    text = os.environ.get("TUNEFLEET_IDLE_SECONDS") or "0"
    if not text.isdecimal():
        raise InputError(f"TUNEFLEET_IDLE_SECONDS={text}: it must be a whole number, 0 or more. Correct or unset it.")
    return int(text)


class BusyMark:
    """A file that a worker keeps making while it has a task, and that its supervisor keeps removing."""

    def __init__(self, shm_root: Path, session: str) -> None:
        self._path = shm_root / f"{session}.busy"

    def set(self) -> None:
        with contextlib.suppress(OSError):  # The folder may have just been wiped.
            self._path.touch()

    def take(self) -> bool:
        try:
            self._path.unlink()
        except OSError:
            return False
        return True


class IdleLimit:
    def __init__(self, seconds: int, marks: list[BusyMark], stopping: threading.Event) -> None:
        self._seconds, self._marks, self._stopping = seconds, marks, stopping
        self._busy_at = time.monotonic()

    def look(self) -> None:
        if not self._seconds:
            return
        taken = [mark.take() for mark in self._marks]
        if any(taken):
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > self._seconds:
            log.info("No worker here has had a task for %d s, so they leave the fleet", self._seconds)
            self._stopping.set()
