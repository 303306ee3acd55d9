"""Orders configurations by how likely they are to win, from their scores, their warm-ups and their values.

The models see only places, not scores, so one set of constants serves any metric, and an outlier bends nothing.
"""

import math
from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from tunefleet_common.spec.looks import LOOKS, STAGES, WIDTH
from tunefleet_common.spec.policies import rung_step
from tunefleet_common.statistics.parameters import parameters_of
from tunefleet_controller.rounds.contenders import Contender

Numbers = NDArray[numpy.float64]

_FIRST, _SECOND = LOOKS[:2]
_TRUST_IN_FIRST_LOOK = 1
"""The slope of the second look on the first that is assumed wherever no similar configuration says otherwise."""
_WEIGHT_OF_OTHER_VALUES = 0.3
"""How much a value counts toward similarity, beside the learning rate and the first look, which count as 1."""
_LENGTH_SCALE, _NOISE = 1.5, 0.1
_MOST_EXAMPLES = 500
"""A Gaussian process takes cubic time."""


def by_promise(candidates: Sequence[Contender], everyone: Sequence[Contender]) -> list[Contender]:
    """Those that have come furthest first, and within a stage the most promising first."""
    outlooks: dict[Contender, float] = {}
    for stage in [stage for stage in STAGES if any(each.stage == stage for each in candidates)]:
        scored = [each for each in everyone if stage in each.costs]
        places = _allowing_for_warm_up(scored, stage)
        if stage == _FIRST:
            places = _hopes_for_second_look(scored, places)
        outlooks |= {each: place for each, place in zip(scored, places, strict=True) if each.stage == stage}
    return sorted(
        candidates, key=lambda each: (-each.stage, math.isinf(each.costs[each.stage]), outlooks[each], each.id)
    )


def _places(costs: Sequence[float]) -> Numbers:
    """Each cost's place, as a quantile of the normal distribution. Lower is better."""
    from scipy.stats import norm, rankdata  # SciPy and scikit-learn would slow the controller's start.

    return norm.ppf((rankdata(costs) - 0.5) / len(costs))


def _standardized(values: Numbers) -> Numbers:
    return (values - values.mean()) / (values.std() or 1)


def _share_of_full_rate(contender: Contender, stage: float) -> float:
    """The mean of the learning rate up to the stage, as a share of its peak, as far as a warm-up lowers it."""
    args = contender.config.args if contender.config else {}
    total, warm_up = contender.all_seeds[0].total_steps or 1, args.get("warmup_steps") or 0
    if args.get("lr_scheduler_type") == "constant" or not warm_up:
        return 1
    steps, warm_up = rung_step(stage, total), warm_up if warm_up >= 1 else math.ceil(warm_up * total)
    return steps / (2 * warm_up) if steps <= warm_up else 1 - warm_up / (2 * steps)


def _allowing_for_warm_up(scored: Sequence[Contender], stage: float) -> Numbers:
    """The places, without the lag that a regression over all the configurations puts down to their warm-ups."""
    from sklearn.linear_model import Ridge

    places = _places([each.costs[stage] for each in scored])
    lags = numpy.array([-math.log(_share_of_full_rate(each, stage)) for each in scored])
    if stage == 1 or not lags.any():
        return places
    (slope,) = Ridge().fit(lags[:, None], places).coef_
    return places - max(0, slope) * lags


def _hopes_for_second_look(scored: Sequence[Contender], first_places: Numbers) -> Numbers:
    """An optimistic guess at each place, from the second looks of similar configurations.

    The quickest starters may have too high a learning rate. Once some of them have fallen back, their like are avoided.
    """
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern

    known = [index for index, each in enumerate(scored) if _SECOND in each.costs or each.has_diverged]
    if len(known := known[:_MOST_EXAMPLES]) < 2:
        return _with_probes(first_places)
    first = _standardized(first_places)
    features = numpy.column_stack([first, *_values(scored)])
    assumed = _TRUST_IN_FIRST_LOOK * (first - first[known].mean())
    second = _places([scored[index].costs.get(_SECOND, math.inf) for index in known])
    process = GaussianProcessRegressor(Matern(_LENGTH_SCALE, nu=2.5), alpha=_NOISE, optimizer=None)
    surprise, doubt = process.fit(features[known], second - assumed[known]).predict(features, return_std=True)
    return assumed + surprise - doubt


def _with_probes(first_places: Numbers) -> Numbers:
    """Puts a sample of the better half first, dense at the top. The very top may all fall back."""
    order = numpy.argsort(first_places, kind="stable")
    gaps = max(0, len(order) / 2 - WIDTH) * numpy.linspace(0, 1, WIDTH) ** 3
    probes = order[(numpy.arange(WIDTH) + gaps).round().astype(int)[: len(order)]]
    places = first_places.copy()
    places[probes] -= numpy.ptp(first_places) + 1
    return places


def _values(scored: Sequence[Contender]) -> list[Numbers]:
    """Columns for the values in which the configurations differ."""
    flats = [each.config.flat() if each.config else {} for each in scored]
    parameters, _ = parameters_of([{key: flat[key] for key in flat if key != "args.seed"} for flat in flats])
    columns = []
    for parameter in parameters:
        levels = numpy.array(parameter.levels, dtype=float)
        weight = 1 if "args.learning_rate" in parameter.keys else _WEIGHT_OF_OTHER_VALUES
        if parameter.is_ordered:
            columns.append(weight * _standardized(levels))
        else:
            columns += [weight * math.sqrt(2) * (levels == level) for level in range(parameter.count)]
    return columns
