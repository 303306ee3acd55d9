"""Draws configurations from a spec's choices and ranges, through optuna.

The search keeps no state. Each draw follows from the seed, the draw's number and the runs so far, so a restart neither
repeats nor loses a trial.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tunefleet_common.protocol.views import badness
from tunefleet_common.spec import space
from tunefleet_common.spec.by_content import by_content
from tunefleet_common.spec.policies import Direction, Search
from tunefleet_common.spec.strict import digest

_DRAWS = 200
"""How often a draw may repeat an earlier run before the space counts as exhausted."""
_TPE_DRAWS = 3

Point = dict[str, tuple[Any, Any]]
"""For each searched value that a run has, its distribution and what was drawn from it."""


@dataclass(frozen=True)
class Trial:
    values: space.Tree
    """The run's values, after `by_content`."""
    outcome: Literal["open", "completed", "pruned", "diverged", "void"]
    scores: Sequence[float | None] = ()
    progress: float = 0


def _distribution(value: space.Tree) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    ((kind, body),) = value.items()
    if kind == "choice":
        return CategoricalDistribution(range(len(body)))
    return IntDistribution(*body) if kind == "randint" else FloatDistribution(*body, log=kind == "loguniform")


def _draw(template: Any, trial: Any, name: str) -> Any:
    """Draws the template's values. A choice nested in an option is drawn only when that option is chosen.

    For that purpose, the nested choice's name includes the option's index.
    """
    if space.is_choice(template):
        index = trial.suggest_categorical(name, range(len(template["choice"])))
        return _draw(template["choice"][index], trial, f"{name}[{index}]")
    if kind := space.range_kind(template):
        if kind == "randint":
            return trial.suggest_int(name, *template[kind])
        return trial.suggest_float(name, *template[kind], log=kind == "loguniform")
    if isinstance(template, dict):
        return {key: _draw(value, trial, f"{name}.{key}") for key, value in template.items()}
    if isinstance(template, list):
        return [_draw(value, trial, f"{name}.{index}") for index, value in enumerate(template)]
    return template


def locate(template: Any, values: Any, name: str = "") -> Point | None:
    """Where `values` lie in the template's space, or None if they lie outside it."""
    if space.is_choice(template):
        for index, option in enumerate(template["choice"]):
            if (point := locate(option, values, f"{name}[{index}]")) is not None:
                return {name: (template, index)} | point
        return None
    if kind := space.range_kind(template):
        fits = type(values) in ((int,) if kind == "randint" else (int, float))
        return {name: (template, values)} if fits and template[kind][0] <= values <= template[kind][1] else None
    if isinstance(template, list) and isinstance(values, list):
        template, values = dict(enumerate(template)), dict(enumerate(values))
    if not isinstance(template, dict) or not isinstance(values, dict):
        return {} if template == values else None
    points = [locate(template.get(key), values.get(key), f"{name}.{key}") for key in template.keys() | values.keys()]
    return None if None in points else {name: each for point in points for name, each in (point or {}).items()}


def template_by_content(template: space.Tree) -> space.Tree:
    return {"choice": list(map(by_content, template["choice"]))}


def propose(
    template: space.Tree, search: Search, objective: Mapping[str, Direction], past: Sequence[Trial]
) -> Iterator[space.Tree]:
    """Yields values for new runs, each different from all earlier runs. Stops when the space is exhausted."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["minimize"] * len(objective))
    if search.method == "tpe":
        _tell(study, template_by_content(template), objective, past)
    seen = {digest(trial.values) for trial in past}
    while True:
        for attempt in range(_DRAWS):
            seed = int(digest(search.seed, len(seen), attempt)[:8], 16)
            learning = search.method == "tpe" and attempt < _TPE_DRAWS
            study.sampler = (optuna.samplers.TPESampler if learning else optuna.samplers.RandomSampler)(seed=seed)
            values = _draw(template, trial := study.ask(), "")
            if digest(by_content(values)) not in seen:
                break
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            return
        seen.add(digest(by_content(values)))
        yield values  # The optuna trial stays open, which steers the next draws away from these values.


def _tell(study: Any, template: space.Tree, objective: Mapping[str, Direction], past: Sequence[Trial]) -> None:
    """Adds past runs to the study. Pruned runs rank below completed runs, by progress, and diverged runs last."""
    from optuna.trial import TrialState, create_trial

    for trial in past:
        if trial.outcome == "void" or (point := locate(template, trial.values)) is None:
            continue
        costs = [
            float(badness(score, direction)) for score, direction in zip(trial.scores, objective.values(), strict=False)
        ]
        outcome: dict[str, Any] = {"state": TrialState.RUNNING}
        if trial.outcome == "completed":
            outcome = {"state": TrialState.COMPLETE, "values": costs}
        elif trial.outcome != "open":
            # With several objectives, optuna takes no values from before a trial's end.
            has_score = trial.outcome == "pruned" and len(objective) == 1
            reached = {round(trial.progress * 1000): costs[0]} if has_score else {}
            outcome = {"state": TrialState.PRUNED, "intermediate_values": reached}
        params = {name: drawn for name, (_, drawn) in point.items()}
        distributions = {name: _distribution(searched) for name, (searched, _) in point.items()}
        study.add_trial(create_trial(params=params, distributions=distributions, **outcome))
