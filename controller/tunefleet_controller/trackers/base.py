"""What an experiment tracker must do."""

from dataclasses import dataclass
from typing import Any, Protocol

from tunefleet_common.protocol.messages import Row, RunKey
from tunefleet_common.protocol.results import RunView, SweepView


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
    """The tracker no longer has the run, as when its database is new. It is then fed again from the start."""


class Tracker(Protocol):
    """Any call may raise, and is then made again. After a crash, the last call may be made again too."""

    title: str

    def start(self, run: TrackedRun) -> str:
        """The tracker's name for the run, which is the same if this is called again."""

    def log(self, handle: str, rows: list[Row]) -> None:
        """Rows come in the order of their steps. A step that it has adds nothing, even if it has been trained again."""

    def set_state(self, handle: str, state: str, outcome: str) -> None:
        """`state` is `running`, or one in which a run has ended. A run that has ended may run again."""
