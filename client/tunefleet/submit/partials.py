"""Describes the arguments that a `functools.partial` holds, so that they can label runs."""

import functools
import inspect
import itertools
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tunefleet_common.limits import MAX_NUMBER
from tunefleet_common.spec import space

_SECRET = re.compile(r"api_?key|secret|passw|credential|(^|api_|hf_|hub_|auth_|access_)token$|^auth|^headers$", re.I)
"""Labels are shown on the dashboard and sent to the trackers, so arguments with such names are left out."""
_LONGEST_TEXT = 80
_LONGEST_LIST = 10


def bound_arguments(function: Any) -> dict[str, Any]:
    """The arguments by their names, each as a short value that a spec can hold. Empty for any other callable."""
    if not isinstance(function, functools.partial):
        return {}
    arguments = dict(zip(_positional_names(function.func), function.args, strict=False)) | function.keywords
    shown = {_as_key(name): _shown(value) for name, value in arguments.items() if not _SECRET.search(name)}
    return bound_arguments(function.func) | shown


def _as_key(name: str) -> str:
    """In a spec, a key such as `uniform` would be read as a range."""
    return f"{name}_" if name in ("choice", *space.RANGES) else name


def _positional_names(function: Any) -> Iterator[str]:
    names = []
    with suppress(TypeError, ValueError):  # A compiled function has no signature.
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, each in inspect.signature(function).parameters.items() if each.kind in kinds]
    return itertools.chain(names, (f"argument_{position}" for position in itertools.count(len(names))))


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return list(map(_shown_item, value))
    return _shown_item(value)


def _shown_item(value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # A scalar of NumPy or torch.
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float) and abs(value) <= MAX_NUMBER and math.isfinite(value):
        return value
    if isinstance(value, str):
        text = value
    elif isinstance(value, float | list | tuple | set | range):
        text = reprlib.repr(value)
    elif isinstance(value, dict):
        text = reprlib.repr({key: item for key, item in value.items() if not _SECRET.search(str(key))})
    else:  # An object's own text may hold its address, or its secrets.
        text = str(getattr(value, "__name__", type(value).__name__))
    text = "".join(character if character.isprintable() else " " for character in text[: _LONGEST_TEXT + 1])
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
