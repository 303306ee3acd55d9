"""Differences between scores on the same prompts, their 95% intervals, and which of many cannot be told from the best.

A difference is uncertain for two reasons: the eval prompts are a sample, and so are the seeds. The bootstrap gives the
first variance, and the spread between seeds the second. The interval is Student's, with Satterthwaite's degrees of
freedom, because the bootstrap's own percentiles are too narrow for few prompts.

SciPy is imported only for seeds and for several rivals, because the light client calls `difference` and has no SciPy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from tunefleet_common.statistics.formulas import Numbers
from tunefleet_common.statistics.resampling import Estimate
from tunefleet_common.statistics.student import t_quantile

_TAIL = 0.025
"""The chance that a 95% interval misses on one given side."""
_ERRATIC = 0.01
"""Seeds are erratic if the typical configuration would show so wide a spread with less than this chance."""

Seeds = Sequence[Estimate]
"""The estimates of one configuration: one for each of its seeds."""


@dataclass(frozen=True)
class Difference:
    value: float
    margin: float | None
    """Half the width of the interval. None if there are too few prompts for an interval."""

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.value - self.margin, self.value + self.margin)

    @property
    def is_tie(self) -> bool:
        return self.margin is None or abs(self.value) <= self.margin


@dataclass(frozen=True)
class _Variance:
    value: float
    freedom: float
    """The degrees of freedom of the estimate `value`."""

    def __add__(self, other: "_Variance") -> "_Variance":
        if not (self.value and other.value):
            return other if other.value else self
        total = self.value + other.value
        return _Variance(total, total**2 / (self.value**2 / self.freedom + other.value**2 / other.freedom))


_NO_VARIANCE = _Variance(0, math.inf)


def _over_prompts(deviations: NDArray[numpy.float32], prompts: int) -> _Variance | None:
    finite = deviations[numpy.isfinite(deviations)].astype(float)
    if prompts < 2 or len(finite) < 2:
        return None
    # The bootstrap's variance is too small by one part in `prompts`.
    value = float(finite.var(ddof=1)) * prompts / (prompts - 1)
    return _Variance(value, 1 / (1 / (prompts - 1) + 1 / (len(finite) - 1)))


def _pooled(variances: Sequence[_Variance]) -> _Variance:
    if not variances:
        return _NO_VARIANCE
    freedom = sum(each.freedom for each in variances)
    return _Variance(sum(each.value * each.freedom for each in variances) / freedom, freedom)


class _Configuration:
    """The mean of a configuration's seeds."""

    def __init__(self, seeds: Seeds, is_trained: bool = True) -> None:
        scores, deviations = numpy.array([each.score for each in seeds]), numpy.stack([e.deviations for e in seeds])
        self.seeds, self.prompts = len(seeds), min(each.prompts for each in seeds)
        self.score, self.deviations = float(scores.mean()), deviations.mean(axis=0)
        self.share_of_spread = 1 / self.seeds if is_trained else 0
        """How much of the variance between seeds is left in `score`."""
        self.spread: _Variance | None = None
        self.spread_from_prompts = 0.0
        """The part of `spread` that comes from each seed's luck with the prompts, which `deviations` holds too."""
        if self.seeds > 1:
            self.spread = _Variance(float(scores.var(ddof=1)), self.seeds - 1)
            luck = [_over_prompts(each - self.deviations, self.prompts) for each in deviations]
            self.spread_from_prompts = sum(each.value for each in luck if each) / (self.seeds - 1)


def _erratic_among(spreads: dict[_Configuration, _Variance]) -> dict[_Configuration, _Variance]:
    from scipy import special

    typical = numpy.median([each.value * each.freedom / special.chdtri(each.freedom, 0.5) for each in spreads.values()])
    return {
        configuration: spread
        for configuration, spread in spreads.items()
        if spread.value * spread.freedom > typical * special.chdtri(spread.freedom, _ERRATIC)
    }


class _SeedSpread:
    """Two or three seeds say little about their spread, so the configurations share one estimate of it.

    An erratic configuration keeps its own estimate, so that it does not widen the other intervals.
    """

    def __init__(self, configurations: Sequence[_Configuration]) -> None:
        spreads = {each: each.spread for each in configurations if each.spread}
        self._erratic = _erratic_among(spreads) if spreads else {}
        self._shared = _pooled([spread for each, spread in spreads.items() if each not in self._erratic])

    def between(self, first: _Configuration, second: _Configuration) -> _Variance:
        """What the choice of seeds adds to the variance of the difference of two means."""
        pair = (first, second)
        own = _pooled([each.spread for each in pair if each.spread])
        luck = [each.spread_from_prompts for each in pair if each.spread]
        value = max(own.value, self._shared.value) - (sum(luck) / len(luck) if luck else 0)
        freedom = min([self._shared.freedom, *(self._erratic[each].freedom for each in pair if each in self._erratic)])
        return _Variance(max(value, 0) * (first.share_of_spread + second.share_of_spread), freedom)


def _between_prompts(first: _Configuration, second: _Configuration) -> _Variance | None:
    """What the choice of prompts adds to the variance of the difference of two means."""
    prompts = min(first.prompts, second.prompts)
    if (variance := _over_prompts(first.deviations - second.deviations, prompts)) is None:
        return None
    # A few prompts may all differ alike by chance. Allow for one more prompt, on which the two do not differ.
    least = ((first.score - second.score) / prompts) ** 2
    return _Variance(max(variance.value, least), variance.freedom)


def _quantiles(freedoms: Numbers, rivals: int) -> Numbers:
    """Student's t for each of `freedoms`, with the tail divided among `rivals`."""
    if rivals <= 1:
        return numpy.array([t_quantile(freedom, 1 - _TAIL) for freedom in freedoms])
    from scipy import special

    return -special.stdtrit(freedoms, _TAIL / rivals)


def _margins(values: Numbers, errors: Numbers, freedoms: Numbers) -> Numbers:
    """Widens the intervals for the choice of the best, by Holm's method.

    Each configuration that is still tied could have been the lucky one, and so takes a share of the tail. One that has
    clearly lost takes none.
    """
    rivals = len(values)
    while True:
        margins = _quantiles(freedoms, rivals) * errors
        still_tied = int((abs(values) <= margins).sum())
        if still_tied >= rivals:
            return margins
        rivals = still_tied


def differences_to(best: Seeds, others: Sequence[Seeds], baselines: Sequence[Estimate] = ()) -> list[Difference]:
    """Each of `others`, and then of `baselines`, minus `best`.

    The intervals allow for `best` having been chosen by its score. A baseline is not trained, so no seed moves it.
    """
    leader, rivals = _Configuration(best), [_Configuration(each) for each in others]
    rivals += [_Configuration([each], is_trained=False) for each in baselines]
    spread = _SeedSpread([leader, *rivals])
    known = {
        each: variance + spread.between(each, leader) for each in rivals if (variance := _between_prompts(each, leader))
    }
    margins = _margins(
        numpy.array([each.score - leader.score for each in known]),
        numpy.sqrt([variance.value for variance in known.values()]),
        numpy.array([variance.freedom for variance in known.values()]),
    )
    margin_of = dict(zip(known, margins.tolist(), strict=True))
    return [Difference(each.score - leader.score, margin_of.get(each)) for each in rivals]


def difference(first: Estimate, second: Estimate) -> Difference:
    """`first` minus `second`, for two runs that were not chosen by their scores."""
    return differences_to([second], [[first]])[0]


def interval_of(estimate: Estimate) -> tuple[float, float] | None:
    """The 95% interval of one score, over the prompts. None if there is one prompt, or if all score the same."""
    variance = _over_prompts(estimate.deviations, estimate.prompts)
    if variance is None or math.sqrt(variance.value) <= abs(estimate.score) * 1e-9:
        return None
    margin = t_quantile(variance.freedom, 1 - _TAIL) * math.sqrt(variance.value)
    return estimate.score - margin, estimate.score + margin
