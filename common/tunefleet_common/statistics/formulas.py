"""Works out a score from the sums of its rows' statistics, for many resamples at once."""

from collections.abc import Callable

import numpy
from numpy.typing import NDArray

from tunefleet_common.protocol.predictions import Formula

Numbers = NDArray[numpy.float64]

_BLEU_ORDERS = 4
_CHRF_BETA = 2


def _ratio(sums: Numbers) -> Numbers:
    """From a sum and a count."""
    return sums[..., 0] / sums[..., 1]


def _difference(sums: Numbers) -> Numbers:
    """From the statistics of two ratios."""
    return _ratio(sums[..., :2]) - _ratio(sums[..., 2:])


def _bleu(sums: Numbers) -> Numbers:
    """sacrebleu's corpus BLEU, from the text's and the reference's length, each order's matches, and its n-grams."""
    length, reference_length = sums[..., 0], sums[..., 1]
    matches, ngrams = sums[..., 2 : 2 + _BLEU_ORDERS], sums[..., 2 + _BLEU_ORDERS :]
    # The first order without a match counts as half a match, the second as a quarter, and so on.
    smoothed = numpy.where(matches > 0, matches, 0.5 ** numpy.cumsum(matches == 0, axis=-1))
    precision = numpy.exp(numpy.log(smoothed / ngrams).mean(axis=-1))
    brevity_penalty = numpy.exp(numpy.minimum(0, 1 - reference_length / length))
    is_above_zero = matches.any(axis=-1) & ngrams.all(axis=-1)
    return _where_counted(sums, numpy.where(is_above_zero, 100 * brevity_penalty * precision, 0))


def _chrf(sums: Numbers) -> Numbers:
    """sacrebleu's chrF, from each order's n-grams in the text, n-grams in the reference, and matches."""
    in_text, in_reference, matches = sums[..., 0::3], sums[..., 1::3], sums[..., 2::3]
    is_present = (in_text > 0) & (in_reference > 0)
    orders = is_present.sum(axis=-1)
    precision = numpy.where(is_present, matches / in_text, 0).sum(axis=-1) / orders
    recall = numpy.where(is_present, matches / in_reference, 0).sum(axis=-1) / orders
    f_score = (1 + _CHRF_BETA**2) * precision * recall / (_CHRF_BETA**2 * precision + recall)
    return _where_counted(sums, numpy.where(matches.any(axis=-1), 100 * f_score, 0))


def _where_counted(sums: Numbers, scores: Numbers) -> Numbers:
    return numpy.where(sums.any(axis=-1), scores, numpy.nan)


_FORMULAS: dict[Formula, Callable[[Numbers], Numbers]] = {
    "ratio": _ratio,
    "difference": _difference,
    "bleu": _bleu,
    "chrf": _chrf,
}


def scores_from(formula: Formula, sums: Numbers) -> Numbers:
    """The last axis of `sums` holds the statistics. A score is NaN where no row counts."""
    with numpy.errstate(divide="ignore", invalid="ignore"):
        return _FORMULAS[formula](sums)
