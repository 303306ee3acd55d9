"""A spec's `baselines`: runs that score the starting model as it is, or with solved examples in its prompts."""

from collections.abc import Collection, Iterator, Sequence

from tunefleet_common.errors import Fault
from tunefleet_common.limits import MAX_EXAMPLES
from tunefleet_common.spec import mixtures, space
from tunefleet_common.spec.config import Baseline, RunConfig
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import digest

_FORMS = "untuned, or {few_shot: N} with N from 1 to " + str(MAX_EXAMPLES)
_TARGETS = ("target_modules", "target_parameters")
_OF_TRAINING = ("lora", "args", "devices_per_run")


def in_long_form(listed: object) -> list[Baseline]:
    """Raises a ValueError that says what is wrong."""
    found = []
    for each in listed if isinstance(listed, list) else [listed]:
        examples = each.get("few_shot") if isinstance(each, dict) and len(each) == 1 else None
        if each == "untuned":
            examples = 0
        elif type(examples) is not int or not 0 < examples <= MAX_EXAMPLES:
            raise ValueError(f"a baseline is {_FORMS}")
        found.append(Baseline(few_shot=examples))
    return list(dict.fromkeys(found))


def faults(baselines: Sequence[Baseline], metric: str, runs: list[RunConfig]) -> Iterator[Fault]:
    """What keeps these baselines from being ranked by `metric`."""
    trainer, has_examples = runs[0].trainer_info, any(each.few_shot for each in baselines)
    traits = trainer.traits_of(metric.removeprefix("eval_")) or set()
    if not metric.startswith("eval_"):
        problem = f"a baseline is not trained, and the objective {metric} comes from training."
        yield Fault(("baselines",), f"{problem} Give data.eval and an objective that begins with eval_.")
    elif "relative" in traits and not all(run.reference for run in runs):
        problem = f"{metric} is measured against the starting model, so it cannot score that model."
        yield Fault(("baselines",), f"{problem} Rank by a value from metrics, or remove baselines.")
    if has_examples and trainer.is_scorer:
        yield Fault(("baselines",), "a reward model writes no answers, so examples cannot prompt it. Remove few_shot.")
    if has_examples and any(run.data.train is None for run in runs):
        yield Fault(("baselines",), "few_shot takes its examples from data.train. Give that too.")
    if not trainer.trains and not all(each.few_shot for each in baselines):
        yield Fault(("baselines",), "with trainer: none, every run is untuned already. Remove untuned.")


def values_for(baselines: Sequence[Baseline], configurations: list[Tree], scoring_args: Collection[str]) -> list[Tree]:
    """The values of the baselines' runs: each baseline once for each starting model and way of scoring."""
    found: dict[str, Tree] = {}
    for values in configurations:
        for baseline in baselines:
            own = _with_neutral_adapter(values) | {"baseline": baseline.model_dump()}
            found.setdefault(identity(own, scoring_args), own)
    return list(found.values())


def identity(values: Tree, scoring_args: Collection[str]) -> str:
    """Equal for baselines that differ only in how the runs beside them are trained."""
    scored_by = {key: value for key, value in values.items() if key not in _OF_TRAINING}
    scored_by["args"] = {key: value for key, value in (values.get("args") or {}).items() if key in scoring_args}
    scored_by = space.rewrite(scored_by, "data.train", mixtures.without_repeats)
    data = {key: value for key, value in scored_by["data"].items() if key != "limit"}
    if not (values["baseline"]["few_shot"] or isinstance(data["eval"], float)):
        del data["train"]
    return digest({key: value for key, value in scored_by.items() if value is not None} | {"data": data})


def range_warnings(template: Tree, scoring_args: Collection[str]) -> list[str]:
    """A search's draws are not known when the baselines are made."""
    ranges = [[key for key in path if key != "choice" and isinstance(key, str)] for path in space.range_paths(template)]
    return [
        f"The baselines are scored only at the ends of the range of {'.'.join(keys)}, so no run is scored quite as "
        "they are. Give a choice instead."
        for keys in ranges
        if keys[-1] in scoring_args or not (keys[0] in _OF_TRAINING or keys[-1] in ("limit", "repeat"))
    ]


def _with_neutral_adapter(values: Tree) -> Tree:
    """An adapter with PEFT's defaults adds exactly zero. With it, a baseline loads the base that the runs share."""
    if values.get("lora") is None:
        return values
    return values | {"lora": {key: values["lora"][key] for key in _TARGETS if key in values["lora"]}}
