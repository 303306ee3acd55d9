"""Runs on several devices end with the weights and logs of plain TRL under torchrun."""

import contextlib
import functools
import os
import signal
from collections import defaultdict
from itertools import pairwise

import pytest

from support import ALL_CASES, cases
from support.gates import at_each_step
from support.plain import assert_same
from support.torchrun import plain_trl_on
from tunefleet_common.store import FolderStore
from tunefleet_common.store.archive import read_predictions

CHUNKS = 3
TRAINERS = ("sft", "dpo", "grpo")
BY_SIZE = sorted(cases.LAYOUTS, key=lambda layout: cases.LAYOUTS[layout][0])
"""The tests go up through the sizes and down again, so that each fleet gets its third worker only once."""
KILLED = {"sft": "full", "dpo": "lora", "grpo": "lora"}
"""The case in which a rank is killed."""


def cases_of(folders, layout, trainer):
    """Three ranks differ from two in the order of the gradients' sums, which a few cases are enough to show."""
    family = cases.on_several_devices(folders, layout)[trainer]
    if ALL_CASES or cases.LAYOUTS[layout][0] == 2:
        return family
    return {name: spec for name, spec in family.items() if name in ("lora", KILLED[trainer])}


@pytest.fixture(scope="module")
def fleet_for(shared_fleet):
    """The shared fleets of two workers. Each has a third worker while the tests' groups have three ranks."""
    with contextlib.ExitStack() as third_workers:

        def get(layout, live=True):
            devices, fleet = cases.LAYOUTS[layout][0], shared_fleet(2, live)
            if fleet.workers < devices:
                third_workers.enter_context(fleet.with_another_worker())
            elif fleet.workers > devices:
                third_workers.close()
            return fleet

        yield get


@pytest.fixture(scope="module")
def under_torchrun(folders):
    @functools.cache
    def train(ranks):
        specs = {
            (layout, trainer, name): spec
            for layout, (devices, _) in cases.LAYOUTS.items()
            for trainer in TRAINERS
            for name, spec in cases_of(folders, layout, trainer).items()
            if devices == ranks
        }
        return plain_trl_on(ranks, specs)

    return lambda layout, trainer, name: train(cases.LAYOUTS[layout][0])[layout, trainer, name]


def on_one_device(spec):
    args = {key: value for key, value in spec["args"].items() if key != "fsdp"}
    return spec | {"devices_per_run": 1, "args": args}


@pytest.fixture(scope="module")
def trained(fleet_for, folders):
    """A trainer's cases as one sweep on as many workers as a group has. With the live tier, a single run joins them."""

    @functools.cache
    def train(layout, trainer, live):
        family = cases_of(folders, layout, trainer)
        specs = family | ({"single": on_one_device(family["lora"])} if live else {})
        sweep = cases.as_sweep(f"{trainer} with {layout}", list(specs.values()), CHUNKS if live else 4)
        runs = fleet_for(layout, live).train(sweep)["runs"]
        return {name: (run, spec) for run, (name, spec) in zip(runs, specs.items(), strict=True)}

    return train


def each_case():
    for layout in BY_SIZE:
        for trainer in TRAINERS:
            for live in (True, False):
                for name in cases_of(defaultdict(str), layout, trainer):
                    yield pytest.param(layout, trainer, name, live, id=f"{layout}, {trainer}: {name}; live {live}")


@pytest.mark.parametrize(("layout", "trainer", "name", "live"), list(each_case()))
def test_a_run_equals_plain_trl_under_torchrun(trained, under_torchrun, layout, trainer, name, live):
    run, spec = trained(layout, trainer, live)[name]
    assert (run["state"], run["error"], run["retries"]) == ("completed", None, 0)
    assert [len(set(chunk["group"])) for chunk in run["chunks"]] == [spec["devices_per_run"]] * (CHUNKS if live else 4)
    assert_same(run["model"], run["history"], under_torchrun(layout, trainer, name))


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_single_run_between_a_groups_chunks_equals_plain_trl(trained, expected, layout, trainer):
    runs = trained(layout, trainer, True)
    (single, spec), (in_group, _) = runs["single"], runs["lora"]
    assert any(
        before["ended_at"] <= chunk["first_step_at"] <= after["first_step_at"] and chunk["worker"] in before["group"]
        for chunk in single["chunks"]
        for before, after in pairwise(in_group["chunks"])
    )
    assert_same(single["model"], single["history"], expected(spec))


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_group_counts_each_eval_row_as_often_as_one_device_does(trained, shared_fleet, layout, trainer):
    def counts(name):
        run, _ = trained(layout, trainer, True)[name]
        statistics = read_predictions(FolderStore(shared_fleet(2).home / "store"), run["predictions"]).statistics
        return {metric: [count for _, count in rows.values] for metric, rows in statistics.items()}

    assert counts("lora") == counts("single") != {}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("layout", BY_SIZE[::-1])
def test_a_killed_rank_costs_one_chunk(fleet_for, under_torchrun, folders, tmp_path, layout, trainer):
    devices = cases.LAYOUTS[layout][0]
    victim, steps = TRAINERS.index(trainer) % devices, tmp_path / "steps"

    def kill_once(args, step):
        if args.process_index == victim:
            with steps.open("a") as file:
                file.write(str(step))
            if steps.read_text() == "123":
                os.kill(os.getpid(), signal.SIGKILL)

    spec = cases_of(folders, layout, trainer)[KILLED[trainer]]
    sweep = spec | {"name": f"{trainer} killed, {layout}", "chunks": 2, "trackers": []}
    (run,) = fleet_for(layout).train(sweep | {"trainer_kwargs": at_each_step(kill_once)})["runs"]
    assert (run["state"], run["error"], run["retries"], steps.read_text()) == ("completed", None, 1, "12334")
    assert_same(run["model"], run["history"], under_torchrun(layout, trainer, KILLED[trainer]))
