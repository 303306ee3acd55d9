"""A step waits for the device, and calls Redis, no more often than under plain TRL."""

import threading
import warnings
from collections import Counter

import pytest
import torch
from redis import Redis
from torch.overrides import TorchFunctionMode

from support import cases
from support.inprocess import Bench
from support.plain import make_trainer, reset_libraries
from support.servers import running_redis
from tunefleet_common.protocol import broker
from tunefleet_gpuworker.run.live_runs import LiveRuns
from tunefleet_gpuworker.tasks.early_notice import EarlyNotice
from tunefleet_gpuworker.tasks.lease import Lease
from tunefleet_gpuworker.tasks.reporter import Reporter
from tunefleet_gpuworker.tasks.train import Chunk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARGS = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "logging_steps": 4}
CASES = {"sft": cases.case, "dpo": cases.dpo_case, "grpo": cases.grpo_case}


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU. A tensor that was sent to the host without waiting is there."""

    READS = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result, name = function(*arguments, **keywords or {}), getattr(function, "__name__", "")
        if name == "to" and "cpu" in arguments[1:2] and (keywords or {}).get("non_blocking"):
            result = result.clone()
            result.is_on_the_host = True
        elif name in self.READS and not hasattr(arguments[0], "is_on_the_host"):
            self.counts[name] += 1
        return result


def spec_of(trainer, model, steps):
    config = CASES[trainer](**ARGS, max_steps=steps)
    return config | {"trainer": trainer, "model": model, "data": {"train": config["data"]["train"]}}


def plain(folder, spec, catalog):
    reset_libraries()
    return make_trainer(spec, str(folder), DEVICE).train


@pytest.fixture
def in_one_chunk(tmp_path, monkeypatch):
    """As `plain`, through a lease on a real Redis. It reports after every step, as it does when steps are slow."""
    monkeypatch.setattr("tunefleet_gpuworker.tasks.train._REPORT_SECONDS", 0)
    with running_redis(tmp_path) as (_, redis):

        def make(folder, spec, catalog):
            bench, lease = Bench(folder, spec, catalog), Lease(redis, Reporter(redis), folder.name)
            redis.hset(broker.lease_key(lease.id), "run", "sweep/1")
            assert lease.claim()
            live = LiveRuns(bench.builder, bench.files, 0)

            def train():
                notice = EarlyNotice(task := bench.task(), lease, live.holdings)
                done, write = Chunk(task, lease, live, bench.files, bench.store, "worker", notice).run()
                assert done.model and write.saved.result()
                lease.reporter.flush()

            return train

        yield make
        redis.flushall()


def cost_of_eight_steps(prepare, count, folder, trainer, model, catalog):
    """What does not grow with the steps, such as the build and the snapshot, cancels out."""
    costs = []
    for steps in (2, 4, 12):  # The first fills the process's caches.
        train = prepare(folder / f"{prepare.__name__}{steps}", spec_of(trainer, model, steps), catalog)
        costs.append(count(train))
    return costs[2] - costs[1]


@pytest.mark.skipif(DEVICE == "cuda", reason="CUDA's own count is in the next test")
@pytest.mark.parametrize("trainer", CASES)
def test_a_step_adds_no_wait_and_no_call_to_redis(in_one_chunk, monkeypatch, tmp_path, model, catalog, trainer):
    counts, execute = Counter(), Redis.execute_command

    def counted(*arguments, **keywords):
        counts["redis"] += threading.current_thread() is threading.main_thread()
        return execute(*arguments, **keywords)

    def count(train):
        counts.clear()
        with Waits(counts):
            train()
        return counts.copy()

    monkeypatch.setattr(Redis, "execute_command", counted)
    ours, theirs = (
        cost_of_eight_steps(each, count, tmp_path, trainer, model, catalog) for each in (in_one_chunk, plain)
    )
    assert theirs["item"] >= 8
    assert ours == theirs


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", CASES)
def test_a_step_adds_no_wait_that_cuda_counts(in_one_chunk, tmp_path, model, catalog, trainer):
    def count(train):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    ours, theirs = (
        cost_of_eight_steps(each, count, tmp_path, trainer, model, catalog) for each in (in_one_chunk, plain)
    )
    assert ours <= theirs > 0
