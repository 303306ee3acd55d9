"""Finds the names in `lora` that match nothing in the model. PEFT objects only if no target matches at all."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from peft.utils.error import NoMatchingPeftModuleError
from transformers import PreTrainedModel

from tunefleet_common.errors import shortened
from tunefleet_common.spec.config import RunConfig

_MOST_LISTED = 12
_AS_TEXT = "As text it is a regular expression for a module's whole name. Give a list, such as [q_proj]."
_ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|lora_\w+)(\..*)?$")

_Matches = Callable[[str, str], object]


def _is_ending(wanted: str, name: str) -> bool:
    return name == wanted or name.endswith(f".{wanted}")


def _is_ending_pattern(pattern: str, name: str) -> object:
    return re.match(rf"(.*\.)?({pattern})$", name)


def _hint(wanted: str, names: Iterable[str]) -> str:
    """Suggests name suffixes that have as many dotted parts as `wanted`."""
    parts = wanted.count(".") + 1
    endings = dict.fromkeys(".".join(name.split(".")[-parts:]) for name in names if name)
    known = [ending for ending in endings if not ending.isdigit()]
    if nearest := difflib.get_close_matches(wanted, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"There are: {', '.join(known[:_MOST_LISTED])}{' and more' if known[_MOST_LISTED:] else ''}."


def _unmatched(wanted: Iterable[Any], names: list[str], matches: _Matches = _is_ending) -> list[str]:
    return [each for each in map(str, wanted) if not any(matches(each, name) for name in names)]


def _module_names(base: PreTrainedModel) -> list[str]:
    """The modules' names as they were before PEFT wrapped any module."""
    names = (_ADDED_BY_PEFT.sub("", name) for name, _ in base.named_modules(remove_duplicate=False))
    return list(dict.fromkeys(names))


@contextmanager
def explaining_no_target(config: RunConfig, base: PreTrainedModel) -> Iterator[None]:
    try:
        yield
    except NoMatchingPeftModuleError as error:
        targets, names = (config.lora or {}).get("target_modules") or [], _module_names(base)
        if isinstance(targets, str):
            hints = [_AS_TEXT]
        else:
            hints = [f"For '{shortened(each)}': {_hint(each, names)}" for each in _unmatched(targets, names)]
        error.add_note(" ".join([f"lora adapts nothing in {config.model.label}.", *hints]))
        raise


def unmatched_names(config: RunConfig, model: PreTrainedModel) -> Iterator[str]:
    """Warnings about a model to which PEFT has applied the run's `lora`."""
    if config.lora is None:
        return
    lora, base, tuner = config.lora, model.get_base_model(), model.base_model
    adapted = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]

    def warnings(key: str, unmatched: list[str], noun: str, names: list[str]) -> Iterator[str]:
        for each in unmatched:
            problem = f"matches no {noun} of {config.model.label}, so it does nothing"
            yield f"'{shortened(each)}' in lora.{key} {problem}. {_hint(each, names)}"

    targets = _unmatched(_listed_targets(lora, model.active_peft_config), adapted)
    if targets or lora.get("modules_to_save") or lora.get("exclude_modules"):  # Most builds skip the module walk.
        modules = _module_names(base)
        yield from warnings("target_modules", _unmatched(targets, modules), "module", modules)
        yield from warnings(
            "modules_to_save", _unmatched(lora.get("modules_to_save") or [], modules), "module", modules
        )
        excluded = lora.get("exclude_modules") or []
        if not isinstance(excluded, str):
            yield from warnings("exclude_modules", _unmatched(excluded, modules), "module", modules)
        elif _unmatched([excluded], modules, re.fullmatch):
            yield f"'{shortened(excluded)}' in lora.exclude_modules matches no module, so it does nothing. {_AS_TEXT}"
    if unmatched := _unmatched(lora.get("target_parameters") or [], adapted):
        parameters = [name.replace(".base_layer", "") for name, _ in base.named_parameters() if ".lora_" not in name]
        yield from warnings("target_parameters", unmatched, "parameter", parameters)
    for key in ("rank_pattern", "alpha_pattern"):
        yield from warnings(
            key, _unmatched(lora.get(key) or {}, adapted, _is_ending_pattern), "adapted module", adapted
        )
    yield from _layers(lora.get("layers_to_transform"), tuner.targeted_module_names)


def _listed_targets(lora: dict[str, Any], resolved: Any) -> list[str]:
    """The listed `target_modules`, without the MoE experts that PEFT has turned into fused `target_parameters`."""
    targets = lora.get("target_modules")
    if not isinstance(targets, list):
        return []
    return [each for each in targets if each in resolved.target_modules or not resolved.target_parameters]


def _layers(wanted: int | list[int] | None, adapted: list[str]) -> Iterator[str]:
    numbers = [wanted] if isinstance(wanted, int) else wanted or []
    for number in [number for number in numbers if not any(f".{number}." in name for name in adapted)]:
        yield f"Nothing is adapted in layer {number} of lora.layers_to_transform. Layers are counted from 0."
