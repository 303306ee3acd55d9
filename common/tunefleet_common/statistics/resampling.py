"""The bootstrap over prompts. Evaluations of the same rows get the same resamples, so their scores are in pairs."""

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


@dataclass(frozen=True)
class Estimate:
    """A score, and how it would move with another sample of prompts."""

    score: float
    deviations: NDArray[numpy.float32]
    """The score on each resample, minus `score`. NaN where a resample has no score."""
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

    def estimate(self, formula: Formula, statistics: Numbers) -> Estimate | None:
        """`statistics` has a row for each eval row. None if the rows give no finite score."""
        score = float(scores_from(formula, statistics.sum(axis=0)))
        if not numpy.isfinite(score):
            return None
        sums = numpy.zeros((self._units, statistics.shape[1]))
        numpy.add.at(sums, self._unit_of_row, statistics)
        resampled = scores_from(formula, _draws(self._units) @ sums)
        counted = len(numpy.unique(self.of_row[statistics.any(axis=1)]))
        return Estimate(score, _deviations(resampled, score), counted)

    def resamples(self) -> Iterator[Indices]:
        """Yields the rows of each resample, for a score that does not follow from sums."""
        rows = numpy.arange(len(self.of_row))
        for times_drawn in _draws(self._units):
            yield rows.repeat(times_drawn[self._unit_of_row].astype(int))


@lru_cache(maxsize=2)
def _draws(units: int) -> Numbers:
    """For each resample, how often each unit is drawn. `RandomState` is the generator whose stream NumPy has frozen."""
    drawn = numpy.random.RandomState(_SEED).randint(units, size=(RESAMPLES, units))
    return numpy.array([numpy.bincount(each, minlength=units) for each in drawn], dtype=float)


def _deviations(resampled: Numbers, score: float) -> NDArray[numpy.float32]:
    deviations = numpy.full(RESAMPLES, numpy.nan, dtype=numpy.float32)
    deviations[: len(resampled)] = numpy.where(numpy.isfinite(resampled), resampled - score, numpy.nan)
    return deviations


def estimate_of(predictions: Predictions, metric: str, prompts: Prompts) -> Estimate | None:
    """From the rows' statistics, or else from the scores that a worker has resampled. None if there are neither."""
    if statistics := predictions.statistics.get(metric):
        return prompts.estimate(statistics.formula, numpy.array(statistics.values, dtype=float))
    stored = predictions.resampled
    if stored is None or (score := stored.scores.get(metric)) is None:
        return None
    return Estimate(score, _deviations(numpy.array(stored.resamples[metric], dtype=float), score), prompts.count)
