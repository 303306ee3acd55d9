"""What mattered in a sweep: the share of the variation among its runs that each parameter explains, by fANOVA."""

import functools
import json
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator

from tunefleet_common.protocol.importance import Basis, Importance, Share
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.statistics.parameters import Parameter, parameters_of

_SEED_KEYS = ("args.seed", "args.data_seed")
_FEWEST_CONFIGURATIONS = 8
_CONFIGURATIONS_PER_PARAMETER = 10
"""With fewer, the shares are called rough."""
_LEAST_FIT = 0.3
"""If a forest predicts less than this share of the variance of configurations that it has not seen, a note says so."""
_TREES, _DEPTH = 32, 8

Observations = tuple[tuple[str, float], ...]
"""Each configuration's values as JSON, and its outcome."""

_fitting = threading.Lock()
"""Pages that ask at the same time wait for one fit, and then find it in the cache."""


def importance_of(sweep: SweepView) -> Importance:
    """The same runs always give the same answer. A fit takes seconds, and the latest fits are cached."""
    runs = [run for run in sweep.ranking() if not (run.is_baseline or _why_left_out(run))]
    basis, basis_notes = _basis(sweep, runs)
    observations = _observations(runs, basis)
    with _fitting:
        fitted = _fitted(sweep.metric, basis, observations)
    notes = list(_notes_on_runs(sweep, runs, len(observations)))
    if not fitted.refusal:
        notes = [*_notes_on_ties(runs), *fitted.notes, *basis_notes, *notes]
    return fitted.model_copy(update={"notes": notes})


def _why_left_out(run: RunView) -> str | None:
    if run.start != "fresh":
        return "began from another run's training"
    if run.state in ("pruned", "diverged"):
        return None
    if run.state == "completed":
        return "ended without a score" if run.score is None else None
    return "failed" if run.state == "failed" else "had not reached the last step"


def _basis(sweep: SweepView, runs: list[RunView]) -> tuple[Basis, list[str]]:
    """Scores count only if all are from the last step, and no single one is most of the variance."""
    states, notes = Counter(run.state for run in runs), []
    if states["pruned"]:
        notes.append(
            f"{states['pruned']} of the {len(runs)} runs were pruned. Their scores are from earlier steps, and leaving "
            "them out would hide the values that did badly, so places in the ranking count instead of scores. "
            "A value that only slows the start may seem to matter more than it does."
        )
    if states["diverged"]:
        notes.append(
            f"{states['diverged']} of the {len(runs)} runs diverged and share the last place, so places in the "
            "ranking count instead of scores."
        )
    if not notes and (outlier := _outlier(runs)):
        notes.append(
            f"Run {outlier.id}, with {sweep.metric} {outlier.score:.4g}, is so far from the others that it would "
            "decide the shares alone, so places in the ranking count instead of scores."
        )
    return ("rank" if notes else "score"), notes


def _outlier(runs: list[RunView]) -> RunView | None:
    if len(runs) < _FEWEST_CONFIGURATIONS:
        return None
    mean = statistics.fmean(run.score or 0 for run in runs)
    squares = [((run.score or 0) - mean) ** 2 for run in runs]
    return runs[squares.index(max(squares))] if max(squares) > 2 / 3 * sum(squares) else None


def _places(ranking: list[RunView]) -> list[float]:
    """Equal runs share a place. Otherwise their order by id would pass for the effect of a grid's first parameter."""
    standings = [
        (run.state,)
        if run.state == "diverged"
        else (run.state, run.score, run.partial_score, run.step if run.state == "pruned" else 0)
        for run in ranking
    ]
    places = defaultdict(list)
    for place, standing in enumerate(standings):
        places[standing].append(place)
    shared = {standing: statistics.fmean(each) for standing, each in places.items()}
    return [shared[standing] for standing in standings]


def _observations(ranking: list[RunView], basis: Basis) -> Observations:
    """Runs that differ only in their seed are one configuration, with their mean outcome."""
    outcomes = _places(ranking) if basis == "rank" else [run.score or 0 for run in ranking]
    by_configuration = defaultdict(list)
    for run, outcome in sorted(zip(ranking, outcomes, strict=True), key=lambda pair: pair[0].id):
        values = {key: value for key, value in run.params.items() if key not in _SEED_KEYS}
        by_configuration[json.dumps(values, sort_keys=True)].append(outcome)
    return tuple((values, statistics.fmean(each)) for values, each in by_configuration.items())


def _notes_on_ties(counted: list[RunView]) -> Iterator[str]:
    if all(run.tied for run in counted):
        yield "All the runs are tied with the best, so the differences that these shares explain may be noise."


def _notes_on_runs(sweep: SweepView, counted: list[RunView], configurations: int) -> Iterator[str]:
    if configurations < len(counted):
        yield "Runs that differ only in their seed count once, with their mean."
    reasons = [_why_left_out(run) for run in sweep.runs if not run.is_baseline]
    for reason, count in Counter(filter(None, reasons)).items():
        yield f"Left out: {count} run{'s' * (count > 1)} that {reason}."
    if len(sweep.objective) > 1:
        yield f"This is about the first objective, {sweep.metric}."


@functools.lru_cache(maxsize=16)
def _fitted(metric: str, basis: Basis, observations: Observations) -> Importance:
    result = Importance(metric=metric, basis=basis, configurations=len(observations))
    outcomes = [outcome for _, outcome in observations]
    parameters, result.notes = parameters_of([json.loads(values) for values, _ in observations])
    result.refusal = _refusal(parameters, outcomes, result.notes)
    if result.refusal:
        return result
    outcomes = _standardized(outcomes)
    result.shares = _shares(parameters, outcomes)
    if len(outcomes) < _CONFIGURATIONS_PER_PARAMETER * len(parameters):
        result.notes.insert(
            0, f"{len(outcomes)} configurations are few for {len(parameters)} parameters, so the shares are rough."
        )
    if _fit_on_unseen(parameters, outcomes) < _LEAST_FIT:
        result.notes.insert(
            0, "These shares may be chance: a configuration's outcome can hardly be predicted from the others."
        )
    return result


def _refusal(parameters: list[Parameter], outcomes: list[float], notes: list[str]) -> str | None:
    needed = max(_FEWEST_CONFIGURATIONS, 2 * len(parameters))
    if len(outcomes) < needed:
        return (
            f"Telling what mattered takes at least {needed} configurations that have ended, and this sweep has "
            f"{len(outcomes)}."
        )
    if len(parameters) < 2:
        varied = f"only {parameters[0].name}" if parameters else "none"
        return " ".join([f"Telling what mattered takes two parameters that vary apart, and there is {varied}.", *notes])
    if len(set(outcomes)) == 1:
        return "All configurations did equally well, so no parameter mattered."
    return None


def _standardized(outcomes: list[float]) -> list[float]:
    """A tree stops splitting at a fixed small variance, which scores that differ only in late digits would be under."""
    mean, deviation = statistics.fmean(outcomes), statistics.pstdev(outcomes)
    return [(outcome - mean) / deviation for outcome in outcomes]


def _shares(parameters: list[Parameter], outcomes: list[float]) -> list[Share]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    columns = {each.name: each.coarse_levels for each in parameters}
    # fANOVA averages evenly over each range. With half a step beyond each end, all the levels weigh the same.
    ranges = {name: optuna.distributions.FloatDistribution(-0.5, max(each) + 0.5) for name, each in columns.items()}
    study = optuna.create_study()
    for index, outcome in enumerate(outcomes):
        values = {name: float(levels[index]) for name, levels in columns.items()}
        study.add_trial(optuna.trial.create_trial(params=values, distributions=ranges, value=outcome))
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=_TREES, max_depth=_DEPTH, seed=0)
    shares = evaluator.evaluate(study)  # `get_param_importances` would scale the shares up to a sum of 1.
    return [Share(parameter=name, importance=share) for name, share in shares.items()]


def _fit_on_unseen(parameters: list[Parameter], outcomes: list[float]) -> float:
    """fANOVA shares out the variance even of pure noise. The out-of-bag R² of a like forest tells the two apart."""
    from sklearn.ensemble import RandomForestRegressor

    rows = list(zip(*(each.coarse_levels for each in parameters), strict=True))
    forest = RandomForestRegressor(n_estimators=2 * _TREES, max_depth=_DEPTH, oob_score=True, random_state=0)
    return forest.fit(rows, outcomes).oob_score_
