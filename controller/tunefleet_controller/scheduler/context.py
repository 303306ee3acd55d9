"""What the scheduler's modules share while they apply one event."""

from dataclasses import dataclass, field

from tunefleet_controller.scheduler.events import Command
from tunefleet_controller.scheduler.indexed_records import Fleet


@dataclass
class RequestedRestart:
    """The training process of a worker that went silent, which its supervisor has been asked to kill."""

    session: str
    pid: int
    heard_again_at: float | None = None


@dataclass
class Context:
    fleet: Fleet
    lease_seconds: float
    now: float
    commands: list[Command] = field(default_factory=list)
    """What the controller must do once it has stored the changed records."""
    requested_restarts: dict[str, RequestedRestart] = field(default_factory=dict)
    """The latest request for each worker, by the worker's id. These are not stored."""
