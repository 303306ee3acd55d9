"""Helpers that declare a search space, for specs that are written in Python."""

from typing import Any


def choice(*options: Any) -> dict[str, list[Any]]:
    """Each option gets a run: `choice(8, 16)` is `{"choice": [8, 16]}`."""
    return {"choice": list(options)}


def uniform(low: float, high: float) -> dict[str, list[float]]:
    """Any number between `low` and `high`, for a `random` or `tpe` search."""
    return {"uniform": [low, high]}


def loguniform(low: float, high: float) -> dict[str, list[float]]:
    """Like `uniform`, with each order of magnitude equally likely."""
    return {"loguniform": [low, high]}


def randint(low: int, high: int) -> dict[str, list[int]]:
    """A whole number from `low` to `high`, both included."""
    return {"randint": [low, high]}
