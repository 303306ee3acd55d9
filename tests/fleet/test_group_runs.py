"""Steering, scoring and faults of runs on several devices."""

import json
import os
import signal
import time

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from support import cases, tiny
from support.fleets import Fleet, wait_until, write_spec
from support.gates import at_each_step, gated, wait_at
from support.plain import assert_same, read_weights
from tunefleet import choice

SHARDING = pytest.mark.parametrize("sharding", [{}, {"fsdp": True}], ids=["DDP", "FSDP2"])


def on_two(spec, **args):
    args = {"max_steps": 6, "per_device_train_batch_size": 2} | args
    return spec | {"devices_per_run": 2, "chunks": 2, "args": spec["args"] | args}


def assert_equal_weights(folder, other):
    weights, others = read_weights(folder), read_weights(other)
    assert weights.keys() == others.keys()
    assert all(torch.equal(weights[name], others[name]) for name in weights)


def on_rank_1(action, at=2):
    return at_each_step(lambda args, step: (args.process_index, step) == (1, at) and action())


@SHARDING
def test_stop_resume_clones_and_export(fleet, spec, sharding, tmp_path):
    gate = tmp_path / "gate"
    spec = on_two(spec | {"lora": None}, **sharding)
    sweep = fleet.submit(gated(spec, gate, step=2))
    wait_at(gate)
    workers = fleet.status()["workers"]
    assert sorted((worker["run"], worker["rank"], worker["ranks"]) for worker in workers) == [(1, 0, 2), (1, 1, 2)]
    with fleet.environment():
        stopping = fleet.spawn("stop", spec["name"])
        wait_until(lambda: sweep.runs[1].state == "stopped")
        gate.unlink()
        assert stopping.wait() == 0
        parent = sweep.wait(timeout=300).runs[1]
        assert 2 <= parent.step <= 3
        stopped = parent.export(tmp_path / "stopped")
        parent.clone(start="state")
        parent.clone(start="fresh")
        parent.clone({"devices_per_run": 1, "args.fsdp": None, "args.learning_rate": 0.0}, start="weights")
        parent.resume()
        resumed, from_state, fresh, on_one = fleet.sweep(sweep.wait(timeout=300).name)["runs"]
    assert [(run["state"], run["retries"], run["devices"]) for run in (resumed, from_state, fresh, on_one)] == [
        ("completed", 0, devices) for devices in (2, 2, 2, 1)
    ]
    assert_equal_weights(resumed["model"], fresh["model"])
    assert_equal_weights(from_state["model"], fresh["model"])
    assert_equal_weights(on_one["model"], stopped)
    model, found = AutoModelForCausalLM.from_pretrained(resumed["model"], output_loading_info=True)
    assert (model.config.architectures, any(found.values())) == (["LlamaForCausalLM"], False)


def test_a_weights_clone_is_sharded_over_more_devices_and_starts_a_chain(fleet, spec, tmp_path):
    with fleet.environment():
        sweep = fleet.submit(spec | {"chunks": 1, "args": spec["args"] | {"max_steps": 2}}).wait(timeout=300)
        wrapping = {"args.activation_checkpointing": False, "args.fsdp_config": {"activation_checkpointing": True}}
        changes = {"devices_per_run": 2, "args.fsdp": True, "args.learning_rate": 0.0} | wrapping
        sweep.runs[1].clone(changes, start="weights")
        parent, clone = fleet.sweep(sweep.wait(timeout=300).name)["runs"]
    assert (clone["error"], clone["devices"]) == (None, 2)
    assert_equal_weights(clone["model"], parent["model"])
    child = on_two(spec, max_steps=2, fsdp=True) | {"name": "sharded child", "model": {"sweep": spec["name"]}}
    (run,) = fleet.train(child)["runs"]
    assert run["error"] is None
    assert run["baseline"] == pytest.approx(clone["score"], rel=1e-4)
    AutoPeftModelForCausalLM.from_pretrained(run["model"])


@SHARDING
def test_scores_are_those_of_the_exported_model(fleet, spec, sharding):
    """Five eval rows make three batches, so one rank is left over in the second round of generating."""

    def summary(predictions, references):
        letters = enumerate("|".join(predictions))
        return {"texts": len(predictions), "fingerprint": sum(place * ord(letter) for place, letter in letters)}

    metrics = {"function": summary, "generation": {"max_new_tokens": 4}}
    spec = on_two(spec, per_device_eval_batch_size=2, **sharding) | {"metrics": metrics}
    (run,) = fleet.train(spec)["runs"]
    assert (run["error"], run["metrics"]["eval_texts"]) == (None, len(cases.EVAL))
    with fleet.environment():
        again = fleet.client().sweep(spec["name"]).evaluate(cases.EVAL).iloc[0]
    assert (again["eval_loss"], again["eval_fingerprint"]) == (run["score"], run["metrics"]["eval_fingerprint"])
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(run["model"]).eval(), tiny.make_tokenizer()
    prompts = [tokenizer(row["prompt"], return_tensors="pt") for row in cases.EVAL]
    answers = [model.generate(**each, max_new_tokens=4)[0, each["input_ids"].shape[1] :] for each in prompts]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    assert summary(texts, None)["fingerprint"] == run["metrics"]["eval_fingerprint"]


def test_sharding_does_not_corrupt_a_4_bit_base_in_another_dtype_than_the_mixed_precision(fleet, spec, model):
    """Plain TRL with the same packing would be corrupted alike, so the base is compared with its copy under DDP."""
    own_packing = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_storage": "float16"}
    sharded = {"fsdp": True, "fsdp_config": {"cpu_offload": True}}
    configs = [
        {"model": {"name": model, "quantization": "nf4", "dtype": dtype}, "args": args}
        for dtype, args in [("float32", {}), ("float32", sharded), ("float16", sharded)]
    ]
    configs.append({"model": {"name": model, "kwargs": {"quantization_config": own_packing}}, "args": sharded})
    *runs, refused = fleet.train(on_two(spec, max_steps=1, bf16=True) | {"configs": configs})["runs"]
    assert [run["error"] for run in runs] == [None] * 3
    assert [run["baseline"] for run in runs] == pytest.approx([runs[0]["baseline"]] * 3, abs=2e-3)
    assert "Set bnb_4bit_quant_storage to bfloat16" in refused["error"]


def test_an_estimate_times_a_run_on_its_group(fleet, spec, tmp_path):
    estimate = json.loads(fleet.cli("estimate", write_spec(tmp_path, on_two(spec, fsdp=True)), "--json").stdout)
    (shape,) = estimate["shapes"]
    assert (shape["error"], shape["devices"], shape["total_steps"]) == (None, 2, 6)
    assert shape["step_seconds"] > 0


def test_a_sweep_of_groups_is_pruned(fleet, spec):
    spec = on_two(spec, learning_rate=choice(0.0, 5e-3, 1e-2)) | {"chunks": 3}
    sweep = fleet.train(spec | {"prune": {"method": "halving", "at": [0.5], "keep": 0.5}})
    assert [(run["state"], run["step"]) for run in sweep["runs"]] == [("pruned", 3), *[("completed", 6)] * 2]
    assert all(run["model"] for run in sweep["runs"])
    with fleet.environment():
        log = fleet.client().sweep(spec["name"]).runs[3].logs()
    assert log.count("'train_loss'") == 1, "only rank 0 prints the logs"


def test_a_live_group_is_not_rebuilt_after_a_single_run(fleet, spec, tmp_path):
    builds = tmp_path / "builds"

    def note_build(*_):
        with builds.open("a") as file:
            file.write(os.environ.get("RANK", "-") + str(int(torch.distributed.is_initialized())) + " ")
        return {}

    sweep = on_two(spec) | {"devices_per_run": choice(2, 1), "chunks": 3, "trainer_kwargs": note_build}
    assert [run["state"] for run in fleet.train(sweep)["runs"]] == ["completed"] * 2
    built = builds.read_text().split()
    assert (sorted(each for each in built if each != "-0"), "-0" in built) == (["01", "11"], True)


def test_weights_that_differ_between_the_ranks_survive_a_rebuild(shared_fleet, spec):
    def drifting(*_):
        from transformers import TrainerCallback

        class Drift(TrainerCallback):
            def on_step_end(self, args, state, control, model, **kwargs):
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight.data += 0.01 * args.process_index

        return {"callbacks": [Drift()]}

    spec = on_two(spec) | {"trainer_kwargs": drifting}
    (rebuilt,), (live,) = (shared_fleet(2, live).train(spec)["runs"] for live in (False, True))
    assert_equal_weights(rebuilt["model"], live["model"])


def test_an_error_on_one_rank_is_the_error_that_the_user_sees(fleet, spec):
    def fail():
        raise ValueError("the callback's own mistake")

    (run,) = fleet.train(on_two(spec) | {"trainer_kwargs": on_rank_1(fail)})["runs"]
    assert (run["state"], run["retries"]) == ("failed", 0)
    assert run["error"].startswith("On rank 1")
    assert "ValueError: the callback's own mistake" in run["error"]


def test_a_loss_that_is_not_finite_on_one_rank_is_a_divergence(fleet, spec):
    def poisoned(model, tokenizer):
        if os.environ["RANK"] == "1":
            model.model.norm.register_forward_hook(lambda norm, _, out: out * torch.nan if norm.training else out)
        return {}

    (run,) = fleet.train(on_two(spec) | {"trainer_kwargs": poisoned})["runs"]
    assert (run["state"], run["reason"]) == ("diverged", "its loss was not finite at step 1")
    assert [row["loss"] for row in run["history"] if "loss" in row] == [None]


def test_a_rank_that_is_busy_ends_when_another_dies(fleet, spec, tmp_path):
    """Rank 0 is in no collective that could fail, as with NCCL, which waits for a dead rank."""
    marker = tmp_path / "died"

    def act(args, step):
        if step == 2 and not marker.exists():
            torch.distributed.barrier()
            if args.process_index == 0:
                time.sleep(3600)
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    (run,) = fleet.train(on_two(spec) | {"trainer_kwargs": at_each_step(act)}, seconds=300)["runs"]
    assert (run["state"], run["retries"]) == ("completed", 1)


def test_a_group_forms_again_after_rank_0_has_died_while_it_formed(fleet, spec, tmp_path):
    marker = tmp_path / "died"

    def break_up_and_spoil_the_next_group(*_):
        from tunefleet_gpuworker.process import process_group

        connect = process_group._connect_store

        def connect_once(rank, size, share_port):
            process_group._connect_store = connect
            store = connect(rank, size, share_port)
            if rank == 0:
                store.wait(["rank 1 has connected"])
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            store.set("rank 1 has connected", "")
            return store

        process_group._connect_store = connect_once
        torch.distributed.barrier()
        raise ValueError("a failure ends the group")

    fleet.train(on_two(spec) | {"name": "spoiler", "trainer_kwargs": break_up_and_spoil_the_next_group})
    (run,) = fleet.train(on_two(spec, max_steps=2), seconds=120)["runs"]
    assert (marker.exists(), run["state"], run["retries"]) == (True, "completed", 1)


def test_a_group_that_no_host_can_hold_waits_and_says_why(fleet, spec):
    sweep = fleet.submit(on_two(spec, max_steps=2) | {"devices_per_run": choice(1, 3)})
    with fleet.environment():
        wait_until(lambda: sweep.runs[1].state == "completed")
        assert "3 devices" in wait_until(lambda: fleet.sweep(spec["name"])["paused"])
        sweep.delete()


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, fields):
    """Two devices with two slots each, no shared memory for snapshots, and a short stall limit."""
    fleet = Fleet(tmp_path_factory.mktemp("home"), fields, 2, TUNEFLEET_SHM_BUDGET="0", TUNEFLEET_STALL_SECONDS="8")
    try:
        fleet.cli("up", "--workers", 2, "--slots", 2)
        yield fleet
    finally:
        fleet.close()


def test_a_hung_rank_is_noticed_at_the_stall_limit_and_the_run_goes_on_from_the_store(cramped, fleet, spec, tmp_path):
    marker = tmp_path / "hung"

    def hang_once():
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    spec = on_two(spec, fsdp=True)
    (run,) = cramped.train(spec | {"trainer_kwargs": on_rank_1(hang_once, at=5)})["runs"]
    assert (run["state"], run["retries"], [chunk["from_step"] for chunk in run["chunks"]]) == ("completed", 1, [0, 3])
    devices = {worker["name"]: worker["device_id"] for worker in cramped.status()["workers"]}
    assert all(len({devices[name] for name in chunk["group"]}) == 2 for chunk in run["chunks"])
    assert_equal_weights(run["model"], fleet.train(spec)["runs"][0]["model"])


def test_runs_share_a_device_and_one_that_lacks_memory_gets_it_to_itself(cramped, spec, expected, tmp_path):
    gate, marker = tmp_path / "gate", tmp_path / "failed"
    seeds = [1, 2, 3, 4]

    def act(args, step):
        if step == 1:
            (tmp_path / f"reached{args.seed}").touch()
            while not gate.exists():
                (tmp_path / "waiting").write_bytes(bytes(1 << 17))  # To the watchdog, this is a download.
                time.sleep(0.02)
        if (args.seed, step) == (1, 2) and not marker.exists():
            marker.touch()
            raise torch.OutOfMemoryError("CUDA out of memory")

    wait_until(lambda: all(worker["pid"] for worker in cramped.status()["workers"]))
    args = spec["args"] | {"max_steps": 4}
    sweep = cramped.submit(spec | {"args": args | {"seed": choice(*seeds)}, "trainer_kwargs": at_each_step(act)})
    wait_until(lambda: len(list(tmp_path.glob("reached*"))) == len(seeds))
    gate.touch()
    runs = cramped.sweep(sweep.wait(timeout=300).name)["runs"]
    assert [run["retries"] for run in runs] == [1, 0, 0, 0]
    for run, seed in zip(runs, seeds, strict=True):
        assert_same(run["model"], run["history"], expected(spec | {"args": args | {"seed": seed}}))
    devices = {worker["name"]: worker["device_id"] for worker in cramped.status()["workers"]}
    for alone in runs[0]["chunks"][1:]:
        for other in (chunk for run in runs[1:] for chunk in run["chunks"]):
            overlaps = other["first_step_at"] < alone["last_step_at"] and alone["first_step_at"] < other["last_step_at"]
            assert not (overlaps and devices[other["worker"]] == devices[alone["worker"]])
