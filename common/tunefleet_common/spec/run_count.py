"""How many runs a spec's choices span, and how large those are, without making any."""

import math
from typing import Any, NamedTuple

from tunefleet_common.spec import space
from tunefleet_common.spec.size_limits import own_size


class SpaceSize(NamedTuple):
    combinations: int
    """How many values `space.expand` would yield."""
    covering: int
    """How many `space.cover` would."""
    size: int
    """That of the largest of them."""


class SpaceMeasurer:
    """Measures each mapping and list once, since the entries of `configs` share most of theirs."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, SpaceSize]] = {}
        """By id. The value is kept, so that no other can get its id."""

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
