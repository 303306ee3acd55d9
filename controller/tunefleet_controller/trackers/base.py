"""The interface that every experiment tracker implements."""

from dataclasses import dataclass
from typing import Any, Protocol

from tunefleet_common.protocol.messages import Row, RunKey
from tunefleet_common.protocol.views import RunView, SweepView


@dataclass(frozen=True)
class TrackedRun:
    key: RunKey
    sweep: SweepView
    view: RunView
    params: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.view.id} {self.view.label}".strip()[:200]


class RunMissing(Exception):
    """The tracker no longer has the run, as when its database is new. The run is then fed again from the start."""


class Tracker(Protocol):
    """A call that raises is retried. After a crash, the last call may be repeated too."""

    title: str

    def start(self, run: TrackedRun) -> str:
        """Returns the tracker's handle for the run. A repeated call returns the same handle."""

    def log(self, handle: str, rows: list[Row]) -> None:
        """Rows come in step order. A step that the tracker already has is skipped, even if it was trained again."""

    def set_state(self, handle: str, state: str, outcome: str) -> None:
        """`state` is `running` or an end state. A run that has ended may run again."""
