"""The scheduler's records of sweeps, workers and leases. Each record is stored as it is."""

from dataclasses import dataclass, field
from typing import Literal

from tunefleet_common.protocol.messages import (
    Holdings,
    Member,
    Purpose,
    RunKey,
    Values,
    WorkerInfo,
)
from tunefleet_common.spec import chunking
from tunefleet_common.spec.budgets import Budget
from tunefleet_common.spec.looks import LOOKS
from tunefleet_common.spec.policies import (
    DEFAULT_CONCURRENT,
    Auto,
    Cadence,
    Direction,
    Halving,
    Plateau,
    Priority,
    Prune,
    Select,
    TrackerName,
    rung_step,
)
from tunefleet_controller.scheduler.run_record import Run

News = Literal["finished", "failed", "stopped", "paused"]
"""What a sweep's webhook is told."""


@dataclass
class Pause:
    """A time without tasks, for a sweep on a host or for a worker, after a failure that was no fault of the run."""

    reason: str | None = None
    """None once the host or the worker makes progress again."""
    until: float | None = None
    count: int = 0
    """The number of consecutive pauses, with no chunk finished on that host or worker."""

    def begin(self, reason: str, now: float, shortest: float, longest: float) -> None:
        """Backs off exponentially, because a retry may train a whole chunk before it fails in the same way."""
        if self.until is None:
            self.until = now + min(shortest * 2 ** min(self.count, 20), longest)
            self.count += 1
        self.reason = reason

    def end_if_due(self, now: float) -> bool:
        if self.until is None or self.until > now:
            return False
        self.until = None
        return True


@dataclass(frozen=True)
class Deadline:
    """A budget of time. Unlike the scheduler's clock, these times are since the epoch, and so outlast a reboot."""

    set_at: float
    ends_at: float


@dataclass
class Sweep:
    id: str
    name: str
    owner: str
    chunks: int
    objective: dict[str, Direction]
    concurrent: int = DEFAULT_CONCURRENT
    """The most configurations in progress at once. This bounds memory, and lets a sampler learn from ended runs."""
    trials_left: int = 0
    """The configurations that the search has yet to draw."""
    prune: Prune | None = None
    cadence: Cadence = field(default_factory=Cadence)
    fail_fast: bool = False
    trackers: list[TrackerName] = field(default_factory=lambda: ["mlflow"])
    purpose: Purpose = "train"
    warnings: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    select: Select = "last"
    budget: Budget | None = None
    deadline: Deadline | None = None
    partial_rows: dict[float, int] = field(default_factory=dict)
    """With rounds, on how many eval rows each look scores the runs. Empty if the looks use all rows."""
    priority: Priority = "normal"
    tags: list[str] = field(default_factory=list)
    notify: str | None = None
    """The name of the controller's variable that holds the webhook's address."""
    submitted_at: float | None = None
    """In seconds since the epoch, as is `trained_at`. Both are None for a sweep from before format 4."""

    trained_at: float | None = None
    """When the sweep's latest chunk ended."""
    device_seconds: float = 0
    """The time for which the sweep's runs have had devices, summed over the devices."""
    notified: News | None = None
    """What the webhook was last told, unless the sweep has gone on since."""
    webhook_refusal: str | None = None
    """A warning for users, if the webhook has refused the last message."""
    is_data_released: bool = False
    """Set by `tunefleet gc`, so that the hosts free the sweep's tokenized data. Any change to the sweep clears it."""
    rounds_are_over: bool = False
    budget_warning: str | None = None
    """Why the budget is too small, for as long as it is."""
    slowdown: float = 1
    """With a deadline: how many times as long the latest chunk's steps took as the fastest of the same run."""
    stopped: bool = False
    deleted: bool = False
    misnamed_objective: bool = False
    pauses: dict[str, Pause] = field(default_factory=dict)
    """By host."""
    baselines: dict[str, Values] = field(default_factory=dict)
    """The evaluation at step 0, by the runs' `start`."""
    seconds_served: float = 0
    """For fair share: like `device_seconds`, but a sweep that joins others starts level with them."""
    peak_memory: dict[str, int] = field(default_factory=dict)
    """By base model, the largest peak of the runs on one device. A run that has not been measured borrows it."""
    cohort: int = 0
    """The cohort that new runs join."""
    bars: dict[str, tuple[float | None, int]] = field(default_factory=dict)
    """For each cohort and rung that has been judged, the score and the id of the last configuration that was kept."""

    @property
    def metric(self) -> str:
        return next(iter(self.objective))

    @property
    def runs_per_trial(self) -> int:
        return len(self.seeds) or 1

    @property
    def has_rounds(self) -> bool:
        return isinstance(self.prune, Auto) or self.budget is not None

    @property
    def has_more_to_come(self) -> bool:
        """Whether a search may yet add runs, or a round may bring runs back."""
        return bool(self.trials_left) or (self.has_rounds and not self.rounds_are_over)

    @property
    def rungs(self) -> list[float]:
        if self.has_rounds:
            return list(LOOKS)
        return sorted(set(self.prune.at)) if isinstance(self.prune, Halving) else []

    def warn(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def is_paused_on(self, host: str) -> bool:
        return host in self.pauses and self.pauses[host].until is not None

    def progress(self, run: Run) -> float:
        if not run.progress.total_steps:
            return 0
        return chunking.progress(run.latest_step, run.progress.total_steps, self.chunks)

    def chunk_seconds(self, run: Run) -> float:
        """How long the steps of a chunk of the run take, or 0 if the run has not been timed."""
        steps = run.progress.total_steps or 0
        return (run.progress.seconds_per_step or 0) * max(1, steps / self.chunks)

    def may_go_on_unsaved(self, run: Run) -> bool:
        """Whether the run may start a chunk before its last chunk is committed.

        Pruning judges only committed states.
        """
        if run.saves.writing is None or not run.saves.writing.is_live:
            return False
        if self.has_rounds:
            granted_step = rung_step(run.pruning.granted, run.progress.total_steps or 0)
            return run.pruning.is_exempt or run.saves.writing.step < granted_step
        rungs_reached = [
            rung for rung in self.rungs if run.saves.writing.step >= rung_step(rung, run.progress.total_steps or 0)
        ]
        awaits_verdict = isinstance(self.prune, Plateau) or any(
            rung > run.pruning.cleared_rung for rung in rungs_reached
        )
        return run.pruning.is_exempt or not awaits_verdict


@dataclass
class Lease:
    id: str
    run: RunKey
    granted_at: float
    confirmed_at: float
    """When the worker was last known to be busy."""
    only_model: bool = False
    unsaved_state: str | None = None
    """The id of the state that the task continues from, if that state was still being written."""
    started: bool = False
    interrupted: bool = False
    is_in_last_step: bool = False
    """The device has been given its next task, though this lease's last step may still fail."""
    group: list[Member] = field(default_factory=list)
    """For a run on several devices, all the ranks in order, each with its own lease."""
    device_share: float = 1
    """The part of its device that the lease counts as, for fair share."""
    had_company: bool = False
    """Whether another slot of the device has had a task, or has kept memory, during this lease."""
    turn_against: Priority | None = None
    """For a turn that a lower priority was owed: the highest priority that it went before."""
    stepped_at: float | None = None
    """For a turn, when its first step was reported."""

    @property
    def rank(self) -> int | None:
        return [member.lease for member in self.group].index(self.id) if self.group else None


@dataclass
class Worker:
    info: WorkerInfo
    pid: int | None = None
    memory: int = 0
    heard_at: float = 0
    lease: Lease | None = None
    saving: Lease | None = None
    """An earlier lease, whose steps are done or nearly so, and whose snapshot is being written."""
    leaving: bool = False
    missed_a_task: bool = False
    abandoned_lease: str | None = None
    """The lease of a group's task that ended early. The process may be ending, so it gets no task until a heartbeat."""
    holdings: Holdings = field(default_factory=Holdings)
    is_empty: bool = False
    """Whether the worker has had no task since its process started or vacated, and so has nothing more to free."""
    vacating_since: float | None = None
    """When the idle worker was asked to free its share of its GPU, for a run on another slot."""
    problem: str | None = None
    """Why the worker's device failed its start-up test."""
    failures: int = 0
    """The number of consecutive tasks that failed in a way that the device may have caused."""
    failed_runs: list[RunKey] = field(default_factory=list)
    """The runs of the failed tasks, since the worker was last set aside."""
    pause: Pause = field(default_factory=Pause)

    @property
    def leases(self) -> list[Lease]:
        return [lease for lease in (self.saving, self.lease) if lease]

    @property
    def set_aside(self) -> str | None:
        """Why the worker gets no tasks for now."""
        return self.problem or (self.pause.reason if self.pause.until is not None else None)

    @property
    def usable(self) -> bool:
        return not (self.leaving or self.set_aside)

    @property
    def free(self) -> bool:
        return self.pid is not None and self.lease is None and self.abandoned_lease is None and self.usable


@dataclass
class Changes:
    """The records that differ from what was last stored."""

    sweeps: set[str] = field(default_factory=set)
    runs: set[RunKey] = field(default_factory=set)
    workers: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    """The models that have become needed, or that no run needs any more."""
