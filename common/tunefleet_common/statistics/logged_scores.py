"""Says when the score that a run logged is far from the score of its rows, on which the intervals rest."""

import numpy

from tunefleet_common.statistics.measurements import Measurement

_SHARE_OF_SCORE, _SHARE_OF_ERROR = 0.02, 0.1
"""A gap matters if it is over both of these shares. The second keeps a score near 0 from making every gap matter."""
_USUAL_BATCH = 8


def material_gap(logged: float | None, measurement: Measurement | None) -> float:
    """How far the logged score is from the rows' score, or 0 if that does not matter."""
    if logged is None or measurement is None or (estimate := measurement.estimate) is None:
        return 0
    deviations = estimate.deviations[numpy.isfinite(estimate.deviations)]
    error = float(deviations.std()) if len(deviations) else 0
    gap = abs(logged - estimate.score)
    return gap if gap > max(_SHARE_OF_SCORE * abs(estimate.score), _SHARE_OF_ERROR * error, 1e-5) else 0


def about_gap(run: str, ranking_metric: str, logged: float | None, measurement: Measurement) -> str:
    """`run` is the run's name as it begins a sentence."""
    assert measurement.estimate is not None
    start, score = f"{run} is ranked with {ranking_metric} {logged:.4g}", f"{measurement.estimate.score:.4g}"
    if measurement.metric != ranking_metric:
        return f"{start}, but has {measurement.metric} {score}. To rank by that too, make it the objective."
    if measurement.is_users:
        return f"{start}, but the differences use {score}, which metrics.function gave for the same texts later."
    both = f"{start}, but the differences use its rows' score, {score}. TRL logs a mean of its batches' means"
    if (rows := measurement.equal_rows) is None:
        return f"{both}, which weighs the rows otherwise."
    size = max(size for size in range(1, _USUAL_BATCH + 1) if rows % size == 0)
    return (
        f"{both}, in which a short last batch counts too much. Set args.per_device_eval_batch_size so that the "
        f"batches divide the {rows:,} eval rows, as batches of {size} row{'s' * (size > 1)} do."
    )
