"""The messages between the controller and the workers, which all travel as JSON."""

from itertools import accumulate
from typing import Annotated, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter

from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Cadence, Direction

Values = dict[str, int | float | None]
"""Logged values by name. None stands for a value that is not finite."""


def curves_of(values: Values, throughput: Values) -> Values:
    return values | {f"throughput/{name}": value for name, value in throughput.items()}


class RunKey(NamedTuple):
    sweep: str
    run: int

    def __str__(self) -> str:
        return f"{self.sweep}/{self.run}"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class PartialScore(Message):
    """The objective on only some of the eval rows."""

    step: int
    rows: int
    score: float | None


class Logged(Message):
    """A run's latest values at one step."""

    metrics: Values = {}
    means: Values = {}
    evaluated_step: int | None = None
    predictions: str | None = None
    partial: PartialScore | None = None


class Part(Message):
    """One rank's share of a state's file."""

    bytes: int
    checksum: str


class Saved(Message):
    """A run's state in a file: a snapshot in `host`'s shared memory or, with no host, a checkpoint in the store.

    A checkpoint has the `id` of the snapshot that it was copied from.
    """

    id: str
    step: int
    host: str | None
    location: str
    bytes: int
    checksum: str
    parts: list[Part] = []
    """For a run on several devices, the file's parts by rank. These have the checksums, and `checksum` is empty."""
    logged: Logged = Logged()
    """The metrics to show if the run falls back to this state. The controller fills them in at the commit."""

    @property
    def placed_parts(self) -> list[tuple[int, Part]]:
        """Each part with its offset in the file. The file of a run on one device is a single part."""
        parts = self.parts or [Part(bytes=self.bytes, checksum=self.checksum)]
        return list(zip(accumulate((part.bytes for part in parts), initial=0), parts, strict=False))


class SnapshotEntry(Message):
    """An entry of the snapshot registry, which tells each host's janitor which snapshots to keep and to copy."""

    run: RunKey
    snapshot: Saved
    checkpoint: Literal["none", "wanted", "written"]


class Sample(Message):
    """Text that a run generated for an eval prompt."""

    step: int
    prompt: str
    prediction: str
    reference: str | None


class Row(Message):
    """All that a run logged at one step."""

    step: int
    at: float
    values: Values
    samples: list[Sample] = []
    throughput: Values = {}
    """The worker's own measurements. They are kept apart from `values`, which match plain TRL's logs."""

    @property
    def curves(self) -> Values:
        return curves_of(self.values, self.throughput)


class ChunkSpan(Message):
    worker: str
    group: list[str] = []
    """For a run on several devices, the workers' names by rank. `worker` is rank 0."""
    from_step: int
    to_step: int
    first_step_at: float
    last_step_at: float
    ended_at: float | None = None
    """When the chunk's evaluation, snapshot and any model were done."""
    step_seconds: float = 0
    eval_seconds: float = 0


Purpose = Literal["train", "evaluate", "estimate", "resample"]
"""What a sweep's runs are for. A run that does not train ends after one task."""


class Member(Message):
    """One rank of a group: a worker, with a lease of its own."""

    worker: str
    name: str
    lease: str


class PartialLooks(Message):
    """Has a run evaluated at its rungs on only some of its eval rows."""

    metric: str
    rows: dict[float, int]
    """By rung."""


class ChunkTask(Message):
    """Tells a worker to train a run from `state`, or from the start, to the next chunk end or pruning rung."""

    lease: str
    turn: int
    """How many tasks the run has had, including this task."""
    purpose: Purpose
    run: RunKey
    config: RunConfig
    chunks: int
    rungs: list[float]
    """Fractions of the run's steps at which the worker evaluates the run and hands it back."""
    partial_looks: PartialLooks | None = None
    judged_at_evaluations: bool
    """Hand the run back after each evaluation, so that the step at which it is pruned does not depend on timing."""
    cadence: Cadence
    state: Saved | None
    weights: Saved | None
    """Without a `state`, the run starts from the weights in this checkpoint."""
    only_model: bool
    """Train nothing, and write the model at `state`, where the run was stopped."""
    only_length: bool = False
    """Train nothing, and only build the run, which reports how many steps it has."""
    baseline: Values | None
    """The evaluation at step 0, if a run with the same `RunConfig.start_key` has already been evaluated there."""
    evict: list[RunKey]
    """Runs that the worker holds live, but that have moved on or ended."""
    needs_whole_gpu: bool = Field(validation_alias=AliasChoices("needs_whole_gpu", "alone"))  # Its name in format 1.
    """Set after an out-of-memory error: the worker evicts all other runs first."""
    unsaved_state: str | None = None
    """The id of a state that this worker is still writing. The run continues from that state, in memory."""
    must_write_alone: bool = False
    """Write the snapshot before taking another task."""
    may_report_early: bool = False
    """Whether the worker may send a `StepsDone` while it is still taking the chunk's last step."""
    is_evaluated: bool = False
    """Whether the run has been evaluated at `state`. If not, an `only_model` task also evaluates the run."""
    model: str | None = None
    """The location of the model that a task of `tunefleet evaluate` scores."""
    predictions: str | None = None
    """With `trainer: none`, the location of the answers so far."""
    races_by: str | None = None
    """With `prune: racing`, the objective. The worker reports a `Look` at it at each chunk's end."""
    select_by: tuple[str, Direction] | None = None
    """With `select: best`, the objective. The worker writes a model at each evaluation that beats `best_score`."""
    best_score: float | None = None

    group: list[Member] = []
    """For a run on several devices, all the ranks in order. Each gets this task under its own lease."""

    @property
    def rank(self) -> int:
        return [member.lease for member in self.group].index(self.lease) if self.group else 0

    @property
    def leading_lease(self) -> str:
        """Rank 0's lease, under which the task's files are written and its progress is reported."""
        return self.group[0].lease if self.group else self.lease

    @property
    def log_piece(self) -> str:
        return f"{self.turn:08}-{self.leading_lease}"


class WorkerInfo(Message):
    id: str
    name: str
    host: str
    device: str
    session: str
    """Changes when the worker's supervisor is started anew."""
    device_id: str = ""
    """Equal for the workers that share a device as its slots. Empty for a worker of an earlier release."""
    slots: int = 1
    """How many workers the device has."""
    network: str = ""
    """Equal for the workers of a host that reach each other over loopback, as a group's ranks must.

    Empty for a worker that can join no group: a MIG instance, on which NCCL does not work, or an earlier release.
    """


class Holdings(Message):
    """What a worker has in memory: its live runs, each with the id of its current state, and its base model."""

    live: list[tuple[RunKey, str]] = []
    base: str | None = None
    group: list[str] = []
    """The ids of the workers, by rank, with which this worker keeps a process group."""
    memory: int = 0
    """The bytes of its GPU that the worker keeps between tasks, without CUDA's context."""
    parked_memory: int = 0
    """The part of `memory` that the worker would keep beside another run: its parked runs' own tensors."""


class Heartbeat(Message):
    """`pid` is the training process, or None while that process starts. `lease` is the current task's lease."""

    type: Literal["heartbeat"] = "heartbeat"
    worker: WorkerInfo
    pid: int | None
    lease: str | None = None
    saving: str | None = None
    """The worker's oldest open lease. This is an earlier task's lease while that task's snapshot is written."""
    memory: int = 0
    """The memory of the worker's GPU, in bytes."""
    problem: str | None = None
    """Why the device failed its start-up test."""


class Leaving(Message):
    """The worker wants no more tasks, and will hand its run back at the next step."""

    type: Literal["leaving"] = "leaving"
    worker: WorkerInfo


class Left(Message):
    type: Literal["left"] = "left"
    worker: str


class Vacated(Message):
    """An idle worker has dropped its runs and models, as `broker.vacate_key` asked."""

    type: Literal["vacated"] = "vacated"
    worker: str
    holdings: Holdings = Holdings()


class HostAlive(Message):
    """Sent by a host's supervisor. The host's snapshots can be checkpointed, even if its workers are silent."""

    type: Literal["host_alive"] = "host_alive"
    host: str


class Started(Message):
    type: Literal["started"] = "started"
    lease: str


class Platform(Message):
    """What a run's last bits depend on, beside its configuration."""

    torch: str
    device: str


class Look(Message):
    """The objective of a run with `trainer: none`, on the prompts that it has answered by a chunk's end."""

    rows: str
    """Equal for looks at the same eval rows."""
    score: float
    without_group: list[float]
    """The score with each group of the prompts left out in turn."""


class Progress(Message):
    type: Literal["progress"] = "progress"
    lease: str
    step: int
    total_steps: int
    seconds_per_step: float | None = None
    throughput: Values = {}
    rows: list[Row] = []
    warnings: list[str] = []
    platform: Platform | None = None
    """Sent when the run's trainer has been built."""
    predictions: str | None = None
    """Where the store has each row's result of the last evaluation among `rows`."""
    best_model: str | None = None
    """The location of the model at `step`, if that is the run's best so far. Its evaluation is among `rows`."""
    look: Look | None = None
    evaluation_seconds: float | None = None
    """How long the fleet's last evaluation of the run on all rows took, if this worker has made one."""


class StateSaved(Message):
    """A snapshot was written within a chunk, because a checkpoint is due. The chunk continues."""

    type: Literal["state_saved"] = "state_saved"
    lease: str
    state: Saved


class ModelWritten(Message):
    """A model was written before the run's end. Of the models reported with `keep`, only the last `keep` stay."""

    type: Literal["model_written"] = "model_written"
    lease: str
    step: int
    location: str
    keep: PositiveInt | None = None


class StepsDone(Message):
    """The device is free for another task. The chunk ends once its snapshot, `state_id`, has been written."""

    type: Literal["steps_done"] = "steps_done"
    lease: str
    step: int
    state_id: str
    holdings: Holdings
    is_early: bool = False
    """The last step is still under way, so its progress or its failure has yet to be reported."""


class ChunkDone(Message):
    """The task is over. `state` is None if the task took no step. `model` is set if the run is at its end.

    Rank 0 sends this for its group, once all ranks are done. It ends the leases of all. Any rank may send it empty,
    to give the task back.
    """

    type: Literal["chunk_done"] = "chunk_done"
    lease: str
    state: Saved | None = None
    span: ChunkSpan | None = None
    means: Values = {}
    """The training values' means over the chunk."""
    checkpoint_due: bool = False
    model: str | None = None
    warnings: list[str] = []
    holdings: Holdings = Holdings()
    holdings_by_rank: list[Holdings] = []
    """For a group, what each rank holds. Empty if the ranks gave the task back without starting on it."""
    peak_memory: int | None = None
    """The most bytes of a GPU that the run took in this chunk, with its models and without other parked runs."""


FailureCause = Literal[
    "input", "exception", "device", "state", "missing", "diverged", "memory", "stall", "crash", "disk", "kernel"
]


class ChunkFailed(Message):
    type: Literal["chunk_failed"] = "chunk_failed"
    lease: str
    cause: FailureCause
    message: str
    holdings: Holdings = Holdings()


class Checkpointed(Message):
    type: Literal["checkpointed"] = "checkpointed"
    run: RunKey
    checkpoint: Saved


class CheckpointFailed(Message):
    """The janitor will try again."""

    type: Literal["checkpoint_failed"] = "checkpoint_failed"
    run: RunKey
    message: str


class SnapshotLost(Message):
    """The janitor found the snapshot missing or damaged."""

    type: Literal["snapshot_lost"] = "snapshot_lost"
    run: RunKey
    id: str


JanitorReport = Checkpointed | CheckpointFailed | SnapshotLost
LeaseReport = Started | Progress | StateSaved | ModelWritten | StepsDone | ChunkDone | ChunkFailed
Report = Heartbeat | HostAlive | Leaving | Left | Vacated | JanitorReport | LeaseReport
REPORT: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="type")])


class Lookup(Message):
    kind: Literal["model", "tokenizer", "adapter", "dataset", "python", "module"]
    name: str
    revision: str | None = None
    subfolders: list[str] = []

    @property
    def is_local(self) -> bool:
        """Whether the lookup names files on the workers, which are pinned by their contents."""
        return self.kind == "module" or (self.kind != "dataset" and self.name.startswith("/"))


class Answer(Message):
    revision: str | None = None
    problem: str | None = None


class CheckReport(Message):
    """The result of checking a spec's data and functions."""

    lines: list[str]
    warnings: list[str]
    problem: str | None
