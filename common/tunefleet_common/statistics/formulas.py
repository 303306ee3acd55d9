"""Works out a score from the sums of its rows' statistics, for many resamples at once."""

import numpy
from numpy.typing import NDArray

from tunefleet_common.protocol.predictions import Formula

Numbers = NDArray[numpy.float64]


def scores_from(formula: Formula, sums: Numbers) -> Numbers:
    """The last axis of `sums` holds the statistics. A score is NaN where no row counts."""
    with numpy.errstate(divide="ignore", invalid="ignore"):
        return sums[..., 0] / sums[..., 1]
