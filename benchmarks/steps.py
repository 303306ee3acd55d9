"""Steps a second within a chunk, beside plain TRL, on a model whose step is as short as a GPU's."""

import contextlib
import io
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import setting

MODEL = "random:128x2"
"""A step takes about 20 ms on one core. On a GPU, give it more layers."""


def plain_speed(spec: dict, device: str) -> float:
    """Runs in a process of its own, which stays, as a worker does. Its allocator is set as a worker's is."""
    from benchmarks import script
    from tunefleet_gpuworker import heap

    if device == "cpu":
        heap.keep_freed_memory()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = script.train(spec, device)
    return spec["args"]["max_steps"] / (result["last_step_at"] - result["first_step_at"])


def fleet_speed(fleet: setting.Fleet, spec: dict) -> float:
    """By the clock, from the first step's start to the last one's end, with all that the worker does between them."""
    ((chunk,),) = (run["chunks"] for run in setting.train(fleet, spec | {"chunks": 1}))
    return chunk["to_step"] / (chunk["last_step_at"] - chunk["first_step_at"])


def main() -> None:
    parser = setting.parser(__doc__, MODEL)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--pairs", type=int, default=30, help="in each repeat")
    options = parser.parse_args()
    plain = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with plain, setting.home(options) as fleet:

        def pair(number: int) -> tuple[float, float]:
            """The two sides take turns to go first."""
            spec = setting.spec(options, f"pair {number}", max_steps=options.steps, logging_steps=10)
            if number % 2:
                return plain.submit(plain_speed, spec, options.device).result(), fleet_speed(fleet, spec)
            ours = fleet_speed(fleet, spec)
            return plain.submit(plain_speed, spec, options.device).result(), ours

        pair(0)  # It warms both sides up.
        repeats = []
        for repeat in range(options.repeats):
            repeats.append([pair(1 + repeat * options.pairs + number) for number in range(options.pairs)])
            print(*(f"{theirs:.1f}/{ours:.1f}" for theirs, ours in repeats[-1]), file=sys.stderr, flush=True)
    for side, title in enumerate(["Plain TRL", "tunefleet"]):
        setting.show(title, [statistics.median(each[side] for each in pairs) for pairs in repeats], "steps a second")
    extra = [statistics.median(100 * (theirs / ours - 1) for theirs, ours in pairs) for pairs in repeats]
    setting.show("A step takes longer by", extra, "%")


if __name__ == "__main__":
    main()
