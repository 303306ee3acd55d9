"""Runs on several devices end with the weights and logs of plain TRL under torchrun."""

import functools
import os
import signal
from collections import defaultdict
from itertools import pairwise

import pytest

from support import cases
from support.gates import at_each_step
from support.plain import assert_same
from support.torchrun import plain_trl_on

CHUNKS = 3
TRAINERS = ("sft", "dpo", "grpo")


@pytest.fixture(scope="module")
def under_torchrun(folders):
    @functools.cache
    def train(ranks):
        specs = {
            (layout, trainer, name): spec
            for layout, (devices, _) in cases.LAYOUTS.items()
            for trainer, family in cases.on_several_devices(folders, layout).items()
            for name, spec in family.items()
            if devices == ranks
        }
        return plain_trl_on(ranks, specs)

    return lambda layout, trainer, name: train(cases.LAYOUTS[layout][0])[layout, trainer, name]


def on_one_device(spec):
    args = {key: value for key, value in spec["args"].items() if key != "fsdp"}
    return spec | {"devices_per_run": 1, "args": args}


@pytest.fixture(scope="module")
def trained(shared_fleet, folders):
    """A trainer's cases as one sweep on as many workers as a group has. With the live tier, a single run joins them."""

    @functools.cache
    def train(layout, trainer, live):
        family = cases.on_several_devices(folders, layout)[trainer]
        specs = family | ({"single": on_one_device(family["lora"])} if live else {})
        sweep = cases.as_sweep(f"{trainer} with {layout}", list(specs.values()), CHUNKS if live else 4)
        runs = shared_fleet(cases.LAYOUTS[layout][0], live).train(sweep)["runs"]
        return {name: (run, spec) for run, (name, spec) in zip(runs, specs.items(), strict=True)}

    return train


def each_case():
    for layout in cases.LAYOUTS:
        for trainer, family in cases.on_several_devices(defaultdict(str), layout).items():
            for live in (True, False):
                for name in family:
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
def test_a_killed_rank_costs_one_chunk(shared_fleet, under_torchrun, folders, tmp_path, layout, trainer):
    devices = cases.LAYOUTS[layout][0]
    victim, steps = TRAINERS.index(trainer) % devices, tmp_path / "steps"

    def kill_once(args, step):
        if args.process_index == victim:
            with steps.open("a") as file:
                file.write(str(step))
            if steps.read_text() == "123":
                os.kill(os.getpid(), signal.SIGKILL)

    name, spec = list(cases.on_several_devices(folders, layout)[trainer].items())[trainer == "sft"]
    sweep = spec | {"name": f"{trainer} killed, {layout}", "chunks": 2, "trackers": []}
    (run,) = shared_fleet(devices).train(sweep | {"trainer_kwargs": at_each_step(kill_once)})["runs"]
    assert (run["state"], run["error"], run["retries"], steps.read_text()) == ("completed", None, 1, "12334")
    assert_same(run["model"], run["history"], under_torchrun(layout, trainer, name))
