"""All that the scheduler knows about one run. The record is stored as it is."""

from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import FailureCause, Logged, Look, PartialScore, Platform, RunKey, Saved, Values
from tunefleet_common.protocol.ranking import badness
from tunefleet_common.protocol.views import StoppedBy
from tunefleet_common.spec.config import Start
from tunefleet_common.spec.policies import Direction
from tunefleet_controller.scheduler import lifecycle


@dataclass(slots=True)
class SnapshotWrite:
    """A state that a worker is still writing, while its device is free or trains another run."""

    worker: str
    state_id: str
    step: int
    is_live: bool
    """Whether the worker holds the run in memory, and so could go on with the run at once."""


@dataclass(slots=True)
class Saves:
    """Where the run's state and models are."""

    writing: SnapshotWrite | None = None
    must_write_alone: bool = False
    """Set when a snapshot was lost during its write. No other task runs beside the next write."""
    snapshot: Saved | None = None
    is_stranded: bool = False
    """The snapshot's host is silent. A worker of another host may take the run from its checkpoint."""
    is_moving: bool = False
    """The run leaves its host once the snapshot has been copied to the store."""
    checkpoint: Saved | None = None
    checkpoint_due_at: int = 0
    """A checkpoint is wanted until the store has a checkpoint at this step or later."""
    checkpoint_wanted: bool = False
    checkpoint_problem: str | None = None
    missing_since: float | None = None
    """When a worker first found the checkpoint gone from the store."""
    unsaved_since: float | None = None
    """When the run's oldest work that is in no checkpoint began."""
    model_locations: dict[int, str] = field(default_factory=dict)
    """By step."""
    rotating_steps: list[int] = field(default_factory=list)
    """The steps of the models that only TRL's saves asked for. `save_total_limit` applies to these models."""
    unwritable_step: int | None = None
    """A step whose model could not be written or evaluated, and is not tried again."""
    is_model_wanted: bool = False
    """Someone has asked for the model of this run since it was set aside."""
    freed_at_step: int | None = None
    """Set once `tunefleet gc` has freed the run's files. The record still names the models that its scores are of."""


@dataclass(slots=True)
class BestModel:
    """The model of a run's best evaluation, which is exported in place of its last."""

    step: int
    location: str
    logged: Logged
    objective: tuple[str, Direction] | None
    """What the model is best by. None if TRL has chosen it, under `load_best_model_at_end`."""

    @property
    def locations(self) -> set[str]:
        return {self.location, *filter(None, [self.logged.predictions])}

    def is_beaten_by(self, metrics: Values) -> bool:
        if self.objective is None:
            return False
        metric, direction = self.objective
        return badness(metrics.get(metric), direction) < badness(self.logged.metrics.get(metric), direction)


@dataclass(slots=True)
class Failures:
    error: str | None = None
    is_bad_input: bool = False
    retries: int = 0
    since_commit: dict[FailureCause, int] = field(default_factory=dict)
    """The number of failures by cause since the run last committed a state."""
    since_furthest_step: int = 0
    """The number of failures since `RunProgress.furthest_step` last grew."""
    needs_whole_gpu: bool = False
    """Set after an out-of-memory error: the worker evicts all other runs first, and the GPU's other slots vacate."""
    outgrown_memory: int | None = None
    """The memory of the largest GPU that the run did not fit."""


@dataclass(frozen=True, slots=True)
class Pace:
    """Where the seconds of a run's latest chunk went."""

    step: float
    """For each step."""
    fastest_step: float
    """The same for the fastest of the run's chunks."""
    start: float | None = None
    """Until the first step, as for building the run. None if that time held work that is done only once."""
    end: float = 0
    """For all else, such as evaluations and the snapshot."""


@dataclass(slots=True)
class RunProgress:
    total_steps: int | None = None
    furthest_step: int = 0
    settled_step: int = 0
    """`Run.step` when the scheduler last looked. A lower step now means that a state was lost."""
    reported_step: int = 0
    """How far the run is on its worker, which may be past the committed step."""
    seconds_per_step: float | None = None
    pace: Pace | None = None
    evaluation_seconds: float | None = None
    """The time for an evaluation on all rows."""
    metrics: Values = field(default_factory=dict)
    """The latest value of each metric."""
    partial: PartialScore | None = None
    """The objective at the latest look, unless the run has been evaluated on all rows at a later step."""
    evaluated_step: int | None = None
    predictions: str | None = None
    """Where the store has each row's result of the evaluation at `evaluated_step`."""
    best_evaluation: tuple[int, float] | None = None
    """The step and the score of the best evaluation after step 0."""
    throughput: Values = field(default_factory=dict)
    means: Values = field(default_factory=dict)
    """Each training value's mean over the last chunk that had that value."""
    curve: dict[int, float] = field(default_factory=dict)
    """A few points of the loss, for the sparkline."""
    platforms: list[Platform] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class SharedPlateau:
    """How the mean of a configuration's seeds has fared. Each seed has a copy."""

    step: int = -1
    """The step of the last mean."""
    best_mean: float | None = None
    means_since_best: int = 0
    is_reached: bool = False


@dataclass(slots=True)
class Pruning:
    is_exempt: bool = False
    """Set for a clone, and for a run that a user has revived. The run is neither pruned nor held at a rung."""
    cohort: int = 0
    rung_scores: dict[float, float | None] = field(default_factory=dict)
    """The score at each rung that the run has reached."""
    cleared_rung: float = 0
    """The last rung that the run has passed."""
    lost_rung: float | None = None
    """The rung at which the run was pruned."""
    is_held: bool = False
    """The run waits at a rung for the rest of its cohort, or at an evaluation for its configuration's other seeds."""
    best_score: float | None = None
    scores_since_best: int = 0
    scored_step: int = -1
    unjudged_scores: dict[int, float | None] = field(default_factory=dict)
    """With seeds and `plateau`: by step, the scores that wait for those of the other seeds."""
    shared_plateau: SharedPlateau = SharedPlateau()
    looks: dict[int, Look] = field(default_factory=dict)
    """With `racing`, by step."""
    granted: float = 0
    """With rounds, the share of its steps up to which the run may train."""
    is_length_wanted: bool = False
    """A budget of steps must know how many steps the run has, before it grants any."""
    was_set_aside: bool = False
    """Set when a round prunes the run, and until the run goes on."""
    is_unlisted: bool = False
    """The sweep's spec no longer lists the run, so no round brings it back."""


@dataclass(slots=True)
class Run:
    key: RunKey
    models: list[str]
    """The keys of the models that the run loads, its own base first."""
    start: str
    """Equal for runs whose evaluation at step 0 is the same."""
    state: lifecycle.State = "waiting"
    stopped_by: StoppedBy | None = None
    reason: str | None = None
    leased: bool = False
    """Whether a worker has the run. An ended run stays leased while it finishes a step or writes its model."""
    turns: int = 0
    awaits_parent: bool = False
    """The run starts from a model that another sweep has not finished yet."""

    trains: bool = True
    """False for a baseline, and with `trainer: none`. Such a run has no snapshots and no model."""
    is_baseline: bool = False

    devices: int = 1
    """The configuration's `devices_per_run`."""
    device_share: float = 1
    """How many devices the run's latest task counts as, for fair share. A slot counts as its part of a device."""
    peak_memory: int | None = None
    """The most bytes of a GPU that the run has taken in any chunk."""
    times_passed_over: int = 0
    """How often, since its last task, another run has gone first only because that kept more devices busy."""

    configuration: int | None = None
    """In a sweep with seeds, the number of the first run that differs from this run at most in its seed."""
    loads_best_model: bool = False
    """The configuration's `args.load_best_model_at_end`."""
    best: BestModel | None = None

    parent: int | None = None
    begins: Start = "fresh"
    origin: Saved | None = None
    """A warm clone's own copy of its parent's state."""
    model_to_score: str | None = None
    """For `tunefleet evaluate`: the location of the parent's model."""

    saves: Saves = field(default_factory=Saves)
    failures: Failures = field(default_factory=Failures)
    progress: RunProgress = field(default_factory=RunProgress)
    pruning: Pruning = field(default_factory=Pruning)

    @property
    def stored(self) -> Saved | None:
        """The latest state of the run that the store holds."""
        return self.saves.checkpoint or (self.origin if self.begins == "state" else None)

    @property
    def saved(self) -> Saved | None:
        """The committed state, from which the run goes on."""
        return self.saves.snapshot or self.stored

    @property
    def step(self) -> int:
        """A completed run stays at its end, even if the state from there is lost before it is in the store.

        A run that does not train reports only what is in the store.
        """
        if self.state == "completed" or not self.trains:
            return self.progress.reported_step
        return self.saved.step if self.saved else self.saves.freed_at_step or 0

    @property
    def is_freed(self) -> bool:
        return self.saves.freed_at_step is not None

    @property
    def latest_step(self) -> int:
        """The step from which the run's next task would go on."""
        return self.saves.writing.step if self.saves.writing else self.step

    @property
    def checkpointed(self) -> bool:
        """Whether the store holds the committed state."""
        snapshot, checkpoint = self.saves.snapshot, self.saves.checkpoint
        return snapshot is None or (checkpoint is not None and checkpoint.id == snapshot.id)

    @property
    def active(self) -> bool:
        return self.state in lifecycle.ACTIVE

    @property
    def is_trial(self) -> bool:
        """Whether the run comes from the spec's grid or search, and so is neither a clone nor a baseline."""
        return self.parent is None and not self.is_baseline

    @property
    def is_set_aside(self) -> bool:
        return self.state == "pruned" and self.pruning.was_set_aside

    @property
    def is_being_measured(self) -> bool:
        is_wanted = self.pruning.is_length_wanted and not self.pruning.is_exempt
        return is_wanted and self.progress.total_steps is None

    @property
    def is_in_rounds(self) -> bool:
        """In a sweep with rounds: whether they decide how far the run goes."""
        may_return = self.is_set_aside and not (self.pruning.is_unlisted or self.is_freed)
        return (self.active or may_return) and not self.pruning.is_exempt

    @property
    def configuration_or_number(self) -> int:
        """Without seeds, each run is a configuration of its own."""
        return self.configuration or self.key.run

    @property
    def selected(self) -> BestModel | None:
        """The model that stands for the run, if that is not simply its last.

        The evaluation that a stop adds counts only while the run stays there, so a stop changes no later result.
        """
        if self.best is None or self.state == "diverged":
            return None
        has_last = not self.active and self.step in self.saves.model_locations and not self.is_evaluated_elsewhere
        return None if has_last and self.best.is_beaten_by(self.progress.metrics) else self.best

    @property
    def model(self) -> str | None:
        return None if self.is_freed else self._scored_model

    @property
    def models_by_step(self) -> dict[int, str]:
        best = {self.best.step: self.best.location} if self.best else {}
        return {} if self.is_freed else self.saves.model_locations | best

    @property
    def _scored_model(self) -> str | None:
        if self.active or self.state == "diverged":
            return None
        return self.selected.location if self.selected else self.saves.model_locations.get(self.step)

    @property
    def is_evaluated_elsewhere(self) -> bool:
        """Whether the latest evaluation is of another step than the step at which the run stands."""
        return self.progress.evaluated_step not in (None, self.step)

    @property
    def is_evaluation_outdated(self) -> bool:
        """Whether the latest evaluation is not of the run's model, or is older than the run's partial score."""
        if self.progress.partial and self.progress.partial.step != self.progress.evaluated_step:
            return True
        return bool(self._scored_model and self.is_evaluated_elsewhere)

    @property
    def needs_model(self) -> bool:
        """Stopped and pruned runs export too, so a worker writes and scores the model at which they stand."""
        if self.state not in ("stopped", "pruned") or self.step in (0, self.saves.unwritable_step) or not self.trains:
            return False
        if self.is_freed or (self.is_set_aside and not self.saves.is_model_wanted):
            return False
        return self.step not in self.saves.model_locations or self.is_evaluated_elsewhere

    @property
    def has_work(self) -> bool:
        return self.active or self.leased or self.needs_model

    @property
    def needs_sound_worker(self) -> bool:
        """After a stall, or two other faults in a row, the run prefers a worker without recent failures."""
        counts = self.failures.since_commit
        return "stall" in counts or sum(counts.get(cause, 0) for cause in ("memory", "crash", "device")) > 1

    @property
    def locations(self) -> set[str]:
        """The run's own files in the store that are still in use."""
        logged = [each.logged for each in (self.saves.snapshot, self.saves.checkpoint) if each]
        logged += [self.best.logged] if self.best else []
        predictions = [self.progress.predictions, *(each.predictions for each in logged)]
        return {*self.weight_locations, *filter(None, predictions)}

    @property
    def weight_locations(self) -> set[str]:
        """The run's checkpoints and models in the store."""
        if self.is_freed:
            return set()
        holders = (self.saves.checkpoint, self.origin, self.best)
        return {*self.saves.model_locations.values(), *(each.location for each in holders if each)}

    def score(self, metric: str) -> float | None:
        """The run's value of `metric`. For a training metric, this is the mean over the last chunk."""
        return self.progress.means[metric] if metric in self.progress.means else self.progress.metrics.get(metric)

    def ranked_score(self, metric: str) -> float | None:
        """The value of `metric` that belongs to the run's model. No model is ranked by the score of other weights."""
        if self.selected and metric in self.selected.logged.metrics:
            return self.selected.logged.metrics[metric]
        if metric.startswith("eval_") and self.is_evaluation_outdated:
            return None
        return self.score(metric)
