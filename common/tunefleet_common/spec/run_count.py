"""Counts the runs that a spec's choices span, and estimates their size, without building the runs."""

import math
from typing import Any, NamedTuple

from tunefleet_common.spec import space
from tunefleet_common.spec.size_limits import own_size


class SpaceSize(NamedTuple):
    combinations: int
    """How many values `space.expand` would yield."""
    covering: int
    """How many values `space.cover` would return."""
    size: int
    """The size of the largest of those values, in bytes."""


class SpaceMeasurer:
    """Measures each mapping and list once, since the entries of `configs` share most of their contents."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, SpaceSize]] = {}
        """By `id(value)`. The value is kept alive, so that no other object can reuse its id."""

    def measure(self, value: dict[str, Any] | list[Any]) -> SpaceSize:
        if id(value) not in self._known:
            self._known[id(value)] = value, self._measure(value)
        return self._known[id(value)][1]

    def _measure(self, value: Any) -> SpaceSize:
        if space.is_choice(value):
            combinations, covering, sizes = zip(*map(self._option, value["choice"]), strict=True)
            return SpaceSize(sum(combinations), sum(covering), max(sizes))
        if space.range_kind(value):
            return SpaceSize(1, 2, 0)
        children = list(space.children(value))
        parts = [self.measure(child) for _, child in children if isinstance(child, dict | list)]
        return SpaceSize(
            math.prod(part.combinations for part in parts),
            max((part.covering for part in parts), default=1),
            sum(own_size(*child) for child in children) + sum(part.size for part in parts),
        )

    def _option(self, value: Any) -> SpaceSize:
        return self.measure(value) if isinstance(value, dict | list) else SpaceSize(1, 1, own_size(None, value))
