"""Checks a spec against the size limits, in a time that does not depend on how far the spec exceeds them.

This check must come first, because all other code recurses freely through a spec and stores its values as JSON.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tunefleet_common.errors import Fault, KeyPath, SpecError, excerpt
from tunefleet_common.limits import MAX_NESTING, MAX_NUMBER, MAX_SPEC_BYTES, VALUE_BYTES

Children = Callable[[KeyPath, Any], Iterable[tuple[Any, Any]]]

TOO_LARGE = (
    f"the spec is larger than the limit of {MAX_SPEC_BYTES >> 20} MiB, with each alias written out. "
    "Keep data and long texts in files, and use choices or a search in place of long lists."
)
TOO_DEEP = (
    f"this is nested more deeply than the limit of {MAX_NESTING} levels, or it contains itself. Write it out flatter."
)

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def own_size(key: object, value: object) -> int:
    """A value's estimated size in bytes, without the values nested in it."""
    return VALUE_BYTES + (len(key) if isinstance(key, str) else 0) + (len(value) if isinstance(value, str) else 0)


def walk(root: Any, children: Children) -> Iterator[tuple[KeyPath, Any]]:
    """Every value under `root`, with its path. Raises a SpecError as soon as the tree is too large or deep."""
    size, pending = 0, [((), iter(children((), root)))]
    while pending:
        above, rest = pending[-1]
        for key, value in rest:
            path: Any = (*above, key)
            if (size := size + own_size(key, value)) > MAX_SPEC_BYTES:
                raise SpecError([Fault((), TOO_LARGE)])
            if len(path) > MAX_NESTING:
                raise SpecError([Fault(path[:2], TOO_DEEP)])
            yield path, value
            if inner := children(path, value):
                pending.append((path, iter(inner)))
                break
        else:
            pending.pop()


def require_bounded(*parts: Mapping[str, Any], with_rows: bool = False) -> None:
    """Raises a SpecError unless a spec's parts are small, shallow and fit to store.

    `with_rows` leaves out the rows that a spec from Python may hold, which are uploaded and have limits of their own.
    """

    def children(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]]:
        if not path:
            return (item for part in parts for item in part.items())
        if isinstance(value, list | tuple | set | range):
            return () if with_rows and _holds_rows(path) else enumerate(value)
        return value.items() if isinstance(value, Mapping) else ()

    for path, value in walk(parts, children):
        if problem := _unstorable(path[-1]):
            raise SpecError([Fault(path[:-1], f"the key {problem}")])
        if problem := _unstorable(value):
            raise SpecError([Fault(path, problem)])


def _holds_rows(path: KeyPath) -> bool:
    names = [key for key in path if not str(key).isdecimal() and key not in ("choice", "configs", "file")]
    return path[-1] != "choice" and names in (["data", "train"], ["data", "eval"])


def _unstorable(value: object) -> str | None:
    if isinstance(value, str) and _UNSTORABLE.search(value):
        return f"{excerpt(value)} has a NUL, or bytes that are not Unicode. Remove them."
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value} is not a finite number. Give one that is."
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        return "this whole number is past the limit of 2^64. Give a smaller one."
    return None
