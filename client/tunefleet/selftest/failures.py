"""Turns a hang or a crash into the reason for one failed check, so that the selftest can go on."""

import time
from collections.abc import Callable
from pathlib import Path

from tunefleet_common.errors import TunefleetError

LIMIT_SECONDS = 300
"""How long a process or a sweep may make no progress."""


class CheckFailed(TunefleetError):
    """A check did not see what it expects. The message goes into the report."""


def wait_until(condition: Callable[[], object], progress: Callable[[], object] = lambda: None) -> bool:
    """Waits for `condition`. Returns False if the value of `progress` first stays the same for LIMIT_SECONDS."""
    seen, seen_at = progress(), time.monotonic()
    while not condition():
        if (latest := progress()) != seen:
            seen, seen_at = latest, time.monotonic()
        if time.monotonic() - seen_at > LIMIT_SECONDS:
            return False
        time.sleep(0.2)
    return True


def last_words(log_file: Path) -> str:
    """Returns the last error in a log, or else the log's last lines."""
    lines = log_file.read_text(errors="replace").strip().splitlines() if log_file.exists() else []
    errors = [line for line in lines if "Error: " in line]
    return " ".join(errors[-1:] or lines[-6:]) or "nothing in its log"


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, TunefleetError) else f"{type(error).__name__}: {error}"
