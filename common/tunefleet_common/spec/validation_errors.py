"""Turns pydantic's validation errors into faults that a spec's author can understand."""

import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, RootModel, ValidationError
from pydantic_core import ErrorDetails

from tunefleet_common.errors import Fault, KeyPath, excerpt, suggest, suggest_block
from tunefleet_common.limits import MAX_FAULTS
from tunefleet_common.spec import space
from tunefleet_common.spec.renamed_settings import model_path
from tunefleet_common.spec.unknown_keys import OTHER_NAMES

M = TypeVar("M", bound=BaseModel)

_OTHER_TRAINERS = {
    "orpo": "trainer: dpo with args.loss_type: [sigmoid_norm, sft], which has a reference model",
    "cpo": "trainer: dpo with args.loss_type: [sigmoid, sft], which has a reference model",
    "simpo": "trainer: dpo with args.loss_type: sigmoid_norm, which has a reference model",
    "ipo": "trainer: dpo with args.loss_type: ipo",
    "gkd": "trainer: distillation, or trainer: {class: trl.experimental.gkd:GKDTrainer}",
    "rm": "trainer: reward",
    **dict.fromkeys(("ppo", "online_dpo"), "trainer: rloo, which also learns from rewards for its own completions"),
}
"""Methods that users ask for by name, each with what the fleet has in its place."""


def validate(model: type[M], values: space.Tree, faults: list[Fault], also_known: list[str]) -> M | None:
    """Validates `values`, or adds to `faults` and returns None. `also_known` are further top-level keys to suggest."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        faults += [_as_fault(model, each, also_known) for each in error.errors()[: MAX_FAULTS + 1]]
        return None


def _as_fault(model: type[BaseModel], error: ErrorDetails, also_known: list[str]) -> Fault:
    path = tuple(key for key in error["loc"] if not str(key).startswith("<"))
    value: Any = error["input"]
    if error["type"] == "extra_forbidden":
        known = {*_keys_under(model, path[:-1]), *(also_known if len(path) == 1 else [])} - {path[-1]}
        return Fault(path, f"unknown key. {_hint(path, set(map(str, known)))}")
    if error["type"] == "missing":
        return Fault(path, "this is required. Add it to the spec.")
    if path == ("notify",):  # What was written may be the secret address itself.
        return Fault(path, f"{error['msg'].removeprefix('Value error, ')}.")
    if space.is_choice(value) or space.range_kind(value):
        return Fault(path, "this holds for the whole sweep, so it cannot be a choice or a range. Give one value.")
    if error["type"] == "model_type" and error["ctx"]["class_name"] == "Function":
        return Fault(path, f"expected a function, as file.py:name or package.module:name, but got {excerpt(value)}.")
    if error["type"] in ("model_type", "dict_type"):
        return Fault(path, f"expected a mapping of keys to values, but got {excerpt(value)}.")
    if path == ("trainer",) and (instead := _OTHER_TRAINERS.get(str(value).lower())):
        return Fault(path, f"there is no trainer {excerpt(value)}. The nearest is {instead}.")
    problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return Fault(path, f"{problem.replace(' after validation', '')}; got {excerpt(value)}.")


def _hint(path: KeyPath, known: set[str]) -> str:
    key = str(path[-1])
    if len(path) == 1:
        return suggest_block(key, known)
    if path[:-1] == ("data",) and OTHER_NAMES.get(key, "").startswith("data."):
        return f"In a spec, this is {OTHER_NAMES[key]}."
    if path[:-1] == model_path(path):
        return suggest(key, known, otherwise=" Further arguments of from_pretrained go under kwargs.")
    return suggest(key, known)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, RootModel):
        yield from _models_in(annotation.model_fields["root"].annotation)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _keys_under(model: type[BaseModel], path: tuple[str | int, ...]) -> Iterator[str]:
    names = [key for key in path if isinstance(key, str)]
    if not names:
        yield from model.model_fields
    elif names[0] in model.model_fields:
        for inner in _models_in(model.model_fields[names[0]].annotation):
            yield from _keys_under(inner, tuple(names[1:]))
