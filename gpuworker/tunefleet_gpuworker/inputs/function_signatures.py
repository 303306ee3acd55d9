"""Matches the parameters of users' functions with the data's columns."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tunefleet_common.data.rows import fold
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.inputs.data import Data

_GIVEN_TO_REWARDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {name: each for name, each in inspect.signature(function).parameters.items() if each.kind in kinds}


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
    if all(each.kind != each.VAR_KEYWORD for each in inspect.signature(reward).parameters.values()):
        raise InputError(f"TRL passes a reward every column and more, so {call} needs `**kwargs` in its signature.")
    for name, parameter in named_parameters(reward).items():
        if name in ("prompt", "completion") and parameter.default is parameter.empty:
            raise InputError(f"{call} takes '{name}', but TRL passes a batch of them, as '{name}s'.")
        for split in ("train", "eval") if name not in _GIVEN_TO_REWARDS else ():
            rows = getattr(data, split)
            column = rows and column_for(name, parameter, rows.column_names, call)
            if column and column != name:
                data = replace(data, **{split: rows.add_column(name, list(rows[column]))})
    return data
