"""A spec's templates: its runs before their choices are made, written so that equal runs are spelt alike."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tunefleet_common.errors import Fault, SpecError
from tunefleet_common.limits import MAX_FAULTS, MAX_RUNS
from tunefleet_common.spec import mixtures, seeds, space
from tunefleet_common.spec.by_content import without_kwargs
from tunefleet_common.spec.config import RUN_KEYS, Metrics, ModelSpec
from tunefleet_common.spec.data_spec import DataSpec, HubData
from tunefleet_common.spec.key_patterns import ENTRY_KEYS, FUNCTION_KEYS, MODEL_KEYS, SOURCE_KEYS
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import Strict

_BLOCKS: dict[str, type[Strict]] = {
    "data": DataSpec,
    "metrics": Metrics,
    **dict.fromkeys(SOURCE_KEYS, HubData),
    **dict.fromkeys(MODEL_KEYS, ModelSpec),
}


def _with_plain_kwargs(function: Any) -> Any:
    """Makes a choice of whole `kwargs` a choice of functions, and drops empty ones, so that a run has one spelling."""
    if not space.is_function(function):
        return function
    bare = without_kwargs(function)
    return space.for_each_option(
        function.get("kwargs"), lambda kwargs: bare if kwargs in (None, {}) else bare | {"kwargs": kwargs}
    )


def templates_of(spec: Tree, faults: list[Fault]) -> Iterator[tuple[int, Tree]]:
    """Each entry of `configs`, merged into the rest of the spec."""
    shared = {key: spec[key] for key in spec if key in RUN_KEYS}
    entries = spec.get("configs")
    for index, entry in enumerate(entries if isinstance(entries, list) and entries else [{}]):
        if not isinstance(entry, dict):
            continue
        for key in [key for key in entry if key not in RUN_KEYS][: max(0, MAX_FAULTS + 1 - len(faults))]:
            problem = "this holds for the whole sweep. Move it to the top of the spec."  # Unknown keys are gone by now.
            faults.append(Fault(("configs", index, key), problem))
        try:
            template = space.overlay(shared, {key: entry[key] for key in entry if key in RUN_KEYS})
        except SpecError as error:
            faults += [Fault(fault.path, fault.message, index) for fault in error.faults]
            continue
        template = space.rewrite_all(template, FUNCTION_KEYS, _with_plain_kwargs)
        template = space.rewrite_all(template, ENTRY_KEYS, mixtures.with_repeat)
        template = space.rewrite_all(template, MODEL_KEYS, _by_rank)
        if repr(template.get("devices_per_run")) == "1":  # As `_without_defaults` does for a block.
            template = {key: value for key, value in template.items() if key != "devices_per_run"}
        for key, model in _BLOCKS.items():
            template = space.rewrite(template, key, partial(_without_defaults, model))
        yield index, seeds.with_args(template) if spec.get("seeds") else template


def _without_defaults(model: type[Strict], block: Any) -> Any:
    """Drops values that equal their defaults, so that writing a default out does not change a spec's runs."""
    if not isinstance(block, dict) or "upload" in block:
        return block
    defaults = {(name, repr(field.default)) for name, field in model.model_fields.items()}
    return {key: value for key, value in block.items() if (key, repr(value)) not in defaults}


def _by_rank(model: Any) -> Any:
    """Rewrites `{sweep: NAME, top: K}` as a choice among that sweep's best K runs."""
    if not isinstance(model, dict) or model.get("sweep") is None or model.get("rank") is not None:
        return model
    if type(top := 1 if model.get("top") is None else model["top"]) is not int or not 0 < top <= MAX_RUNS:
        return model
    return {key: model[key] for key in model if key != "top"} | {"rank": {"choice": list(range(1, top + 1))}}
