"""The record and the lock file through which clients find the local fleet's daemon."""

import os
from pathlib import Path

from pydantic import BaseModel

from tunefleet_common.spec.strict import digest
from tunefleet_common.system.installation import require_local_fleet


class FleetRecord(BaseModel):
    pid: int
    url: str
    mlflow_url: str | None = None
    flower_url: str | None = None
    devices: list[str]
    slots: int = 1
    """How many workers each device has."""


def record_path(home: Path) -> Path:
    return home / "fleet.json"


def lock_path(home: Path) -> Path:
    """The daemon holds this lock while it lives, so a record that a crash left behind is recognized as stale."""
    return home / "fleet.lock"


def socket_folder(home: Path) -> Path:
    """The folder for Redis's socket. A socket's path must stay under 108 bytes, and the home's path may be longer."""
    return Path("/tmp", f"tunefleet-{os.getuid()}-{digest(str(home))[:10]}")


def daemon_lives(home: Path) -> bool:
    require_local_fleet()
    import fcntl  # The light client imports this module, and Windows has no fcntl.

    try:
        with lock_path(home).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def running_fleet(home: Path) -> FleetRecord | None:
    """Returns the fleet's record, or None if the daemon is down, starting or stopping."""
    require_local_fleet()
    try:
        record = FleetRecord.model_validate_json(record_path(home).read_bytes())
    except FileNotFoundError:
        return None
    return record if daemon_lives(home) else None
