"""Implements `tunefleet export`."""

from pathlib import Path
from typing import Any

from tunefleet.fleet.connection import Connection
from tunefleet.sweep import Sweep
from tunefleet_common.system.settings import load_settings


def export(name: str, run: int | None, to: Path, **options: Any) -> None:
    """`options` are those of `Run.export`."""
    sweep = Sweep(connection := Connection(load_settings()), name)
    try:
        print((sweep.best() if run is None else sweep.runs[run]).export(to, **options))
    finally:
        connection.end_own_fleet()
