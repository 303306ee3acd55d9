"""Steps a second within a chunk, beside plain TRL, on a model whose step is as short as a GPU's.

A shared machine's speed drifts by a tenth from one second to the next. So the two sides train the same steps in
alternating slices of time: one process is frozen while the other runs, on the same core.
"""

import contextlib
import io
import itertools
import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

import psutil

from benchmarks import setting

MODEL = "random:128x2"
"""A step takes about 20 ms on one core. On a GPU, give it more layers."""
SLICE_SECONDS = 0.2

Interval = tuple[float, float]


def train_plain(spec: dict, device: str) -> Interval:
    """Runs in a process of its own, which stays, as a worker does. Its allocator is set as a worker's is."""
    from benchmarks import script
    from tunefleet_gpuworker.process import malloc_tuning

    if device == "cpu":
        malloc_tuning.keep_freed_memory()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = script.train(spec, device)
    return result["first_step_at"], result["last_step_at"]


def train_on_fleet(fleet: setting.Fleet, spec: dict) -> Interval:
    """From the first step's start to the last one's end, with all that the worker does between steps."""
    ((chunk,),) = (run["chunks"] for run in setting.train(fleet, spec | {"chunks": 1}))
    return chunk["first_step_at"], chunk["last_step_at"]


def alternate(processes: list[psutil.Process], trainings: list[Future]) -> list[list[Interval]]:
    """Lets the processes run in turn until both have trained, and returns the slices that each has had."""
    slices: list[list[Interval]] = [[] for _ in processes]
    turns = itertools.cycle(zip(processes, slices, strict=True))
    try:
        for process in processes:
            process.suspend()
        while not all(training.done() for training in trainings):
            process, own = next(turns)
            process.resume()
            began = time.time()
            time.sleep(SLICE_SECONDS)
            process.suspend()
            own.append((began, time.time()))
    finally:
        for process in processes:
            process.resume()
    return slices


def seconds_within(slices: list[Interval], training: Interval) -> float:
    return sum(max(0, min(end, training[1]) - max(start, training[0])) for start, end in slices)


def main() -> None:
    parser = setting.parser(__doc__, MODEL)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    plain, threads = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), ThreadPoolExecutor()
    with plain, threads, setting.home(options) as fleet:

        def begin(name: str, steps: int) -> list[Future]:
            spec = setting.spec(options, name, max_steps=steps, logging_steps=10)
            return [plain.submit(train_plain, spec, options.device), threads.submit(train_on_fleet, fleet, spec)]

        for training in begin("warming up", 20):
            training.result()
        (worker,) = fleet.wait_for_workers()
        processes = [psutil.Process(plain.submit(os.getpid).result()), psutil.Process(worker["pid"])]
        for process in processes:
            process.cpu_affinity([max(os.sched_getaffinity(0))])
        speeds = []
        for repeat in range(options.repeats):
            trainings = begin(str(repeat), options.steps)
            sides = zip(alternate(processes, trainings), trainings, strict=True)
            speeds.append([options.steps / seconds_within(slices, training.result()) for slices, training in sides])
    setting.show("Plain TRL", [theirs for theirs, _ in speeds], "steps a second")
    setting.show("tunefleet", [ours for _, ours in speeds], "steps a second")
    setting.show("A step takes longer by", [100 * (theirs / ours - 1) for theirs, ours in speeds], "%")


if __name__ == "__main__":
    main()
