"""Gives deep Python call stacks one large block for their frames, which avoids a slow path in CPython.

CPython keeps frames in blocks of 16 KiB, and unmaps a block as soon as it is empty. A loop whose calls happen to cross
a block's end maps and unmaps memory at each call, which made hashing a tokenizer ten times as slow.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_room(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`. This frame takes just over half of a 1 MiB block, untouched; nested calls use the rest."""
    return function(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 16)
