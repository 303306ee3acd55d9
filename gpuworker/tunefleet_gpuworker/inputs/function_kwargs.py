"""Gives a user's function the `kwargs` of the spec, and refuses those that the function would not take."""

import copy
import difflib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet_common.errors import InputError, suggest
from tunefleet_common.spec.functions import Function

_MISSPELLING = 0.8
"""How alike two names must be, from 0 to 1, for one to count as a slip for the other."""


class _WithKwargs(functools.partial[Any]):
    """TRL looks through a partial, for a reward's name and for whether the reward is `async`."""


def with_kwargs(loaded: Callable[..., Any], function: Function) -> Callable[..., Any]:
    if not function.kwargs:
        return loaded
    _require_taken(loaded, function)
    return _WithKwargs(loaded, **copy.deepcopy(function.kwargs))


def kwargs_of(loaded: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that `with_kwargs` has bound."""
    return loaded.keywords if isinstance(loaded, _WithKwargs) else {}


def keyword_names(function: Callable[..., Any]) -> list[str]:
    """The parameters that the signature names, and that can be given by keyword."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, each in inspect.signature(function).parameters.items() if each.kind in kinds]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind == each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def mentions(function: Callable[..., Any], name: str) -> bool:
    """Whether the function's own code holds the name as text, as in `kwargs["alpha"]`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and name in _texts_in(code)


def _texts_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from _texts_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _texts_in(item)


def _require_taken(loaded: Callable[..., Any], function: Function) -> None:
    try:
        names = keyword_names(loaded)
    except (TypeError, ValueError):  # A compiled function has no signature, and refuses an argument itself.
        return
    unset = [name for name in names if name not in function.kwargs]
    for key in [key for key in function.kwargs if key not in names]:
        if not takes_any_keyword(loaded):
            raise InputError(
                f"kwargs.{key}: {function.call} has no such parameter. {suggest(key, names, 'parameters')}"
            )
        nearest = difflib.get_close_matches(key, unset, n=1, cutoff=_MISSPELLING)
        if nearest and not mentions(loaded, key):
            raise InputError(
                f"kwargs.{key}: {function.call} has no such parameter. Did you mean '{nearest[0]}'? If not, name "
                f"'{key}' in the function's signature."
            )
