"""Orders a sweep's configurations and runs. Without seeds, each run is a configuration of its own."""

import math
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

_GROUPS = {"completed": 0, "pruned": 2, "diverged": 3, "failed": 4}
_UNFINISHED = 1
_COUNTED_FIRST = {"completed": 0, "pruned": 1, "failed": 3, "diverged": 4, "deleted": 5}
"""A mean is of the seeds in one state, since scores from different steps do not add up. Unfinished seeds have 2."""


def badness(score: float | None, direction: str) -> float:
    """A sort key for scores: lower is better, and a missing score is the worst."""
    if score is None:
        return math.inf
    return score if direction == "min" else -score


def mean_of(scores: Sequence[float | None]) -> float | None:
    """None if any score is not finite. The result does not depend on the scores' order."""
    finite = [score for score in scores if score is not None]
    return math.fsum(finite) / len(finite) if finite and len(finite) == len(scores) else None


class Ranked(Protocol):
    """What the ranking needs to know of a run."""

    @property
    def id(self) -> int: ...
    @property
    def configuration(self) -> int | None: ...
    @property
    def state(self) -> str: ...
    @property
    def is_baseline(self) -> bool: ...
    @property
    def is_freed(self) -> bool: ...
    @property
    def step(self) -> int: ...
    @property
    def total_steps(self) -> int | None: ...
    @property
    def score(self) -> float | None: ...
    @property
    def partial_score(self) -> float | None: ...
    @property
    def partial_rows(self) -> int | None: ...
    @property
    def scores(self) -> Mapping[str, float | None]: ...


R = TypeVar("R", bound=Ranked)


@dataclass(slots=True)
class Standing(Generic[R]):
    """A configuration's place in the ranking."""

    runs: list[R]
    """Its runs, with the best seed first. A seed that `tunefleet gc` has freed comes after those with a model."""
    counted: list[R]
    """The seeds that the means are of."""
    has_diverged: bool
    """Whether any seed has diverged. The configuration then has no mean, which the other seeds would flatter."""

    @property
    def id(self) -> int:
        return self.runs[0].configuration or self.runs[0].id

    @property
    def state(self) -> str:
        return "diverged" if self.has_diverged else self.runs[0].state

    @property
    def progress(self) -> float:
        return max(run.step / (run.total_steps or 1) for run in self.counted)

    @property
    def mean(self) -> float | None:
        return None if self.has_diverged else mean_of([run.score for run in self.counted])

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the counted seeds' scores."""
        scores = [run.score for run in self.counted if run.score is not None]
        return statistics.stdev(scores) if self.mean is not None and len(scores) > 1 else None

    @property
    def partial_mean(self) -> float | None:
        return mean_of([run.partial_score for run in self.counted])

    def mean_in(self, metric: str) -> float | None:
        return None if self.has_diverged else mean_of([run.scores[metric] for run in self.counted])


def standing_of(seeds: list[R], direction: str) -> Standing[R]:
    if len(seeds) == 1:
        return Standing(seeds, seeds, seeds[0].state == "diverged")

    def kind(run: R) -> int:
        return _COUNTED_FIRST.get(run.state, 2)

    runs = sorted(seeds, key=lambda run: (kind(run), run.is_freed, badness(run.score, direction), run.id))
    counted = [run for run in runs if kind(run) == kind(runs[0])]
    if runs[0].state not in ("completed", "pruned"):  # Such a seed may lack a score only because it has not begun.
        counted = [run for run in counted if run.step and run.score is not None] or counted
        runs = sorted(runs, key=lambda run: all(run is not each for each in counted))
    return Standing(runs, counted, any(run.state == "diverged" for run in runs))


def standings(runs: Iterable[R], direction: str) -> list[Standing[R]]:
    """Completed configurations first, then unfinished, pruned, diverged and failed. Each group starts with its best.

    Until a configuration has completed, the baselines stand among the unfinished ones. A partial score is compared only
    with partial scores on as many rows.
    """
    by_configuration: dict[int, list[R]] = {}
    for run in runs:
        by_configuration.setdefault(run.configuration or run.id, []).append(run)
    found = [standing_of(seeds, direction) for seeds in by_configuration.values()]
    has_completed = any(each.state == "completed" and not each.runs[0].is_baseline for each in found)

    def place(standing: Standing[R]) -> tuple[float, ...]:
        score = standing.runs[0].score if len(standing.runs) == 1 else standing.mean
        group = _GROUPS.get(standing.state, _UNFINISHED)
        if not has_completed:
            group = max(group, _UNFINISHED)
        by_partial_scores = -(standing.runs[0].partial_rows or 0), badness(standing.partial_mean, direction)
        if standing.state == "pruned":  # Asking for a run's score on all rows must not move it.
            return group, -round(standing.progress, 2), *by_partial_scores, badness(score, direction), standing.id
        return group, badness(score, direction), *by_partial_scores, standing.id

    return sorted(found, key=place)


def pareto_front(rivals: list[Standing[R]], objective: Mapping[str, str]) -> list[Standing[R]]:
    """The configurations that no other beats in all objectives."""
    costs = {each.id: [badness(each.mean_in(name), way) for name, way in objective.items()] for each in rivals}
    front: list[Standing[R]] = []
    for standing in sorted(rivals, key=lambda each: costs[each.id]):  # Whatever dominates one comes before it.
        cost = costs[standing.id]
        if not any(costs[other.id] != cost and all(map(operator.le, costs[other.id], cost)) for other in front):
            front.append(standing)
    return front
