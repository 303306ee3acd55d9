"""What goes into the scheduler beside the workers' reports, and the commands that come out."""

from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import ChunkSpan, Report, Row, RunKey, Saved, Values
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


@dataclass(frozen=True)
class Submitted:
    sweep: Sweep
    runs: list[Run]


@dataclass(frozen=True)
class Restored:
    """A sweep as the store has it. The leases and the snapshots that its records name were another fleet's."""

    sweep: Sweep
    runs: list[Run]


@dataclass(frozen=True)
class Resubmitted:
    """Its unfinished runs go on, but for those that the spec no longer lists. `settings` has what may change."""

    sweep: str
    settings: Sweep
    runs: list[Run]
    unlisted: set[int]


@dataclass(frozen=True)
class RunsAdded:
    """A clone, or a search's next runs."""

    sweep: str
    runs: list[Run]
    trials: int = 0
    """How many of the search's trials the runs use up."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Renamed:
    sweep: str
    name: str


@dataclass(frozen=True)
class ParentEnded:
    """These runs wait no longer. Those with a problem have got no model."""

    sweep: str
    problems: dict[int, str | None]
    parent_has_models: bool
    warnings: list[str]


@dataclass(frozen=True)
class _Order:
    """For these runs or, with None, for the whole sweep."""

    sweep: str
    runs: list[int] | None = None


class Stop(_Order):
    pass


class Resume(_Order):
    pass


class UndoStop(Resume):
    """For the whole sweep, it leaves alone the runs that were stopped one by one."""


class Delete(_Order):
    pass


@dataclass(frozen=True)
class Secure:
    """Get the run's present step into the store, so that it can be cloned."""

    run: RunKey


@dataclass(frozen=True)
class Tick:
    """Time has passed, so deadlines may have."""


@dataclass(frozen=True)
class Recovered:
    """The controller has loaded its state, or was held up. The time for which it was away counts against nobody."""


Steering = Submitted | Restored | Resubmitted | RunsAdded | Renamed | ParentEnded | Stop | Resume | Delete
Event = Report | Steering | Secure | Tick | Recovered


@dataclass(frozen=True)
class Dispatch:
    """Offer a lease, and send its task. It may be sent twice, since a lease is claimed once."""

    worker: str
    lease: str
    run: RunKey
    state: Saved | None
    only_model: bool
    baseline: Values | None
    evict: list[RunKey]
    unsaved_state: str | None = None


@dataclass(frozen=True)
class Interrupt:
    """Ask the lease's holder to hand its run back at the next step."""

    lease: str


@dataclass(frozen=True)
class Release:
    lease: str


@dataclass(frozen=True)
class Restart:
    """Have the worker's supervisor kill it and start it anew."""

    session: str


@dataclass(frozen=True)
class RecordRows:
    run: RunKey
    rows: list[Row]


@dataclass(frozen=True)
class RecordSpan:
    run: RunKey
    span: ChunkSpan


@dataclass(frozen=True)
class RemoveFromStore:
    """Once the store's own copy of the run's record has ceased to name it."""

    run: RunKey
    location: str


@dataclass(frozen=True)
class Forget:
    """Drop the run's history."""

    run: RunKey
    metrics: list[str]


Command = Forget | Dispatch | Interrupt | Release | Restart | RecordRows | RecordSpan | RemoveFromStore
