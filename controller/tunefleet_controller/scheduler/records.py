"""All that the scheduler knows. Each record is stored as it is."""

from dataclasses import dataclass, field
from typing import Literal

from tunefleet_common.protocol.messages import (
    FailureCause,
    Holdings,
    Platform,
    Purpose,
    RunKey,
    Saved,
    Values,
    WorkerInfo,
)
from tunefleet_common.protocol.results import RunState, StoppedBy
from tunefleet_common.spec import chunking
from tunefleet_common.spec.config import Start
from tunefleet_common.spec.policies import (
    DEFAULT_CONCURRENT,
    Cadence,
    Direction,
    Halving,
    Plateau,
    Prune,
    TrackerName,
    rung_step,
)


@dataclass
class Saving:
    """A state that a worker is still writing, while its device is free or trains another run."""

    worker: str
    state_id: str
    step: int
    is_live: bool
    """Whether the worker holds the run in memory, and so could go on with it at once."""


@dataclass
class Run:
    key: RunKey
    models: list[str]
    """The keys of the models that it loads, its own base first."""
    start: str
    """Equal for runs whose evaluation at step 0 is the same."""
    state: RunState | Literal["deleted"] = "waiting"
    leased: bool = False
    """Whether it is on a worker. One that has ended may be: to finish its step, or to have its model written."""
    saving: Saving | None = None
    saves_first: bool = False
    """Set when a snapshot was lost while it was written. The next is written alone, so that a fault is the run's."""
    stopped_by: StoppedBy | None = None
    reason: str | None = None
    error: str | None = None
    bad_input: bool = False
    retries: int = 0
    strikes: dict[FailureCause, int] = field(default_factory=dict)
    """Its failures since it last committed a state."""
    setbacks: int = 0
    """Its failures since it last got further than ever."""
    alone: bool = False
    """It has lacked memory, so its worker keeps no other run beside it."""
    outgrown: int | None = None
    """The memory of the largest GPU that it did not fit."""
    turns: int = 0
    awaits_parent: bool = False
    """It starts from the model of another sweep, which has yet to give it."""

    parent: int | None = None
    begins: Start = "fresh"
    origin: Saved | None = None
    """A warm clone's own copy of its parent's state."""
    model_to_score: str | None = None
    """For `tunefleet evaluate`: the location of its parent's model."""
    snapshot: Saved | None = None
    stranded: bool = False
    """The host that has its snapshot is silent. A worker of another host may take the run from its checkpoint."""
    checkpoint: Saved | None = None
    missing_since: float | None = None
    """When a worker first found its state gone from the store."""
    checkpoint_due_at: int = 0
    """A checkpoint is wanted until there is one at this step or later."""
    checkpoint_wanted: bool = False
    moving: bool = False
    """It leaves its host once its snapshot is in the store."""
    checkpoint_problem: str | None = None
    unsaved_since: float | None = None
    """When the oldest work that no checkpoint holds began."""
    written: dict[int, str] = field(default_factory=dict)
    """The locations of its models, by step."""
    rotating: list[int] = field(default_factory=list)
    """The steps of those that only TRL's saves asked for, to which `save_total_limit` applies."""
    unwritable_step: int | None = None

    total_steps: int | None = None
    furthest_step: int = 0
    settled_step: int = 0
    """Its `step` when the scheduler last looked, by which a lost state is noticed."""
    reported_step: int = 0
    """How far the run is on its worker, which may be past what is committed."""
    seconds_per_step: float | None = None
    metrics: Values = field(default_factory=dict)
    evaluated_step: int | None = None
    throughput: Values = field(default_factory=dict)
    means: Values = field(default_factory=dict)
    curve: dict[int, float] = field(default_factory=dict)
    platforms: list[Platform] = field(default_factory=list)

    spared: bool = False
    """A person asked for this very run, as a clone or by reviving it. It is neither pruned nor kept waiting."""
    cohort: int = 0
    rungs: dict[float, float | None] = field(default_factory=dict)
    """Its score at each of halving's rungs that it has come to."""
    cleared: float = 0
    """The last rung that it has passed."""
    held: bool = False
    """It waits at a rung for the rest of its cohort."""
    best_score: float | None = None
    scores_since_best: int = 0
    scored_step: int = -1

    @property
    def stored(self) -> Saved | None:
        """The latest state of the run that the store holds."""
        return self.checkpoint or (self.origin if self.begins == "state" else None)

    @property
    def saved(self) -> Saved | None:
        """The committed state, from which the run goes on."""
        return self.snapshot or self.stored

    @property
    def step(self) -> int:
        """A completed run stays at its end, even if the state from there is lost before it is in the store."""
        if self.state == "completed":
            return self.reported_step
        return self.saved.step if self.saved else 0

    @property
    def latest_step(self) -> int:
        """The step from which its next task would go on."""
        return self.saving.step if self.saving else self.step

    @property
    def checkpointed(self) -> bool:
        """Whether the store holds the committed state."""
        return self.snapshot is None or (self.checkpoint is not None and self.checkpoint.id == self.snapshot.id)

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def model(self) -> str | None:
        return None if self.active or self.state == "diverged" else self.written.get(self.step)

    @property
    def is_evaluated_elsewhere(self) -> bool:
        """Whether its latest evaluation is of another step than the one at which it stands."""
        return self.evaluated_step not in (None, self.step)

    @property
    def needs_model(self) -> bool:
        """Stopped and pruned runs export too, so a worker writes and scores the model at which they stand."""
        if self.state not in ("stopped", "pruned") or self.step in (0, self.unwritable_step):
            return False
        return self.step not in self.written or self.is_evaluated_elsewhere

    @property
    def has_work(self) -> bool:
        return self.active or self.leased or self.needs_model

    @property
    def needs_sound_worker(self) -> bool:
        """After a stall, or two other faults in a row, the run tries a worker that has not been failing."""
        return "stall" in self.strikes or sum(self.strikes.get(cause, 0) for cause in ("memory", "crash", "device")) > 1

    @property
    def locations(self) -> set[str]:
        """All of its own in the store that counts."""
        return {*self.written.values(), *(each.location for each in (self.checkpoint, self.origin) if each)}

    def score(self, metric: str) -> float | None:
        """A training value counts with its mean over the last chunk."""
        return self.means[metric] if metric in self.means else self.metrics.get(metric)


@dataclass
class Pause:
    """A time without tasks, for a sweep on a host or for a worker, after a failure that was no fault of the run."""

    reason: str | None = None
    """None once the host or the worker makes progress again."""
    until: float | None = None
    count: int = 0
    """How often in a row, with no chunk finished there."""

    def begin(self, reason: str, now: float, shortest: float, longest: float) -> None:
        """A try may train a whole chunk before it meets the same end, so each pause is twice as long as the last."""
        if self.until is None:
            self.until = now + min(shortest * 2 ** min(self.count, 20), longest)
            self.count += 1
        self.reason = reason

    def end_if_due(self, now: float) -> bool:
        if self.until is None or self.until > now:
            return False
        self.until = None
        return True


@dataclass
class Sweep:
    id: str
    name: str
    owner: str
    chunks: int
    objective: dict[str, Direction]
    concurrent: int = DEFAULT_CONCURRENT
    """The most runs in progress at once, which bounds memory and lets a sampler learn from those that end."""
    trials_left: int = 0
    prune: Prune | None = None
    cadence: Cadence = field(default_factory=Cadence)
    fail_fast: bool = False
    trackers: list[TrackerName] = field(default_factory=lambda: ["mlflow"])
    purpose: Purpose = "train"
    warnings: list[str] = field(default_factory=list)

    stopped: bool = False
    deleted: bool = False
    misnamed_objective: bool = False
    pauses: dict[str, Pause] = field(default_factory=dict)
    """By host."""
    baselines: dict[str, Values] = field(default_factory=dict)
    """The evaluation at step 0, by the runs' `start`."""
    seconds_served: float = 0
    cohort: int = 0
    """The cohort that new runs join."""
    bars: dict[str, tuple[float | None, int]] = field(default_factory=dict)
    """For each cohort and rung that has been judged, the score and the id of the last run that was kept."""

    @property
    def metric(self) -> str:
        return next(iter(self.objective))

    @property
    def rungs(self) -> list[float]:
        return sorted(set(self.prune.at)) if isinstance(self.prune, Halving) else []

    def warn(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def is_paused_on(self, host: str) -> bool:
        return host in self.pauses and self.pauses[host].until is not None

    def progress(self, run: Run) -> float:
        return chunking.progress(run.latest_step, run.total_steps, self.chunks) if run.total_steps else 0

    def may_go_on_unsaved(self, run: Run) -> bool:
        """Whether the run may have its next chunk before the last is committed. Pruning judges only commits."""
        if run.saving is None or not run.saving.is_live:
            return False
        rungs_reached = [rung for rung in self.rungs if run.saving.step >= rung_step(rung, run.total_steps or 0)]
        awaits_verdict = isinstance(self.prune, Plateau) or any(rung > run.cleared for rung in rungs_reached)
        return run.spared or not awaits_verdict


@dataclass
class Lease:
    id: str
    run: RunKey
    granted_at: float
    confirmed_at: float
    """When its worker was last known to be busy."""
    only_model: bool = False
    unsaved_state: str | None = None
    """The id of the state that it goes on from, if that was still being written."""
    started: bool = False
    interrupted: bool = False


@dataclass
class Worker:
    info: WorkerInfo
    pid: int | None = None
    memory: int = 0
    heard_at: float = 0
    lease: Lease | None = None
    saving: Lease | None = None
    """An earlier lease, whose steps are done and whose snapshot is being written."""
    leaving: bool = False
    missed_a_task: bool = False
    holdings: Holdings = field(default_factory=Holdings)
    problem: str | None = None
    """Why its device has failed the test that comes before any work."""
    failures: int = 0
    """Its tasks in a row that met a fault which may be the device's."""
    failed_runs: list[RunKey] = field(default_factory=list)
    """The runs of those tasks, since the worker was last set aside."""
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
        return self.pid is not None and self.lease is None and self.usable


@dataclass
class Changes:
    """The records that differ from what was last stored."""

    sweeps: set[str] = field(default_factory=set)
    runs: set[RunKey] = field(default_factory=set)
    workers: set[str] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    """Those that a run has come to need, or that the last one no longer needs."""
