"""Matches the parameters of users' functions with the data's columns."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tunefleet_common.data.rows import fold
from tunefleet_common.errors import InputError, suggest
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.function_kwargs import keyword_names, kwargs_of, mentions, takes_any_keyword

_GIVEN_TO_REWARDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that can be given by keyword, without those that the spec's `kwargs` have set."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name] for name in keyword_names(function) if name not in kwargs_of(function)}


def column_for(name: str, parameter: inspect.Parameter, columns: list[str], function: str) -> str | None:
    """The column that a function's parameter asks for, whatever its letter case."""
    column = name if name in columns else next((each for each in columns if fold(each) == fold(name)), None)
    if column is None and parameter.default is inspect.Parameter.empty:
        raise InputError(
            f"{function} takes '{name}', but the data has no such column. Its columns are: {', '.join(columns)}."
        )
    return column


def with_columns_for(reward: Callable[..., Any], call: str, data: Data) -> Data:
    """Returns `data` with a copy of each column that the reward's parameters spell in another letter case."""
    if not takes_any_keyword(reward):
        raise InputError(f"TRL passes a reward every column and more, so {call} needs `**kwargs` in its signature.")
    _require_kwargs_arrive(reward, call, data)
    for name, parameter in named_parameters(reward).items():
        if name in ("prompt", "completion") and parameter.default is parameter.empty:
            raise InputError(f"{call} takes '{name}', but TRL passes a batch of them, as '{name}s'.")
        for split in ("train", "eval") if name not in _GIVEN_TO_REWARDS else ():
            rows = getattr(data, split)
            column = rows and column_for(name, parameter, rows.column_names, call)
            if column and column != name:
                data = replace(data, **{split: rows.add_column(name, list(rows[column]))})
    return data


def _require_kwargs_arrive(reward: Callable[..., Any], call: str, data: Data) -> None:
    """Refuses a value that TRL's own keywords would override, or that the reward's `**kwargs` would swallow."""
    columns = {*data.train.column_names, *(data.eval.column_names if data.eval else ())}
    names = keyword_names(reward)
    for key in kwargs_of(reward):
        if key in _GIVEN_TO_REWARDS or key in columns:
            passed = "the data's column of that name" if key in columns else "a value of that name itself"
            raise InputError(f"kwargs.{key}: TRL passes {call} {passed}, which would win. Rename the parameter.")
        if names and key not in names and not mentions(reward, key):  # A decorator's wrapper may name none.
            hint = suggest(key, set(names) - _GIVEN_TO_REWARDS - columns, "parameters to set")
            raise InputError(f"kwargs.{key}: {call} has no such parameter. {hint} A new one goes in its signature.")
