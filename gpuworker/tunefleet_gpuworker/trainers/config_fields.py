"""Prints the fields of TRL's and PEFT's configuration classes, as the catalog's JSON."""

import dataclasses
import enum
import json
import re
import types
import typing
from typing import Any, Literal, Union

from peft import LoraConfig
from trl import DPOConfig, GRPOConfig, SFTConfig

from tunefleet_common.spec.catalog import FieldInfo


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


def _fields(config_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class)
    return {
        field.name: _describe(hints[field.name]).model_dump()
        for field in dataclasses.fields(config_class)
        if field.init
    }


def _dpo_fields() -> dict[str, Any]:
    """DPO also takes a single loss type, and names the valid ones only in the field's help."""
    (field,) = (field for field in dataclasses.fields(DPOConfig) if field.name == "loss_type")
    losses = FieldInfo(kinds=["str", "list"], choices=re.findall(r"`'(\w+)'`", field.metadata["help"]))
    return _fields(DPOConfig) | {"loss_type": losses.model_dump()}


def main() -> None:
    trainers = {"sft": _fields(SFTConfig), "dpo": _dpo_fields(), "grpo": _fields(GRPOConfig)}
    print(json.dumps(trainers | {"lora": _fields(LoraConfig)}))
