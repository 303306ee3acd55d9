"""Makes a function pausable with a greenlet. It stays on the main thread, as users' code may rely on signals."""

from collections.abc import Callable
from functools import partial
from typing import Any

from greenlet import greenlet

from tunefleet_gpuworker.process.call_frames import with_room

_DEPTH = 80


def _call_deep(function: Callable[[], Any], depth: int) -> Any:
    # Going through `partial` adds a native stack frame at each level. A direct Python call would add none.
    return partial(_call_deep, function, depth - 1)() if depth else function()


def pausable(function: Callable[[], Any]) -> greenlet:
    """A greenlet that runs `function`, and in which torch can raise.

    Each of torch's errors, even one that a library catches, records the innermost 64 frames of the native stack.
    Beyond a greenlet's first frame lies whatever its parent has done since, and walking into that crashes the
    process. So the function starts more than 64 frames deep.
    """
    return greenlet(partial(with_room, _call_deep, function, _DEPTH))
