"""A sweep's configurations as the planning sees them: copies, which the scheduler does not change meanwhile."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.ranking import badness, mean_of
from tunefleet_common.spec.budgets import stated_steps
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.looks import STAGES
from tunefleet_controller.scheduler import rounds
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Pace, Run

ConfigOf = Callable[[RunKey], RunConfig]


@dataclass(frozen=True)
class Seed:
    """One run of a configuration."""

    number: int
    total_steps: int | None = None
    stage: float = 0
    """The last stage that the run has reached."""
    granted: float = 0
    step: int = 0
    """Where the run stands now. Unlike `stage`, this depends on timing and on faults."""
    devices: int = 1
    pace: Pace | None = None
    is_active: bool = False
    counts: bool = True
    """False for a run that has failed, or that a user has taken out of the rounds."""


@dataclass(frozen=True, eq=False)
class Contender:
    id: int
    all_seeds: list[Seed]
    config: RunConfig | None = None
    """None for a configuration that the search has yet to draw."""
    cohort: int = 0
    scores: dict[float, float | None] = field(default_factory=dict)
    """The seeds' mean at each stage that they have all reached. None is a score that is not finite."""
    costs: dict[float, float] = field(default_factory=dict)
    """The same, turned so that lower is better. A score that is not finite is infinite."""
    rows: dict[float, int | None] = field(default_factory=dict)
    """On how many eval rows each score is. None stands for all."""
    has_diverged: bool = False

    @property
    def seeds(self) -> list[Seed]:
        return [seed for seed in self.all_seeds if seed.counts]

    @property
    def stage(self) -> float:
        return max(self.scores, default=0)

    @property
    def may_win(self) -> bool:
        return bool(self.seeds) and not self.has_diverged and not (self.stage == 1 and self.scores[1] is None)


def takes_part(fleet: Fleet, run: Run) -> bool:
    """A run that no host can hold is not waited for."""
    return run.is_in_rounds and not fleet.is_oversized(run)


def contenders_of(fleet: Fleet, sweep: Sweep, config_of: ConfigOf) -> list[Contender]:
    """In the order of their ids, and then those still to be drawn."""
    by_configuration: dict[int, list[Run]] = {}
    for _, run in sorted(fleet.runs[sweep.id].items()):
        if run.is_trial:
            by_configuration.setdefault(run.configuration_or_number, []).append(run)
    drawn = [_contender(fleet, sweep, runs, config_of) for runs in by_configuration.values()]
    first = len(fleet.runs[sweep.id]) + 1
    devices = max((seed.devices for each in drawn for seed in each.all_seeds), default=1)
    seeds = [Seed(0, devices=devices)] * sweep.runs_per_trial
    return [*drawn, *(Contender(first + index, seeds, cohort=sweep.cohort) for index in range(sweep.trials_left))]


def _contender(fleet: Fleet, sweep: Sweep, runs: list[Run], config_of: ConfigOf) -> Contender:
    seeds = [_seed(fleet, run, config_of(run.key)) for run in runs]
    diverged = [run for run in runs if run.state == "diverged" and not run.pruning.is_exempt]
    stages = [(run, seed.stage) for run, seed in zip(runs, seeds, strict=True) if seed.counts or run in diverged]
    counted, reached = [run for run, _ in stages], min((stage for _, stage in stages), default=0)
    scores = {stage: mean_of([_score(sweep, run, stage) for run in counted]) for stage in STAGES if stage <= reached}
    return Contender(
        id=runs[0].configuration_or_number,
        all_seeds=seeds,
        config=config_of(runs[0].key),
        cohort=runs[0].pruning.cohort,
        scores=scores,
        costs={stage: badness(score, sweep.objective[sweep.metric]) for stage, score in scores.items()},
        rows={stage: rounds.rows_at(sweep, counted[0], stage) for stage in scores},
        has_diverged=bool(diverged),
    )


def _score(sweep: Sweep, run: Run, stage: float) -> float | None:
    return run.pruning.rung_scores.get(stage, run.ranked_score(sweep.metric))


def _pace(run: Run, slowdown: float) -> Pace | None:
    """A run that was timed before the fleet slowed down will be slower too."""
    if pace := run.progress.pace:
        return replace(pace, step=max(pace.step, pace.fastest_step * slowdown))
    seconds = run.progress.seconds_per_step
    return Pace(seconds, seconds) if seconds else None


def _seed(fleet: Fleet, run: Run, config: RunConfig) -> Seed:
    progress, is_completed = run.progress, run.state == "completed"
    stages = [stage for stage in STAGES if stage in run.pruning.rung_scores]
    return Seed(
        number=run.key.run,
        total_steps=progress.total_steps or stated_steps(config),
        stage=1 if is_completed else max(stages, default=0),
        granted=run.pruning.granted,
        step=progress.reported_step if run.leased or run.state in ("diverged", "deleted") else run.step,
        devices=run.devices,
        pace=_pace(run, fleet.sweeps[run.key.sweep].slowdown),
        is_active=run.active,
        counts=takes_part(fleet, run) or (is_completed and not (run.pruning.is_exempt or run.pruning.is_unlisted)),
    )
