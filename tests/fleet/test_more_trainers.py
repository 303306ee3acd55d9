"""KTO, RLOO, reward models, distillation and users' classes equal plain TRL through a kill, and on two ranks."""

import functools
import os
import signal

import pytest

from support import cases
from support.gates import at_each_step
from support.plain import assert_same
from support.torchrun import plain_trl_on

FAMILIES = ("kto", "rloo", "reward", "distillation", "classes")
LAYOUTS = ("DDP on 2", "FSDP2 on 2")
STEPS = 4


def first_case(family, folders, layout=None):
    trainer, configs = cases.FAMILIES[family]
    config = next(iter(configs(folders).values()))
    devices, args = cases.LAYOUTS[layout] if layout else (1, {})
    args = args | {"max_steps": STEPS, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    return config | {
        "trainer": trainer,
        "model": folders["model"],
        "devices_per_run": devices,
        "args": config["args"] | args,
    }


def killing_once(steps):
    """Kills the last rank in the third step, after it has noted each step in the file `steps`."""

    def kill(args, step):
        if args.process_index == args.world_size - 1:
            with steps.open("a") as file:
                file.write(str(step))
            if steps.read_text() == "123":
                os.kill(os.getpid(), signal.SIGKILL)

    return at_each_step(kill)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_killed_run_equals_plain_trl(fleet, expected, folders, tmp_path, family):
    spec, steps = first_case(family, folders), tmp_path / "steps"
    sweep = spec | {"name": f"{family} killed", "chunks": 2, "trackers": [], "trainer_kwargs": killing_once(steps)}
    (run,) = fleet.train(sweep)["runs"]
    assert (run["state"], run["error"], run["retries"], steps.read_text()) == ("completed", None, 1, "12334")
    assert_same(run["model"], run["history"], expected(spec))


@pytest.fixture(scope="module")
def under_torchrun(folders):
    """FSDP2 comes last, since Accelerate cannot go back from it."""
    specs = {(family, layout): first_case(family, folders, layout) for layout in LAYOUTS for family in FAMILIES}
    return plain_trl_on(2, specs)


@pytest.fixture(scope="module")
def on_two_ranks(shared_fleet, folders):
    """Each run is rebuilt for each of its steps."""

    @functools.cache
    def train(family):
        specs = [first_case(family, folders, layout) for layout in LAYOUTS]
        runs = shared_fleet(2, False).train(cases.as_sweep(f"{family} on two ranks", specs, STEPS))["runs"]
        return dict(zip(LAYOUTS, runs, strict=True))

    return train


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_on_two_ranks_equals_plain_trl_under_torchrun(on_two_ranks, under_torchrun, family, layout):
    run = on_two_ranks(family)[layout]
    assert (run["state"], run["error"], run["retries"]) == ("completed", None, 0)
    assert [len(set(chunk["group"])) for chunk in run["chunks"]] == [2] * STEPS
    assert_same(run["model"], run["history"], under_torchrun[family, layout])
