"""Notices runs that need more devices than any host of the fleet has, so that a command does not wait for ever."""

import time
from collections.abc import Sequence

from tunefleet_common.errors import FleetError
from tunefleet_common.protocol.views import SweepView, WorkerView

_IDLE_SECONDS = 3
"""How long the whole fleet must have been idle. Between two chunks it is idle for a moment."""


def largest_group(workers: Sequence[WorkerView]) -> int:
    """The most working devices that one host has. A device's slots count once, and a MIG instance is alone."""
    devices_by_host: dict[str, set[str]] = {}
    for worker in workers:
        if worker.pid or not worker.set_aside:
            host = worker.name if "MIG" in worker.device else worker.name.rpartition(".")[0]
            devices_by_host.setdefault(host, set()).add(worker.device_id or worker.name)
    return max(map(len, devices_by_host.values()), default=0)


def group_size(sweep: SweepView) -> int:
    """The most devices that one of the sweep's runs takes."""
    return max((run.devices for run in sweep.runs), default=1)


def awaits_a_group(sweeps: Sequence[SweepView]) -> bool:
    return any(run.state == "waiting" and run.devices > 1 for sweep in sweeps for run in sweep.runs)


class RoomWatch:
    """Raises once the fleet has trained all that it can, and a run that it cannot hold still waits."""

    def __init__(self) -> None:
        self._busy_at = time.monotonic()

    def look(self, sweeps: Sequence[SweepView], workers: Sequence[WorkerView]) -> None:
        room = largest_group(workers)
        waiting = [(sweep, run) for sweep in sweeps for run in sweep.runs if run.state == "waiting"]
        too_large = [(sweep, run) for sweep, run in waiting if run.devices > room > 0]
        is_starting = any(not worker.pid and not worker.set_aside for worker in workers)
        has_other_work = len(too_large) < len(waiting) and is_starting
        if not too_large or has_other_work or any(worker.run for worker in workers):
            self._busy_at = time.monotonic()
        elif time.monotonic() - self._busy_at > _IDLE_SECONDS:
            sweep, run = max(too_large, key=lambda pair: pair[1].devices)
            raise _lack_of_room(f"Run {run.id} of {sweep.name}", run.devices, room, "Lower devices_per_run, or start")


def require_room(what: str, devices: int, workers: Sequence[WorkerView]) -> None:
    """Raises if the fleet has workers, and no host of theirs has `devices` devices."""
    if devices > (room := largest_group(workers)) > 0:
        raise _lack_of_room(what, devices, room, "Start")


def _lack_of_room(what: str, devices: int, room: int, advice: str) -> FleetError:
    return FleetError(
        f"{what} needs {devices} devices on one host, and the fleet has no more than {room}. {advice} a fleet on more "
        "devices, with --workers or --gpus."
    )
