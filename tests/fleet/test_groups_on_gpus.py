"""Groups over NCCL, and slots, on real GPUs."""

import functools
import os
import signal
from collections import defaultdict
from itertools import combinations

import pytest
import torch

from support import cases, two_gpus
from support.fleets import Fleet
from support.gates import at_each_step
from support.plain import assert_same
from support.torchrun import plain_trl_on
from tunefleet import choice

pytestmark = pytest.mark.gpu

LAYOUTS = ["DDP on 2", "FSDP2 on 2"]


def specs_of(folders, layout):
    return {
        f"{trainer}: {name}": spec | {"args": spec["args"] | {"full_determinism": True}}
        for trainer, family in cases.on_several_devices(folders, layout).items()
        for name, spec in family.items()
    }


@pytest.fixture(scope="module")
def under_torchrun(folders, all_gpus):
    return functools.cache(lambda layout: plain_trl_on(2, specs_of(folders, layout), all_gpus))


@pytest.fixture(scope="module", params=["live", "rebuilt"])
def pair(request, tmp_path_factory, fields, all_gpus):
    options, variables = two_gpus.fleet_options(tmp_path_factory.mktemp("patch"), all_gpus)
    variables |= {"TUNEFLEET_LIVE_BUDGET": "0"} if request.param == "rebuilt" else {}
    fleet = Fleet(tmp_path_factory.mktemp("home"), fields, 2, **variables)
    try:
        fleet.cli("up", *options)
        yield fleet
    finally:
        fleet.close()


@pytest.mark.parametrize("name", specs_of(defaultdict(str), LAYOUTS[0]))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_equals_plain_trl_under_torchrun(pair, under_torchrun, folders, layout, name):
    (run,) = pair.train(specs_of(folders, layout)[name] | {"name": f"{layout}, {name}", "trackers": []})["runs"]
    assert (run["state"], run["error"], run["retries"]) == ("completed", None, 0)
    assert_same(run["model"], run["history"], under_torchrun(layout)[name])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_killed_rank_costs_one_chunk_beside_a_single_run(pair, under_torchrun, expected, folders, tmp_path, layout):
    marker, spec = tmp_path / "killed", specs_of(folders, layout)["sft: full"]
    single = spec | {"devices_per_run": 1, "args": {key: spec["args"][key] for key in spec["args"] if key != "fsdp"}}

    def kill_once(args, step):
        if (args.process_index, step) == (1, 3) and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    configs = [spec | {"trainer_kwargs": at_each_step(kill_once)}, single]
    in_group, alone = pair.train(cases.as_sweep(f"killed, {layout}", configs, chunks=2))["runs"]
    assert [(run["state"], run["retries"]) for run in (in_group, alone)] == [("completed", 1), ("completed", 0)]
    assert_same(in_group["model"], in_group["history"], under_torchrun(layout)["sft: full"])
    assert_same(alone["model"], alone["history"], expected(single, "cuda"))


def test_slots_share_a_gpu_only_where_the_peaks_fit(new_fleet, spec, expected, all_gpus):
    def reserve(args, step):
        """Runs 3 and 4 each need most of the GPU's memory."""
        if args.seed > 2:
            torch.empty(int(0.55 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")

    def overlap(run, other):
        pairs = [(one, another) for one in run["chunks"][1:] for another in other["chunks"][1:]]
        return any(a["first_step_at"] < b["last_step_at"] and b["first_step_at"] < a["last_step_at"] for a, b in pairs)

    fleet = new_fleet(CUDA_VISIBLE_DEVICES=all_gpus)
    fleet.cli("up", "--gpus", "all", "--workers", 1, "--slots", 2)
    args = spec["args"] | {"full_determinism": True, "max_steps": 40}
    small = fleet.train(spec | {"args": args | {"seed": choice(1, 2)}})["runs"]
    assert overlap(*small)
    for seed, run in enumerate(small, 1):
        assert_same(run["model"], run["history"], expected(spec | {"args": args | {"seed": seed}}, "cuda"))
    sweep = spec | {"name": "large", "args": args | {"seed": choice(3, 4)}, "trainer_kwargs": at_each_step(reserve)}
    large = fleet.train(sweep)["runs"]
    assert [(run["state"], run["retries"]) for run in large] == [("completed", 0)] * 2
    assert not any(overlap(*two) for two in combinations(large, 2))
