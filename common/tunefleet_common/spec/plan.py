"""Turns a spec into a plan: the sweep's settings, the space that it searches, and checked configurations."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunefleet_common.errors import Fault, SpecError, dotted
from tunefleet_common.limits import MAX_FAULTS, MAX_RUNS, MAX_SWEEP_BYTES
from tunefleet_common.spec import (
    baselines,
    budgets,
    evaluation_only,
    objectives,
    seeds,
    selection,
    space,
    trainer_classes,
)
from tunefleet_common.spec.by_content import flat_by_content
from tunefleet_common.spec.catalog import Catalog, field_faults
from tunefleet_common.spec.comparability import comparability_warnings, deciding_args
from tunefleet_common.spec.config import RUN_KEYS, RunConfig
from tunefleet_common.spec.conflicts import conflicts
from tunefleet_common.spec.data_spec import Mixture
from tunefleet_common.spec.ignored_settings import ineffective_settings
from tunefleet_common.spec.long_forms import normalize
from tunefleet_common.spec.pasted_settings import translate
from tunefleet_common.spec.policies import Direction
from tunefleet_common.spec.run_count import SpaceMeasurer, SpaceSize
from tunefleet_common.spec.size_limits import require_bounded
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import digest
from tunefleet_common.spec.sweep_settings import SweepSettings
from tunefleet_common.spec.templates import templates_of
from tunefleet_common.spec.trainers import DEFAULT_TRAINER, NO_TRAINER, TRAINERS
from tunefleet_common.spec.validation_errors import validate


@dataclass(frozen=True)
class Plan:
    settings: SweepSettings
    objective: dict[str, Direction]
    template: Tree
    """A choice among the entries of `configs`, each merged into the rest of the spec."""
    runs: list[RunConfig]
    """A grid's configurations. For a search, enough of them to show each option and each end of a range.

    With `seeds` these have no seed yet, and each stands for several runs.
    """
    values: list[Tree]
    """The values of each of `runs`, as the spec writes them."""
    warnings: list[str]
    pasted_warnings: list[str]
    """Those of `warnings` that say how a pasted setting has been translated."""

    @cached_property
    def baselines(self) -> list[Tree]:
        """The values of the runs that the spec's `baselines` add."""
        if not self.settings.baselines:
            return []
        return baselines.values_for(self.settings.baselines, self.values, self.scoring_args)

    @cached_property
    def scoring_args(self) -> set[str]:
        """The `args` that change what the first objective measures."""
        if not self.runs:
            return set()
        metric = next(iter(self.objective))
        return deciding_args(self.runs[0].trainer_info, metric, list(map(flat_by_content, self.runs)))

    @property
    def baseline_runs(self) -> list[RunConfig]:
        return [config for values in self.baselines if (config := as_config(self.settings.trainer, values, []))]


def parents_of(runs: Iterable[RunConfig]) -> list[str]:
    return list(dict.fromkeys(model.sweep for run in runs for model in run.models if model.sweep))


def make_plan(spec: Tree, catalog: Catalog) -> Plan:
    """Raises a SpecError that holds every fault in the spec."""
    require_bounded(spec)
    if faults := list(itertools.islice(space.searched_faults(spec), MAX_FAULTS + 1)):
        raise SpecError(faults)
    written = {key: value for key, value in normalize(spec).items() if value is not None}
    if spec.get("trainer") == NO_TRAINER and "prune" not in spec:
        written["prune"] = {"method": "racing"}
    pasted = translate(written, catalog, SweepSettings.model_fields)
    spec = pasted.spec
    settings = validate(SweepSettings, {key: spec[key] for key in spec if key not in RUN_KEYS}, faults, RUN_KEYS)
    templates, space_sizes = _measured(templates_of(spec, faults), faults)
    is_grid = settings is not None and settings.search.method == "grid"
    if settings:
        faults += _search_faults(settings, written, space_sizes)
    # The runs of a sweep whose own settings are wrong are still checked, so that one message holds it all.
    whole = is_grid and not any(fault.path in ((), ("search", "method")) for fault in faults)
    candidates = (
        (index, values)
        for index, template in templates.items()
        for values in (space.expand(template) if whole else space.cover(template))
    )
    found = list(_checked(spec.get("trainer"), candidates, catalog, faults))
    distinct = list({digest(config): (config, values) for config, values in found}.values())
    runs = [config for config, _ in distinct]
    for metric in settings.objective or () if settings else ():
        faults += objectives.objective_faults(metric, runs) if len(faults) <= MAX_FAULTS else ()
    if settings and settings.seeds:
        faults += seeds.clash_faults(runs)
    if settings and runs:
        faults += _ranking_faults(settings, runs)
    if settings and settings.name in parents_of(runs):
        faults.append(Fault(("model", "sweep"), "a sweep cannot start from itself. Give one of the two another name."))
    if faults or pasted.faults or settings is None:
        raise SpecError(pasted.as_written(faults))
    objective = settings.objective or objectives.default_objective(runs)
    warnings = [*pasted.warnings, *run_warnings(runs, objective)]
    if is_grid and (repeats := len(found) - len(runs)):
        warnings.insert(0, f"{repeats} of the configurations repeat an earlier one; each is trained once.")
    template, values = {"choice": list(templates.values())}, [each for _, each in distinct]
    plan = Plan(settings, objective, template, runs, values, warnings, pasted.warnings)
    warnings += baselines.range_warnings(template, plan.scoring_args) if settings.baselines else []
    return plan


def _ranking_faults(settings: SweepSettings, runs: list[RunConfig]) -> Iterator[Fault]:
    """What keeps the sweep's own settings from working with these runs and the objective."""
    yield from evaluation_only.sweep_faults(runs, settings.prune, settings.select, settings.cadence)
    if settings.budget:
        yield from budgets.faults(settings.budget, settings.prune, runs, settings.runs_per_configuration)
    metric = next(iter(settings.objective or objectives.default_objective(runs)), None)
    if metric is None:
        if runs[0].metrics:
            problem = "say which value of metrics.function ranks the runs, as in {eval_accuracy: max}."
            yield Fault(("objective",), problem)
        return
    if settings.select == "best":
        yield from selection.select_faults(metric, runs)
    if settings.baselines:
        yield from baselines.faults(settings.baselines, metric, runs)


def _checked(
    trainer: Any, candidates: Iterable[tuple[int, Tree]], catalog: Catalog, faults: list[Fault]
) -> Iterator[tuple[RunConfig, Tree]]:
    """Yields the valid runs and adds each distinct fault to `faults`. Stops past `MAX_FAULTS`."""
    known = set(map(str, faults))
    for entry, values in candidates:
        found: list[Fault] = []
        if config := check_run(trainer, values, catalog, found, entry):
            yield config, values
        faults += [fault for fault in found if str(fault) not in known]
        known.update(map(str, found))
        if len(known) > MAX_FAULTS:
            return


def as_config(trainer: str, values: Tree, faults: list[Fault]) -> RunConfig | None:
    if trainer == NO_TRAINER:
        values = evaluation_only.with_optional_keys(values)
    return validate(
        RunConfig, {key: values[key] for key in values if values[key] is not None} | {"trainer": trainer}, faults, []
    )


def check_run(
    trainer: Any, values: Tree, catalog: Catalog, faults: list[Fault], entry: int | None = None
) -> RunConfig | None:
    """Adds one run's faults to `faults`. `entry` is the index in `configs` that the run came from."""
    trainer = trainer if isinstance(trainer, str) and trainer in (*TRAINERS, NO_TRAINER) else None
    found: list[Fault] = []
    config = as_config(trainer or DEFAULT_TRAINER, values, found)
    args_fields = trainer_classes.args_fields(catalog, trainer, values) if trainer in TRAINERS else None
    for block, fields in (("args", args_fields), ("lora", catalog["lora"])):
        if fields and trainer != NO_TRAINER and isinstance(values.get(block), dict):
            wrong = field_faults(block, values[block], fields, trainer or DEFAULT_TRAINER, catalog)
            found += itertools.islice(wrong, MAX_FAULTS + 1)
    if config and trainer:
        found += [*conflicts(config), *_repeated_eval_rows(config), *selection.load_best_faults(config)]
    faults += [Fault(fault.path, fault.message, entry) for fault in found]
    return config


def _repeated_eval_rows(config: RunConfig) -> Iterator[Fault]:
    for position, entry in enumerate(config.data.eval.root if isinstance(config.data.eval, Mixture) else ()):
        if entry.repeat > 1:
            problem = "eval rows are never repeated. Remove this, or give a share of the rows, such as 0.5."
            yield Fault(("data", "eval", position, "repeat"), problem)


def _measured(templates: Iterable[tuple[int, Tree]], faults: list[Fault]) -> tuple[dict[int, Tree], list[SpaceSize]]:
    """Measures each template. Raises a SpecError as soon as checking each option once would take too many runs."""
    measurer = SpaceMeasurer()
    kept, space_sizes = {}, []
    runs = size = 0
    for index, template in templates:
        kept[index] = template
        space_size = measurer.measure(template)
        space_sizes.append(space_size)
        runs += space_size.covering
        size += space_size.covering * space_size.size
        if runs > MAX_RUNS:
            problem = f"the spec lists more configurations than a sweep can have runs: the limit is {MAX_RUNS:,}."
            raise SpecError([*faults, Fault((), f"{problem} List fewer, or search a range.")])
        if too_large := list(_size_faults(runs, size)):
            raise SpecError([*faults, *too_large])
    return kept, space_sizes


def _size_faults(runs: int, size: int) -> Iterator[Fault]:
    if runs > MAX_RUNS:
        count = f"{runs:,}" if runs < 10**15 else "over 10^15"
        yield Fault((), f"the spec makes {count} runs, and the limit is {MAX_RUNS:,}. Ask for fewer.")
    elif size > MAX_SWEEP_BYTES:
        problem = f"the runs' configurations together are larger than the limit of {MAX_SWEEP_BYTES >> 20} MiB."
        yield Fault((), f"{problem} Ask for fewer runs, or keep long texts in files.")


def _search_faults(settings: SweepSettings, spec: Tree, space_sizes: list[SpaceSize]) -> Iterator[Fault]:
    search, times = settings.search, settings.runs_per_configuration
    if search.method != "grid" and search.trials is None:
        yield Fault(("search", "trials"), f"a {search.method} search needs the number of runs to try, such as 20.")
    elif search.method != "grid" and search.trials:
        runs = search.trials * times
        yield from _size_faults(runs, runs * max((each.size for each in space_sizes), default=0))
    else:
        runs = times * sum(each.combinations for each in space_sizes)
        yield from _size_faults(runs, times * sum(each.combinations * each.size for each in space_sizes))
        if search.trials:
            yield Fault(("search", "trials"), "a grid tries every combination. Set search.method to random or tpe.")
        for path in space.range_paths(spec):
            problem = f"a grid takes only choices, and {dotted(path)} is a range. Set this to random or tpe."
            yield Fault(("search", "method"), problem)


def run_warnings(runs: list[RunConfig], objective: Iterable[str]) -> list[str]:
    """Warns of settings that do nothing, and of settings that make these runs' scores incomparable."""
    unlike = comparability_warnings(runs[0].trainer_info, objective, list(map(flat_by_content, runs)))
    return [*ineffective_settings(runs), *unlike]
