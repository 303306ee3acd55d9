"""The views of the fleet, its sweeps and their runs that the API returns and the store keeps."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from tunefleet_common.errors import NotFoundError, suggest
from tunefleet_common.protocol import notices, ranking
from tunefleet_common.protocol.evaluations import EvaluationView
from tunefleet_common.protocol.messages import ChunkSpan, Platform, Row, Sample, Values
from tunefleet_common.protocol.ranking import Standing
from tunefleet_common.protocol.ranking import badness as badness
from tunefleet_common.spec.config import Start
from tunefleet_common.spec.policies import Priority

RunState = Literal["waiting", "running", "stopped", "pruned", "diverged", "completed", "failed"]
StoppedBy = Literal["user", "sweep", "spec", "parent"]
"""`user` means that a user stopped this particular run, and `sweep` that the whole sweep was stopped."""
SweepState = Literal["waiting", "running", "stopped", "finished"]

FREED = "`tunefleet gc` has freed its checkpoint and models. Clone it 'fresh' to train its configuration again."

_BY_ID = "."
"""The prefix of a reference by id. No sweep's name begins with a dot."""


def reference_to(sweep_id: str) -> str:
    """A reference that is accepted wherever a sweep's name is, and stays valid if another sweep takes the name."""
    return _BY_ID + sweep_id


def referred_id(name: str) -> str | None:
    return name.removeprefix(_BY_ID) if name.startswith(_BY_ID) else None


class RunHistory(BaseModel):
    rows: list[Row] = []
    chunks: list[ChunkSpan] = []

    @property
    def samples(self) -> list[Sample]:
        return [sample for row in self.rows for sample in row.samples]


class RunChunk(ChunkSpan):
    run: int


class ParentRun(BaseModel):
    sweep: str
    run: int


class RunView(BaseModel):
    id: int
    state: RunState
    rank: int = 0
    params: dict[str, Any]
    parent: int | None = None
    start: Start = "fresh"
    starts_from: ParentRun | None = None
    is_baseline: bool = False
    """Whether the run is one of the spec's `baselines`. It is ranked with the others, but is never the best."""
    step: int
    """With `trainer: none`, a step is an answered prompt."""
    total_steps: int | None
    metrics: Values
    throughput: Values = {}
    score: float | None
    """The first objective's latest value, or its value at `selected_step`."""
    scores: Values
    """The same for each objective."""
    partial_score: float | None = None
    """With `prune: auto`, the objective on only `partial_rows` eval rows, unless `score` is from a later step."""
    partial_rows: int | None = None
    partial_step: int | None = None
    is_set_aside: bool = False
    """Whether `prune: auto` has pruned the run. It may come back, and it gets its model only when asked for."""
    pareto: bool = False
    """With several objectives: whether the run is on the Pareto front."""
    evaluated_step: int | None = None
    """The step of the run's latest evaluation."""
    selected_step: int | None = None
    """With `select: best` or `load_best_model_at_end`, the step that the score, the metrics and the model are of."""
    best_evaluation: tuple[int, float] | None = None
    """The step and the score of the run's best evaluation after step 0."""
    predictions: str | None = None
    """Where the store has each row's result of the evaluation that `score` comes from."""
    tied: bool | None = None
    """Whether the data cannot tell this run from the best. True for the best itself, and None where it is not known."""
    difference: float | None = None
    """This run's value of `SweepView.compared_metric` minus the best run's. With seeds, between their means."""
    interval: tuple[float, float] | None = None
    """The 95% interval of `difference`."""
    configuration: int | None = None
    """With `seeds`, the lowest id among the runs that differ from this run only in their seed."""
    mean: float | None = None
    """With `seeds`, the mean score of the configuration's runs. None if any of them has diverged."""
    seeds: int | None = None
    """How many runs `mean` is of. `ranking.Standing` says which."""
    spread: float | None = None
    """The standard deviation of those scores."""
    baseline: float | None
    """The objective's value at step 0."""
    curve: list[float]
    """The training loss so far, downsampled."""
    seconds_left: float | None
    """The time on a worker that the run still needs."""
    worker: str | None
    """The name of the worker that has the run. Of a group, this is rank 0."""
    devices: int = 1
    """The run's `devices_per_run`."""
    workers: list[str] = []
    """The names of all the workers that have the run, by rank."""
    retries: int
    platforms: list[Platform] = []
    """Each version of torch and kind of device that the run has trained on."""
    stopped_by: StoppedBy | None = None
    reason: str | None
    """Why the run was stopped or pruned, or how it diverged."""
    error: str | None
    bad_input: bool
    """Whether `error` lies in the spec or the data."""
    model: str | None
    models: dict[int, str]
    """All of the run's models, by step."""
    saving: bool
    """Whether a worker has yet to write or score the model at the step where the run stopped."""
    is_freed: bool = False
    """Whether `tunefleet gc` has removed the run's checkpoint and models."""
    history: list[Values] | None = None
    chunks: list[ChunkSpan] | None = None
    samples: list[Sample] | None = None

    def add(self, recorded: RunHistory) -> None:
        self.history = [{"step": row.step, **row.values} for row in recorded.rows]
        self.chunks, self.samples = recorded.chunks, recorded.samples

    @property
    def label(self) -> str:
        return label(self.params)

    @property
    def ranked_by(self) -> float | None:
        return self.mean if self.configuration else self.score

    @property
    def is_scored(self) -> bool:
        return self.score is not None and self.state not in ("failed", "diverged")

    @property
    def has_only_partial_score(self) -> bool:
        return self.partial_rows is not None and self.score is None

    @property
    def gets_model_on_request(self) -> bool:
        """Whether the run was set aside, and nobody has asked for its model and its score on all rows yet."""
        lacks_one = self.model is None or (self.has_only_partial_score and self.evaluated_step != self.step)
        return self.is_set_aside and self.step > 0 and lacks_one and not (self.saving or self.error or self.is_freed)

    @property
    def may_win(self) -> bool:
        return self.is_scored and not self.is_baseline


def label(params: dict[str, Any]) -> str:
    """The values that set a run apart, with keys as short as they can be without clashing."""
    short = [key.rpartition(".")[2] for key in params]
    names = [name if short.count(name) == 1 else key for name, key in zip(short, params, strict=True)]
    return " ".join(f"{name}={_plain(value)}" for name, value in zip(names, params.values(), strict=True))


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_plain, value))
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.4g}" if isinstance(value, float) else str(value)


class Rival(BaseModel):
    """A sweep that has the devices for which another waits."""

    name: str
    owner: str
    priority: Priority

    def __str__(self) -> str:
        return f"{self.name} ({self.owner}, {self.priority} priority)"


class SweepView(BaseModel):
    id: str
    name: str
    state: SweepState
    owner: str
    priority: Priority = "normal"
    tags: list[str] = []
    submitted_at: float | None = None
    """In Unix time. None for a sweep from before format 4."""
    device_seconds: float = 0
    """The time for which its runs have had devices, summed over the devices. A slot counts as its part of one."""
    objective: dict[str, Literal["min", "max"]]
    trains: bool = True
    """False with `trainer: none`."""
    best: int | None = None
    warnings: list[str]
    paused: str | None = None
    """Why the sweep cannot continue for now. The sweep resumes by itself once the cause has passed."""
    waits_for: list[str] = []
    """The parent sweeps that must end before some of this sweep's runs can start."""
    waits_behind: list[Rival] = []
    compared_metric: str | None = None
    """The metric on which ties are judged. For a loss this is the loss per token."""
    finding: str | None = None
    """A sentence that states which run won, by how much, and how sure that is."""
    interval_notes: list[str] = []
    """What the intervals leave out, or why there are none."""
    intervals_pending: bool = False
    """Whether the ties are still being worked out, so that asking again will show them."""
    evaluations: list[EvaluationView] = []
    """The scores of `tunefleet evaluate`, the oldest first."""
    trials_left: int
    """Runs that the search has yet to add."""
    deadline: float | None = None
    """When the sweep's budget of time ends, in seconds since the epoch."""
    has_rounds: bool = False
    """Whether `prune: auto` or a budget chooses the runs that go on."""
    runs: list[RunView]

    @property
    def metric(self) -> str:
        return next(iter(self.objective))

    @property
    def reference(self) -> str:
        return reference_to(self.id)

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def steps_saved(self) -> int:
        """The steps that pruned and diverged runs did not take."""
        return sum(
            (run.total_steps or 0) - run.step
            for run in self.runs
            if run.state in ("pruned", "diverged") and run.total_steps
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds_left(self) -> float | None:
        """The estimated time left. A run that has not begun is assumed to take the other runs' average time."""
        if self.has_rounds:  # Most runs will not go to their end, and which will is still open.
            return None
        active = [run for run in self.runs if run.state in ("waiting", "running")]
        whole = [
            run.seconds_left / (1 - run.step / run.total_steps)
            for run in active
            if run.seconds_left is not None and run.total_steps and run.step < run.total_steps
        ]
        if not whole:
            return None
        known = [run.seconds_left for run in active if run.seconds_left is not None]
        total = sum(known) + (len(active) - len(known) + self.trials_left) * sum(whole) / len(whole)
        return total / max(1, sum(run.state == "running" for run in active))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def leader(self) -> int | None:
        """The run with the best score in any state. Equals `best`, unless a run that has not completed is ahead.

        With seeds, this is the best seed of the configuration with the best mean.
        """
        if self.best is None and self.has_rounds:
            return None
        able = [run for run in self.runs if run.may_win and (run.step or run.id == self.best)]
        if self.best is not None and not self.trains:
            best = self.run(self.best)
            able = [run for run in able if self.has_same_prompts(run, best)]
        leader = min(able, key=lambda run: (self._badness(run.ranked_by), run.id != self.best, run.rank), default=None)
        return leader.id if leader else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notices(self) -> list[str]:
        """Caveats about the best run, to be shown wherever the best run is shown."""
        if self.best is None:
            return []
        best = self.run(self.best)
        leader = self.run(self.leader or self.best)
        found = []
        if leader is not best and best.ranked_by is not None:
            rule = "completed runs come first" if best.state == "completed" else "the leader was pruned"
            what = f"a mean {self.metric} of" if best.configuration else self.metric
            found.append(
                f"Run {leader.id} leads with {what} {leader.ranked_by:.5g}, but is {leader.state} at step "
                f"{leader.step} of {leader.total_steps}. Run {best.id} is named best with {best.ranked_by:.5g}, "
                f"because {rule}."
            )
        if best.model and best.baseline is not None and self._badness(best.score) > self._badness(best.baseline):
            found.append(
                f"The best run's model is worse than the one that it started from: run {best.id} has {self.metric} "
                f"{best.score:.5g}, and had {best.baseline:.5g} at step 0."
            )
        if best.is_freed:
            found.append(f"Run {best.id} has become the best, but cannot be exported: {FREED}")
        if best.configuration:
            standings = self.standings()
            found += notices.about_seeds(next(each for each in standings if each.id == best.configuration), standings)
        found += () if self.active else notices.about_set_aside_runs(self.runs)
        found += notices.about_baselines(best, self.runs, self.metric, self.objective[self.metric])
        return [*found, *notices.about_earlier_step(best, self.metric, self.objective[self.metric])]

    def is_trained(self, run: RunView) -> bool:
        """False for a baseline, and with `trainer: none`."""
        return self.trains and not run.is_baseline

    def has_same_prompts(self, run: RunView, other: RunView) -> bool:
        """False if, with `trainer: none`, one of the two has yet to answer prompts that the other has answered."""
        return self.trains or run.step == other.step or run.state == other.state == "completed"

    def _badness(self, score: float | None) -> float:
        return badness(score, self.objective[self.metric])

    def standings(self) -> list[Standing[RunView]]:
        """The configurations, best first. Without seeds, each run is a configuration of its own."""
        return ranking.standings(self.runs, self.objective[self.metric])

    def ranking(self) -> list[RunView]:
        """Sorts the runs: completed, then unfinished, pruned, diverged and failed. Each group starts with its best.

        With seeds, the configurations are sorted so, and each configuration's runs follow its best seed.
        """
        return [run for standing in self.standings() for run in standing.runs]

    def mark_leaders(self) -> None:
        """Sets `best`, each run's `rank` and, where they apply, its `pareto` and what it shares with other seeds."""
        standings = self.standings()
        for rank, run in enumerate((run for standing in standings for run in standing.runs), 1):
            run.rank = rank
        for standing in standings if any(run.configuration for run in self.runs) else ():
            shared = standing.id, standing.mean, standing.spread, len(standing.counted)
            for run in standing.runs:
                run.configuration, run.mean, run.spread, run.seeds = shared
        able = [standing for standing in standings if standing.runs[0].may_win]
        if self.active and any(run.has_only_partial_score and run.state != "pruned" for run in self.runs):
            able = [each for each in able if each.state == "completed"]  # The others only happen to have a full score.
        self.best = able[0].runs[0].id if able else None
        if len(self.objective) > 1:
            rivals = [standing for standing in able if standing.state == "completed"] or able
            for run in [run for standing in ranking.pareto_front(rivals, self.objective) for run in standing.counted]:
                run.pareto = True

    def run(self, run_id: int) -> RunView:
        for run in self.runs:
            if run.id == run_id:
                return run
        raise self.unknown_run(run_id)

    def unknown_run(self, run_id: object) -> NotFoundError:
        ids = [str(run.id) for run in self.runs]
        known = ", ".join(ids if len(ids) <= 20 else [*ids[:10], "...", ids[-1]])
        return NotFoundError(f"Sweep '{self.name}' has no run {run_id!r}. Its runs are: {known}.")

    def to_json(self) -> str:
        """One line of JSON, with the runs' histories only if they were asked for."""
        absent = {"history", "chunks", "samples"} if all(run.history is None for run in self.runs) else set()
        return self.model_dump_json(exclude={"runs": {"__all__": absent}})


class WorkerView(BaseModel):
    name: str
    device: str
    pid: int | None
    sweep: str | None
    run: int | None
    set_aside: str | None = None
    """Why the worker gets no tasks for now."""
    rank: int | None = None
    """The worker's rank, from 0, while its run is on several devices."""
    ranks: int | None = None
    """The size of the worker's group, while its run is on several devices."""
    device_id: str = ""
    """Equal for the workers that share a device as its slots."""
    slots: int = 1
    """How many workers the device has."""
    waits_for: str | None = None
    """What the worker is kept idle for, such as a group that is forming."""

    @property
    def activity(self) -> str:
        if self.run and self.ranks:
            return f"{self.sweep}, run {self.run}, rank {self.rank} of {self.ranks}"
        if self.run:
            return f"{self.sweep}, run {self.run}"
        if self.set_aside:
            return f"set aside: {self.set_aside}"
        if self.pid and self.waits_for:
            return f"waits for {self.waits_for}"
        return "idle" if self.pid else "starting"


class SweepBrief(BaseModel):
    id: str = ""
    name: str
    state: SweepState
    owner: str | None = None
    """None from a controller of release 0.1."""
    priority: Priority = "normal"
    runs: int = 0
    failed_runs: int = 0
    waits_behind: list[Rival] = []

    @classmethod
    def of(cls, sweep: SweepView) -> "SweepBrief":
        return cls(
            **sweep.model_dump(include={"id", "name", "state", "owner", "priority"}),
            runs=len(sweep.runs),
            failed_runs=sum(run.state == "failed" for run in sweep.runs),
        )


class FleetView(BaseModel):
    workers: list[WorkerView]
    sweeps: list[SweepBrief]


def unknown_sweep(name: str, known: Iterable[str]) -> NotFoundError:
    if sweep_id := referred_id(name):
        return NotFoundError(f"The sweep with the id '{sweep_id}' has been deleted. Look up any new one by its name.")
    return NotFoundError(f"There is no sweep named '{name}'. {suggest(name, known, 'sweeps')}")
