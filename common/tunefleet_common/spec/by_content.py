"""Specs in a form for comparing, in which the names of files do not count."""

from typing import Any

from tunefleet_common.spec import mixtures, space
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.key_patterns import FUNCTION_KEYS, SOURCE_KEYS
from tunefleet_common.spec.space import Tree


def by_content(spec: Tree) -> Tree:
    """`spec` in a form for comparing: data is identified by its rows, and a function by its source and `kwargs`."""

    def data(source: Any) -> Any:
        is_upload = isinstance(source, dict) and isinstance(source.get("upload"), str)
        return f"rows {source['upload'][:12]}" if is_upload else source

    def function(value: Any) -> Any:
        if not space.is_function(value) or not value.get("code") or space.is_searched(without_kwargs(value)):
            return value
        name = f"{value['call'].rpartition(':')[2]}, source {(value.get('source') or value['code'])[:12]}"
        return {"call": name, "kwargs": value["kwargs"]} if value.get("kwargs") else name

    return space.rewrite_all(space.rewrite_all(spec, SOURCE_KEYS, data), FUNCTION_KEYS, function)


def without_parameters(values: Tree) -> Tree:
    """A run's values without its functions' `kwargs` and its mixtures' `repeat`.

    Runs that differ only in those have the same functions and the same data.
    """
    values = space.rewrite_all(values, FUNCTION_KEYS, without_kwargs)
    return space.rewrite(values, "data.train", mixtures.without_repeats)


def without_kwargs(function: Any) -> Any:
    return {key: function[key] for key in function if key != "kwargs"} if space.is_function(function) else function


def flat_by_content(config: RunConfig) -> Tree:
    """The values that are set, under dotted keys, for comparing."""
    return space.flatten(by_content(config.model_dump(mode="json", exclude_defaults=True)))
