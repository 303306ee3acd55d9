"""The stacks of a paused loop: errors from torch within it, and room for its frames."""

import resource
import subprocess
import sys

from tunefleet_gpuworker.run.pausable import pausable

PROGRAM = """
import functools, itertools, torch
from greenlet import getcurrent
from tunefleet_gpuworker.run.pausable import pausable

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


def test_calls_map_no_memory_at_any_depth():
    def page_faults(depth):
        if depth:
            return page_faults(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(1000):
            (lambda: None)()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert pausable(lambda: max(map(page_faults, range(500)))).switch() < 100
