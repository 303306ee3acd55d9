"""Chooses the eval share of the rows by a hash of each row's prompt."""

import hashlib
from collections.abc import Callable, Iterable

from tunefleet_common.errors import InputError


def place_of(text: str) -> float:
    """A number in [0, 1) that depends on nothing but the text."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


def held_out_test(places: Iterable[float], share: float, name: str) -> Callable[[float], bool]:
    """Returns a test for whether the prompt at a place is held out. `places` are those of all the prompts.

    In small data the threshold moves so each split gets a prompt.
    """
    lowest, highest = 1.0, 0.0
    for place in places:
        lowest, highest = min(lowest, place), max(highest, place)
        if lowest < share <= highest:
            break
    if lowest >= highest:
        raise InputError(
            f"{name} has fewer than two different prompts, so it cannot be split. Add rows, or remove data.eval."
        )
    return lambda place: place == lowest or place < min(share, highest)
