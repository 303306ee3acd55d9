"""Expands a spec's short forms, such as a model's bare name."""

from os import PathLike
from typing import Any

from tunefleet_common.spec import mixtures, space, trainer_classes
from tunefleet_common.spec.key_patterns import DATA_KEYS, MODEL_KEYS
from tunefleet_common.spec.space import Tree


def normalize(spec: Tree) -> Tree:
    """`spec` with its short forms expanded, so that they merge with the long forms."""
    spec = trainer_classes.in_long_form(spec)
    for key in ("search", "prune"):
        spec = spec | ({key: {"method": spec[key]}} if isinstance(spec.get(key), str) else {})
    spec = spec | ({"trackers": [spec["trackers"]]} if isinstance(spec.get("trackers"), str) else {})
    spec = space.rewrite(spec, "rewards", _as_rewards)
    spec = space.rewrite(spec, "metrics", _as_metrics)
    spec = space.rewrite_all(spec, DATA_KEYS, mixtures.in_long_form)
    return space.rewrite_all(
        spec, MODEL_KEYS, lambda name: {"name": name} if isinstance(name, str | PathLike) else name
    )


def _as_rewards(value: Any) -> Any:
    if space.is_by_position(value) or space.is_kwargs_only(value):  # A change to the rewards that it is laid over.
        return value
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_metrics(value: Any) -> Any:
    is_function = not isinstance(value, dict) or space.is_function(value) or space.is_kwargs_only(value)
    return {"function": value} if is_function else value
