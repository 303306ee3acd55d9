"""Operations on specs as trees of plain values: finding choices and ranges, merging, and expanding into runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, TypeGuard

from tunefleet_common.errors import Fault, KeyPath, SpecError, dotted, excerpt, shortened
from tunefleet_common.limits import MAX_NUMBER

Tree = dict[str, Any]

# A mapping with one of these keys describes a single thing, such as a data source, and is never taken apart.
_ATOMS = {"upload", "hub", "call"}
_MISSING = object()
RANGES = ("uniform", "loguniform", "randint")
ENTRY_SETTINGS = ("repeat", "limit", "format", "columns", "chat")
"""What an entry of a mixture may set beside its `file`."""


def is_choice(value: object) -> TypeGuard[Tree]:
    return isinstance(value, dict) and "choice" in value


def is_function(value: object) -> TypeGuard[Tree]:
    return isinstance(value, dict) and "call" in value


def is_kwargs_only(value: object) -> TypeGuard[Tree]:
    """Whether `value` is `{kwargs: …}`, which changes the parameters of the function that it is laid over."""
    return isinstance(value, dict) and value.keys() == {"kwargs"}


def is_by_position(value: object) -> TypeGuard[Tree]:
    """Whether `value` is like `{0: …}`, which changes an item of the list that it is laid over."""
    return isinstance(value, dict) and bool(value) and all(str(key).isdecimal() for key in value)


def _is_block(value: object) -> TypeGuard[Tree]:
    return isinstance(value, dict) and {"choice", *RANGES, *_ATOMS}.isdisjoint(value)


def children(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list):
        yield from enumerate(value)


def range_kind(value: object) -> str | None:
    return next((kind for kind in RANGES if kind in value), None) if isinstance(value, dict) else None


def searched_faults(value: Any, path: KeyPath = ()) -> Iterator[Fault]:
    """Every malformed choice or range in `value`. The other functions here assume that all are well formed."""
    kind = "choice" if is_choice(value) else range_kind(value)
    if kind and len(value) > 1:
        others = shortened(", ".join(key for key in value if key != kind))
        yield Fault(path, f"a {kind} stands alone, but has {others} beside it. Move that elsewhere.")
    elif kind == "choice" and (not isinstance(value[kind], list) or not value[kind]):
        yield Fault(path, "a choice needs a list of at least one value, such as {choice: [8, 16]}.")
    elif kind in RANGES and (problem := _range_problem(kind, value[kind])):
        yield Fault(path, problem)
    for key, child in children(value):
        yield from searched_faults(child, (*path, key))


def _range_problem(kind: str, ends: Any) -> str | None:
    types, noun = ((int,), "whole numbers") if kind == "randint" else ((int, float), "numbers")
    if not isinstance(ends, list) or len(ends) != 2 or any(type(end) not in types for end in ends):
        return f"a {kind} needs two {noun}, the low end and the high end, but has {excerpt(ends)}."
    if max(map(abs, ends)) > MAX_NUMBER:
        return "the range goes past the limit of 2^64. Narrow it."
    if ends[0] > ends[1]:
        return f"the range from {ends[0]} to {ends[1]} is empty. Write the low end first: {{{kind}: {ends[::-1]}}}."
    if kind == "loguniform" and ends[0] <= 0:
        return "a loguniform cannot reach 0. Start it above 0, or use uniform."
    return None


def range_paths(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if range_kind(value):
        yield path
    for key, child in children(value):
        yield from range_paths(child, (*path, key))


def is_searched(value: Any) -> bool:
    """Whether there is a choice or a range anywhere in `value`."""
    return bool(is_choice(value) or range_kind(value)) or any(is_searched(child) for _, child in children(value))


def for_each_option(value: Any, change: Callable[[Any], Any]) -> Any:
    """`change(value)`, or for a choice, the choice among its changed options."""
    if is_choice(value) and isinstance(value["choice"], list | tuple):
        return value | {"choice": [for_each_option(option, change) for option in value["choice"]]}
    return change(value)


def overlay(base: Any, top: Any, path: KeyPath = ()) -> Any:
    """`top` laid over `base`: mappings merge, and everything else replaces.

    `{kwargs: …}` merges into a function, and `{0: …}` into a list. Raises a SpecError if the list has no such item.
    """
    if _is_block(top) and is_choice(base):
        return {"choice": [overlay(option, top, path) for option in base["choice"]]}
    if is_by_position(top) and base is not None and not _is_block(base):
        return _overlay_items(base, top, path)
    if is_kwargs_only(top) and isinstance(base, list | tuple):
        return _overlay_only_item(base, top, path)
    if is_kwargs_only(top) and (isinstance(base, str) or callable(base) or is_function(base)):
        function = base if is_function(base) else {"call": base}
        return function | {"kwargs": _overlay_kwargs(function.get("kwargs"), top["kwargs"], (*path, "kwargs"))}
    if is_kwargs_only(base) and is_function(top):
        return top | {"kwargs": _overlay_kwargs(base["kwargs"], top.get("kwargs") or {}, (*path, "kwargs"))}
    if _is_block(top) and _is_block(base):
        return base | {key: overlay(base.get(key), value, (*path, key)) for key, value in top.items()}
    return top


def _overlay_kwargs(base: Any, top: Any, path: KeyPath) -> Any:
    """Merges, even if a parameter is named like a key of `_ATOMS`."""
    if not isinstance(top, dict) or is_choice(top):
        return top

    def merged(option: Any) -> Tree:
        before = option if isinstance(option, dict) else {}
        return before | {key: overlay(before.get(key), value, (*path, key)) for key, value in top.items()}

    return for_each_option(base, merged)


def _overlay_only_item(base: Sequence[Any], top: Tree, path: KeyPath) -> list[Any]:
    if len(base) != 1:
        problem = f"this list has {len(base)} items. Say which one to change, as in {dotted((*path, 0, 'kwargs'))}."
        raise SpecError([Fault((*path, "kwargs"), problem)])
    return _overlay_items(base, {"0": top}, path)


def _overlay_items(base: Any, top: Tree, path: KeyPath) -> list[Any]:
    if not isinstance(base, list | tuple | str | PathLike):
        problem = "this is not a list of entries, so it has no item to change. Give the whole value."
        raise SpecError([Fault(path, problem)])
    items = list(base) if isinstance(base, list | tuple) else [base]
    for key, change in top.items():
        if len(str(key)) > len(str(len(items))) or (position := int(key)) >= len(items):
            problem = f"there is no such item. The list has {len(items)}, and the first is number 0."
            raise SpecError([Fault((*path, key), problem)])
        sets_entry = isinstance(change, dict) and not change.keys().isdisjoint(ENTRY_SETTINGS)
        if sets_entry and isinstance(items[position], str | PathLike):
            items[position] = {"file": items[position]}
        items[position] = overlay(items[position], change, (*path, position))
    return items


def overlay_parts(base: Any, top: Any, path: KeyPath = ()) -> Any:
    """Like `overlay`, but only for what `top` changes inside a list or a function that `base` has.

    An entry of `configs` that gives a list or a function replaces the shared one, and with it any change to a part.
    """
    if is_choice(base):
        return for_each_option(base, lambda option: overlay_parts(option, top, path))
    if base is not None and (is_kwargs_only(top) or is_by_position(top)):
        return overlay(base, top, path)
    if _is_block(top) and _is_block(base):
        return base | {key: overlay_parts(base[key], top[key], (*path, key)) for key in top if key in base}
    return base


def nest(key: str, value: Any) -> Tree:
    """`nest("args.seed", 1)` is `{"args": {"seed": 1}}`."""
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def expand(value: Any) -> Iterator[Any]:
    """Every combination of the choices in `value`. The last choice varies fastest."""
    if is_choice(value):
        for option in value["choice"]:
            yield from expand(option)
    elif isinstance(value, dict):
        for combination in itertools.product(*map(expand, value.values())):
            yield dict(zip(value, combination, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.product(*map(expand, value)))
    else:
        yield value


def cover(value: Any) -> list[Any]:
    """A few values among which each option of each choice, and each end of each range, comes up at least once."""
    if is_choice(value):
        return [each for option in value["choice"] for each in cover(option)]
    if kind := range_kind(value):
        return [end if kind == "randint" else float(end) for end in value[kind]]
    parts = {key: cover(child) for key, child in children(value)}
    rows = [
        {key: options[index % len(options)] for key, options in parts.items()}
        for index in range(max(map(len, parts.values()), default=0))
    ]
    return (rows if isinstance(value, dict) else [list(row.values()) for row in rows]) or [value]


def rewrite(spec: Tree, key: str, change: Callable[[Any], Any]) -> Tree:
    """A copy of `spec` with `change` applied wherever the dotted `key` is set: in choices and `configs` too.

    A `*` in the key stands for each item of a list.
    """

    def visit(value: Any, path: list[str]) -> Any:
        if is_choice(value) and isinstance(value["choice"], list | tuple):
            return value | {"choice": [visit(option, path) for option in value["choice"]]}
        if not path:
            return None if value is None else change(value)
        if path[0] == "*" and isinstance(value, list):
            return [visit(item, path[1:]) for item in value]
        if path[0] == "*" and is_by_position(value):
            return {position: visit(item, path[1:]) for position, item in value.items()}
        if isinstance(value, dict) and path[0] in value:
            return value | {path[0]: visit(value[path[0]], path[1:])}
        return value

    result: Tree = visit(spec, key.split("."))
    if isinstance(result.get("configs"), list | tuple):
        result = result | {"configs": [visit(entry, key.split(".")) for entry in result["configs"]]}
    return result


def rewrite_all(spec: Tree, keys: Iterable[str], change: Callable[[Any], Any]) -> Tree:
    for key in keys:
        spec = rewrite(spec, key, change)
    return spec


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """`tree` with dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if _is_block(value) and value else {f"{prefix}{key}": value}
    return flat


def differences(flats: Sequence[Tree]) -> list[Tree]:
    """For each flat mapping, the items that are not the same in all of them."""
    common = {key for key, value in flats[0].items() if all(flat.get(key, _MISSING) == value for flat in flats[1:])}
    return [{key: value for key, value in flat.items() if key not in common} for flat in flats]
