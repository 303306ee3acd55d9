"""What the scheduler's modules share while they apply one event."""

from dataclasses import dataclass, field

from tunefleet_controller.scheduler.events import Command
from tunefleet_controller.scheduler.indexed_records import Fleet


@dataclass
class Context:
    fleet: Fleet
    lease_seconds: float
    now: float
    commands: list[Command] = field(default_factory=list)
    """What the controller must do once it has stored the changed records."""
