"""The scheduler's input events, other than the workers' reports, and its output commands."""

from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import ChunkSpan, Member, Report, Row, RunKey, Saved, Values
from tunefleet_common.spec.policies import Priority
from tunefleet_controller.scheduler.records import News, Sweep
from tunefleet_controller.scheduler.run_record import Run


@dataclass(frozen=True)
class Submitted:
    sweep: Sweep
    runs: list[Run]


@dataclass(frozen=True)
class Restored:
    """A sweep read back from the store. The leases and snapshots in its records belonged to another fleet."""

    sweep: Sweep
    runs: list[Run]


@dataclass(frozen=True)
class Resubmitted:
    """A sweep's spec was submitted again.

    The unfinished runs continue, except the `unlisted` runs, which the spec no longer has. `settings` holds the new
    values of the settings that may change.
    """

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
class Grouped:
    """A sweep has come to have seeds, so its earlier runs get their configurations."""

    sweep: str
    configurations: dict[int, int]
    """By run number."""


@dataclass(frozen=True)
class Renamed:
    sweep: str
    name: str


@dataclass(frozen=True)
class Prioritized:
    sweep: str
    priority: Priority


@dataclass(frozen=True)
class Collected:
    """`tunefleet gc` frees the checkpoints and models of `runs`, and perhaps the sweep's tokenized data."""

    sweep: str
    runs: list[int]
    releases_data: bool


@dataclass(frozen=True)
class Notified:
    """The sweep's webhook has been told, or has refused the message for good."""

    sweep: str
    news: News
    refusal: str | None = None
    """A warning for users, if the webhook has refused."""


@dataclass(frozen=True)
class ParentEnded:
    """A parent sweep has ended, so the runs in `problems` stop waiting. A run with a problem got no model."""

    sweep: str
    problems: dict[int, str | None]
    parent_has_models: bool
    warnings: list[str]


@dataclass(frozen=True)
class RoundPlanned:
    """The runs in `going_on` train up to `share` of their steps. With no such run, the sweep's rounds are over.

    With a share of 0 they are only built, to learn how many steps they have.
    """

    sweep: str
    share: float
    going_on: list[int]
    set_aside: dict[int, str]
    """By run number, the reason."""
    models_wanted: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    budget_warning: str | None = None


@dataclass(frozen=True)
class _Order:
    """A user's request for the given runs or, if `runs` is None, for the whole sweep."""

    sweep: str
    runs: list[int] | None = None


class Stop(_Order):
    pass


class Resume(_Order):
    pass


class UndoStop(Resume):
    """Like Resume, but for a whole sweep it skips the runs that were stopped individually."""


class Delete(_Order):
    pass


class Score(_Order):
    """Has the models of runs that were set aside written, and evaluated on all rows."""


@dataclass(frozen=True)
class CheckpointNow:
    """Checkpoint the run at its current step, so that the run can be cloned."""

    run: RunKey


@dataclass(frozen=True)
class Tick:
    """Time has passed, so deadlines must be checked."""


@dataclass(frozen=True)
class Recovered:
    """The controller has loaded its state, or was stalled. The downtime counts against no worker or run."""


Order = Stop | Resume | Delete | Score
Change = Renamed | Prioritized | Collected
Steering = Submitted | Restored | Resubmitted | RunsAdded | Grouped | ParentEnded | RoundPlanned | Change | Order
Event = Report | Steering | CheckpointNow | Notified | Tick | Recovered


@dataclass(frozen=True)
class Dispatch:
    """Offer a lease, and send its task. Sending a task twice is safe, since a lease can be claimed only once."""

    worker: str
    lease: str
    run: RunKey
    state: Saved | None
    only_model: bool
    baseline: Values | None
    evict: list[RunKey]
    unsaved_state: str | None = None
    group: list[Member] = field(default_factory=list)
    """For a run on several devices, all the ranks in order. Each rank gets a `Dispatch` of its own."""


@dataclass(frozen=True)
class Interrupt:
    """Ask the lease's holder to hand its run back at the next step."""

    lease: str


@dataclass(frozen=True)
class Release:
    lease: str


@dataclass(frozen=True)
class Restart:
    """Have the supervisor kill and restart the worker."""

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
    """Remove a location, once the store's copy of the run's record no longer names that location."""

    run: RunKey
    location: str


@dataclass(frozen=True)
class Forget:
    """Drop the run's history."""

    run: RunKey
    metrics: list[str]


Command = Forget | Dispatch | Interrupt | Release | Restart | RecordRows | RecordSpan | RemoveFromStore
