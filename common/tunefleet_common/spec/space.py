"""Operations on specs as trees of plain values: finding choices and ranges, merging, and expanding into runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from tunefleet_common.errors import Fault, KeyPath, excerpt, shortened
from tunefleet_common.limits import MAX_NUMBER

Tree = dict[str, Any]

# A mapping with one of these keys describes a single thing, such as a data source, and is never taken apart.
_ATOMS = {"upload", "hub", "call"}
_MISSING = object()
RANGES = ("uniform", "loguniform", "randint")


def is_choice(value: object) -> TypeGuard[Tree]:
    return isinstance(value, dict) and "choice" in value


def is_function(value: object) -> TypeGuard[Tree]:
    return isinstance(value, dict) and "call" in value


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


def overlay(base: Any, top: Any) -> Any:
    """`top` laid over `base`: mappings merge, and everything else replaces."""
    if _is_block(top) and is_choice(base):
        return {"choice": [overlay(option, top) for option in base["choice"]]}
    if _is_block(top) and _is_block(base):
        return base | {key: overlay(base.get(key), value) for key, value in top.items()}
    return top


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
