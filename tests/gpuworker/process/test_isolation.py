"""Whatever one sweep's code does to its process, or raises, it reaches no other sweep and wedges no worker."""

import asyncio
import errno
import io
import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from support import cases, functions
from support.gates import at_each_step
from support.plain import assert_same
from tunefleet import choice


def patch_a_class():
    from transformers.models.llama.modeling_llama import LlamaMLP

    LlamaMLP.forward = lambda self, hidden: hidden * 0.5


def patch_a_function():
    torch.nn.functional.silu = torch.tanh


def patch_a_table():
    from transformers.activations import ACT2FN

    ACT2FN["silu"] = torch.nn.Tanh


def hook_every_module():
    def halve(module, inputs, output):
        return output * 0.5 if isinstance(module, torch.nn.Linear) else output

    torch.nn.modules.module.register_module_forward_hook(halve)


def turn_a_back_end_off():
    torch.backends.cuda.enable_flash_sdp(False)


def turn_gradients_off():
    torch.set_grad_enabled(False)


def redirect_the_output():
    sys.stdout = io.StringIO()


def close_the_output():
    sys.stdout.close()


PATCHES = [
    patch_a_class,
    patch_a_function,
    patch_a_table,
    hook_every_module,
    turn_a_back_end_off,
    turn_gradients_off,
    redirect_the_output,
    close_the_output,
]


def pid_of(fleet):
    return fleet.wait_for_workers()[0]["pid"]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.__name__)
def test_a_sweep_that_changes_its_process_leaves_the_next_one_exact(shared_fleet, spec, expected, patch):
    fleet, guilty = shared_fleet(1), spec | cases.case(max_steps=2) | {"name": f"{spec['name'][-40:]} first"}
    fleet.train(guilty | {"trainer_kwargs": at_each_step(lambda *_: patch()), "chunks": 1}, seconds=60)
    sweep = fleet.submit(spec | {"chunks": 1}).wait(timeout=60)
    (run,) = fleet.sweep(sweep.name)["runs"]
    assert (run["error"], run["retries"], "'loss'" in sweep.logs()) == (None, 0, True)
    assert_same(run["model"], run["history"], expected(spec))


def test_runs_that_patch_take_turns_with_others_and_all_end_as_plain_trl(shared_fleet, spec, expected, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def patching(*_):
        class Patch(TrainerCallback):
            def on_train_begin(self, *_, **__):
                forward = LlamaMLP.forward
                LlamaMLP.forward = lambda self, hidden: forward(self, hidden) * 0.5

        return {"callbacks": [Patch()]}

    sweep = shared_fleet(1).train(spec | {"trainer_kwargs": choice(patching, None), "chunks": 3})
    patched, innocent = sweep["runs"]
    assert_same(innocent["model"], innocent["history"], expected(spec))
    monkeypatch.setattr(LlamaMLP, "forward", LlamaMLP.forward)
    assert_same(patched["model"], patched["history"], expected(spec | {"trainer_kwargs": patching}))
    assert any("LlamaMLP.forward for the whole process" in warning for warning in sweep["warnings"])


def test_code_that_behaves_well_keeps_its_process(shared_fleet, spec):
    fleet = shared_fleet(1)
    fleet.train(spec | cases.case(max_steps=1) | {"name": "after any that patched"})
    pid = pid_of(fleet)
    metrics = {"function": lambda predictions, references: {"right": 1}, "generation": {"max_new_tokens": 2}}
    rewarded = cases.grpo_case(rewards=[functions.distinct_letters, functions.noisy_length], max_steps=4)
    for number, more in enumerate(
        [
            {"trainer": "grpo", **rewarded},
            {"metrics": metrics, "trainer_kwargs": functions.stateful_callback},
            {"trainer": "dpo", **cases.dpo_case(bf16=True), "trainer_kwargs": lambda *_: {}},
            {"model": {"name": spec["model"], "quantization": "nf4"}, "trainer_kwargs": functions.masking_collator},
            {"model": {"factory": functions.noisy_model, "kwargs": {"name": spec["model"]}}},
        ]
    ):
        sweep = fleet.train(spec | more | {"name": f"well behaved {number}", "chunks": 2})
        assert (sweep["runs"][0]["error"], [each for each in sweep["warnings"] if "process" in each]) == (None, [])
    assert pid_of(fleet) == pid


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_whatever_a_function_raises_fails_its_run_at_once(fleet, spec, error):
    def fail(*_):
        raise error

    (run,) = fleet.train(spec | {"trainer_kwargs": at_each_step(fail)}, seconds=25)["runs"]
    assert (run["state"], run["retries"], error.__name__ in run["error"]) == ("failed", 0, True)


def test_a_full_disk_of_a_callbacks_own_fails_its_run_alone(fleet, spec):
    def write_to_a_full_disk(args, step):
        if args.seed == 1:
            Path("/dev/full").write_text("notes")

    spec["args"] |= {"seed": choice(1, 2)}
    sweep = fleet.train(spec | {"trainer_kwargs": at_each_step(write_to_a_full_disk)}, seconds=60)
    assert ([run["state"] for run in sweep["runs"]], sweep["paused"]) == (["failed", "completed"], None)
    assert os.strerror(errno.ENOSPC) in sweep["runs"][0]["error"]
