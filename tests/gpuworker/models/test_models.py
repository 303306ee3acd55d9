"""Models that are made once per host, and exports that stand on their own."""

import contextlib

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from support import cases, tiny
from support.fleets import found, wait_until
from support.gates import gated, wait_at
from tunefleet import choice

TOKENS = torch.arange(5, 25)[None]


def mappings(fleet, fragment):
    """For each worker, the files with `fragment` in their path that it has mapped. None while one is replaced."""
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(worker["pid"]) for worker in fleet.wait_for_workers()]
        return [{each.path for each in process.memory_maps() if fragment in each.path} for process in processes]


def test_a_quantized_base_is_made_once_per_host_and_freed(fleet, spec, tmp_path):
    wait_until(lambda: mappings(fleet, ".weights") == [set(), set()])
    spec["model"] = {"name": tiny.make_model(tmp_path, seed=3), "quantization": "nf4"}
    spec["args"] |= {"seed": choice(1, 2)}
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=1))
    wait_at(gate, runs=2)
    one, other = mappings(fleet, ".weights")
    assert one == other == set(map(str, found(fleet.shm, "**/*.weights"))) != set()
    gate.unlink()
    assert sweep.wait().logs().count("Loading weights") == 1
    wait_until(lambda: not found(fleet.shm, "**/*.weights") and mappings(fleet, ".weights") == [set(), set()])


def test_runs_share_a_reference_and_compute_its_log_probabilities_once(shared_fleet, spec, tmp_path):
    spec |= {"trainer": "dpo", **cases.dpo_case(precompute_ref_log_probs=True, seed=choice(1, 2))}
    spec["reference"] = {"name": tiny.make_model(tmp_path, seed=4), "dtype": "bfloat16"}
    log = shared_fleet(2, live=False).submit(spec | {"chunks": 3}).wait().logs()
    # A warning from a process's first pass through a model can split the bar of the computing itself in two.
    assert log.count("Caching reference log probs for train") == 1
    assert log.count("Loading weights") <= 3  # The base on each worker, and the converted reference once.


def logits(model):
    return model.eval()(TOKENS).logits


def test_merge_folds_a_qlora_adapter_into_the_unquantized_base(fleet, spec, model, tmp_path):
    sweep = fleet.submit(spec | {"model": {"name": model, "quantization": "nf4"}}).wait()
    fleet.cli("export", sweep.name, "--to", tmp_path / "merged", "--merge")
    merged, base = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "merged", model))
    assert not getattr(merged, "is_quantized", False)
    assert not torch.allclose(logits(merged), logits(base), atol=1e-3)
    adapted = PeftModel.from_pretrained(base, sweep.best().export(tmp_path / "adapter"))
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-5, rtol=0)


@pytest.mark.parametrize("merge", [False, True])
def test_a_model_on_a_merged_adapter_includes_that_base(fleet, spec, folders, tmp_path, merge):
    spec |= {"name": "on a merged adapter", "model": {"name": folders["model"], "adapter": folders["adapter"]}}
    exported = fleet.submit(spec).wait().best().export(tmp_path / "out", merge=merge)
    stored = fleet.sweep(spec["name"])["runs"][0]["model"]
    start = AutoPeftModelForCausalLM.from_pretrained(folders["adapter"]).merge_and_unload()
    loaded = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(exported)
    assert merge or loaded.peft_config["default"].base_model_name_or_path == str(exported / "base")
    torch.testing.assert_close(logits(loaded), logits(PeftModel.from_pretrained(start, stored)), atol=1e-5, rtol=0)
