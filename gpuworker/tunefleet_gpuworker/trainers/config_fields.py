"""Prints the fields of TRL's and PEFT's configuration classes, as the catalog's JSON."""

import dataclasses
import enum
import json
import types
import typing
from typing import Any, Literal, Union

from peft import LoraConfig

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_gpuworker.trainers.registry import ADAPTERS


def _describe(annotation: Any) -> FieldInfo:
    is_union = typing.get_origin(annotation) in (Union, types.UnionType)
    kinds, choices = [], []
    for option in typing.get_args(annotation) if is_union else [annotation]:
        origin = typing.get_origin(option) or option
        if origin is Literal:
            kinds += [type(value).__name__ for value in typing.get_args(option)]
            choices += [value for value in typing.get_args(option) if isinstance(value, str)]
        elif isinstance(origin, enum.EnumMeta):
            kinds.append("str")
            choices += [member.value for member in typing.cast(Any, origin)]
        elif dataclasses.is_dataclass(origin):
            kinds.append("dict")
        elif origin in (bool, int, float, str, list, dict, types.NoneType):
            kinds.append(origin.__name__)
        else:
            return FieldInfo(kinds=[])
    # A value with a placeholder, such as "pissa_niter_[number of iters]", shows that the list is not complete.
    closed = not any("[" in choice for choice in choices)
    return FieldInfo(kinds=list(dict.fromkeys(kinds)), choices=choices if closed else [])


def _default(field: dataclasses.Field[Any]) -> Any:
    """The field's default as JSON, before `__post_init__` has seen it. None if it has none that JSON can hold."""
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def fields_of(config_class: type, overrides: dict[str, FieldInfo]) -> dict[str, object]:
    """The catalog's entry for a dataclass. `overrides` replace what the annotations say."""
    hints = typing.get_type_hints(config_class)
    described: dict[str, object] = {}
    for field in dataclasses.fields(config_class):
        if field.init:
            info = overrides.get(field.name) or _describe(hints[field.name])
            described[field.name] = info.model_dump() | {"default": _default(field)}
    return described


def main() -> None:
    trainers = {name: fields_of(adapter.config_class, adapter.field_overrides()) for name, adapter in ADAPTERS.items()}
    print(json.dumps(trainers | {"lora": fields_of(LoraConfig, {})}))
