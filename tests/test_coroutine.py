"""Errors from torch within a paused loop."""

import subprocess
import sys

PROGRAM = """
import functools, itertools, torch
from greenlet import getcurrent
from tunefleet_gpuworker.coroutine import pausable

def loop():
    while True:
        main.switch()
        try:
            torch.tensor(1.0)[:1]
        except IndexError:
            caught.append(1)

class Constructed:
    def __init__(self, call):
        call()

def via(way, call):
    ways = [Constructed, lambda f: sorted([0], key=lambda _: f()), lambda f: functools.partial(f)(), lambda f: f()]
    return lambda: ways[way](call)

main, caught = getcurrent(), []
for first in range(4):
    paused = pausable(loop)
    via(first, paused.switch)()
    for one, other in itertools.product(range(4), repeat=2):
        via(one, via(other, paused.switch))()
print(len(caught))
"""


def test_torch_can_raise_from_wherever_the_loop_is_resumed():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "64\n"
