"""Hashes what a callable does. The hash stays the same when a notebook cell is run again, or in another kernel."""

import functools
import hashlib
import sys
import types
from typing import Any

import cloudpickle

from tunefleet_common.spec.strict import digest


def fingerprint(value: Any) -> str:
    return digest(_describe(value, ()))


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    return getattr(module, value.__qualname__.partition(".")[0], None) is not None and "<" not in value.__qualname__


def _describe(value: Any, within: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    if id(value) in within:
        return "recursion"
    within = (*within, id(value))
    if isinstance(value, set | frozenset):
        return sorted(digest(_describe(item, within)) for item in value)
    if isinstance(value, list | tuple):
        return [_describe(item, within) for item in value]
    parts = _parts(value)
    return hashlib.sha256(cloudpickle.dumps(value)).hexdigest() if parts is None else _describe(parts, within)


def _parts(value: Any) -> list[Any] | None:
    """Returns the parts that decide the value's behaviour, without file names, line numbers and addresses."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, types.FunctionType | type) and _is_importable(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, types.FunctionType):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__name__, value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, type):
        own = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("_")}
        return [value.__name__, value.__bases__, own]
    return None if _is_importable(type(value)) else [type(value), getattr(value, "__dict__", None)]


def _names(code: types.CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)),
    ]
