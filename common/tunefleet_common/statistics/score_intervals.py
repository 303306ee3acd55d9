"""The 95% interval of one model's score, over the choice of eval prompts. It needs no SciPy, as in the light client."""

import math

import numpy

from tunefleet_common.statistics.resampling import Estimate


def student_quantile(freedom: int) -> float:
    """The 97.5% quantile of Student's t. With t = sqrt(freedom) * tan(a), the density of a is cos(a)^(freedom - 1)."""
    edges = numpy.linspace(0, min(math.pi / 2, 20 / math.sqrt(freedom)), 10_001)
    mass = numpy.cumsum(numpy.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(numpy.interp(0.95, mass / mass[-1], edges[1:]))


def interval_of(estimate: Estimate) -> tuple[float, float] | None:
    """None if the resamples show no spread: there is one prompt, or all prompts score the same."""
    deviations = estimate.deviations[numpy.isfinite(estimate.deviations)].astype(float)
    if estimate.prompts < 2 or len(deviations) < 2 or deviations.std() <= abs(estimate.score) * 1e-9:
        return None
    # The bootstrap's variance is too small by one part in `prompts`.
    error = math.sqrt(deviations.var(ddof=1) * estimate.prompts / (estimate.prompts - 1))
    margin = student_quantile(estimate.prompts - 1) * error
    return estimate.score - margin, estimate.score + margin
