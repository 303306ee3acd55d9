"""Resamples the prompts. Evaluations of the same rows get the same resamples, so their scores are in pairs.

A score that follows from sums is bootstrapped. A user's function gets halves of the prompts, drawn without replacement:
a function that groups its rows by prompt would count a prompt that is drawn twice only once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy
from numpy.typing import NDArray

from tunefleet_common.protocol.predictions import Formula, Predictions
from tunefleet_common.statistics.formulas import Numbers, scores_from

Indices = NDArray[numpy.int64]

RESAMPLES = 2000
_MOST_UNITS = 1000
"""More prompts than this are dealt at random into so many units, which bounds the time and the memory."""
_SEED = 0
"""The resampled scores of users' metrics are stored, so the draws must stay the same from release to release."""
_CLEAR_ERRORS = 4
"""By how many standard errors the halves' mean must miss the whole score, for the score to count as a total."""


@dataclass(frozen=True)
class Estimate:
    """A score, and how it would move with another sample of prompts."""

    score: float
    deviations: NDArray[numpy.float32]
    """The score on each resample, minus `score`, with the bootstrap's variance. NaN where a resample has no score."""
    prompts: int
    """How many distinct prompts count toward the score."""


class Prompts:
    """Which rows share a prompt, and so are drawn together."""

    def __init__(self, texts: Sequence[str]) -> None:
        numbers: dict[str | int, int] = {}
        # A row that has no prompt stands alone.
        numbered = [numbers.setdefault(text or row, len(numbers)) for row, text in enumerate(texts)]
        self.of_row: Indices = numpy.array(numbered, dtype=numpy.int64)
        self.count = len(numbers)
        self._units = min(self.count, _MOST_UNITS)
        self._unit_of_row = numpy.random.RandomState(_SEED).permutation(self.count)[self.of_row] % self._units

    def estimate(self, formula: Formula, statistics: Numbers, by_halves: bool = False) -> Estimate | None:
        """`statistics` has a row for each eval row. None if the rows give no finite score.

        With `by_halves`, the estimate can be paired with one of a user's metric.
        """
        score = float(scores_from(formula, statistics.sum(axis=0)))
        if not numpy.isfinite(score):
            return None
        sums = numpy.zeros((self._units, statistics.shape[1]))
        numpy.add.at(sums, self._unit_of_row, statistics)
        if by_halves:
            deviations = self.deviations_of_halves(scores_from(formula, _halves(self._units) @ sums), score)
        else:
            deviations = _padded(scores_from(formula, _draws(self._units) @ sums) - score)
        return Estimate(score, deviations, len(numpy.unique(self.of_row[statistics.any(axis=1)])))

    def halves(self) -> Iterator[Indices]:
        """Yields the rows of half of the prompts, rounded up, for a score that does not follow from sums."""
        for is_drawn in _halves(self._units) if self._units > 1 else ():
            yield numpy.flatnonzero(is_drawn[self._unit_of_row])

    def deviations_of_halves(self, scores: Numbers, whole: float) -> NDArray[numpy.float32]:
        """From the scores on the first of `halves`, and the score on all rows."""
        units, drawn = self._units, _half_of(self._units)
        if units < 2:
            return _padded(numpy.empty(0))
        # In units of the prompts' variance, a mean varies by 1 / drawn - 1 / units over the halves.
        scale = math.sqrt(((units - 1) / units**2) / (1 / drawn - 1 / units))
        return _padded((scores * _growth(scores, whole, units / drawn) - whole) * scale)


def _half_of(units: int) -> int:
    return (units + 1) // 2


def _growth(scores: Numbers, whole: float, most: float) -> float:
    """How many times a half's score the whole score is. That is 1 for a mean, and `most` for a total, like a count."""
    finite = scores[numpy.isfinite(scores)]
    if len(finite) < 2 or not (mean := float(finite.mean())):
        return 1
    is_clear = abs(whole - mean) > _CLEAR_ERRORS * finite.std(ddof=1) / math.sqrt(len(finite))
    return min(max(whole / mean, 1), most) if is_clear else 1


@lru_cache(maxsize=2)
def _halves(units: int) -> NDArray[numpy.bool_]:
    """For each resample, whether each unit is drawn."""
    random = numpy.random.RandomState(_SEED)
    return numpy.array([random.permutation(units) < _half_of(units) for _ in range(RESAMPLES)])


@lru_cache(maxsize=2)
def _draws(units: int) -> Numbers:
    """For each resample, how often each unit is drawn. `RandomState` is the generator whose stream NumPy has frozen."""
    drawn = numpy.random.RandomState(_SEED).randint(units, size=(RESAMPLES, units))
    return numpy.array([numpy.bincount(each, minlength=units) for each in drawn], dtype=float)


def _padded(deviations: Numbers) -> NDArray[numpy.float32]:
    padded = numpy.full(RESAMPLES, numpy.nan, dtype=numpy.float32)
    padded[: len(deviations)] = numpy.where(numpy.isfinite(deviations), deviations, numpy.nan)
    return padded


def estimate_of(predictions: Predictions, metric: str, prompts: Prompts) -> Estimate | None:
    """From the rows' statistics, or else from the scores that a worker has resampled. None if there are neither."""
    if statistics := predictions.statistics.get(metric):
        return prompts.estimate(statistics.formula, numpy.array(statistics.values, dtype=float))
    stored = predictions.resampled
    if stored is None or (score := stored.scores.get(metric)) is None:
        return None
    deviations = prompts.deviations_of_halves(numpy.array(stored.resamples[metric], dtype=float), score)
    return Estimate(score, deviations, prompts.count)
