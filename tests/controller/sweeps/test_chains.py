"""Sweeps that start from the best models of others."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from support import cases
from support.fleets import write_spec
from support.gates import gated, wait_at
from support.plain import assert_same
from tunefleet import InputError, choice
from tunefleet.fleet.connection import Connection
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.submission import submit_all
from tunefleet_common.system.settings import Settings

TOKENS = torch.arange(5, 25)[None]


def child_of(spec, config, trainer="dpo", **model):
    return (
        spec | config | {"name": f"after {spec['name']}", "trainer": trainer, "model": {"sweep": spec["name"], **model}}
    )


def test_one_command_tunes_sft_and_then_dpo_as_plain_trl_does_from_the_exported_models(fleet, spec, expected, tmp_path):
    spec["args"]["learning_rate"] = choice(1e-3, 1e-2, 1e-5)
    configs = [cases.dpo_case(), cases.dpo_case(lora=None)]
    child = child_of(spec, configs[0], top=2) | {"configs": [{}, {"lora": None}], "chunks": 2}
    (tmp_path / "dpo").mkdir()
    result = fleet.cli("run", write_spec(tmp_path / "dpo", child), write_spec(tmp_path, spec), "--json", "--history")
    sft, dpo = map(json.loads, result.stdout.splitlines())
    assert f"{child['name']} waits for {spec['name']} to end." in result.stderr
    assert [run["starts_from"] for run in dpo["runs"]] == [{"sweep": spec["name"], "run": run} for run in (2, 1, 2, 1)]
    parent = fleet.client().sweep(sft["name"])
    for run, config in zip(dpo["runs"][1:3], configs, strict=True):
        exported = parent.runs[run["starts_from"]["run"]].export(tmp_path / f"sft{run['id']}")
        start = {"trainer": "dpo", "model": {"name": spec["model"], "adapter": str(exported)}}
        assert_same(run["model"], run["history"], expected(config | start))
    assert f"Runs 1, 3 started from run 2 of {spec['name']}." in fleet.cli("status", dpo["name"]).stdout

    parent.delete()
    clone = fleet.client().sweep(dpo["name"]).runs[3].clone()
    run = fleet.sweep(clone.sweep.wait().name)["runs"][-1]
    assert_same(run["model"], run["history"], expected(config | start))


def test_a_child_takes_its_parents_dtype_and_quantization(fleet, spec, expected, tmp_path):
    base = {"name": spec["model"], "quantization": "nf4", "dtype": "bfloat16"}
    parent = fleet.submit(spec | {"model": base, "chunks": 1})
    (run,) = fleet.train(child_of(spec, cases.case(lora=None), "sft") | {"chunks": 2})["runs"]
    start = base | {"adapter": str(parent.best().export(tmp_path / "sft"))}
    assert_same(run["model"], run["history"], expected(spec | {"model": start, "lora": None}))


def test_a_chain_from_a_full_fine_tune_exports_all_that_its_models_stand_on(fleet, spec, expected, tmp_path):
    first = fleet.submit(spec := spec | {"lora": None, "chunks": 1})
    second = fleet.submit(middle := child_of(spec, cases.case(), "sft"))
    last = child_of(middle, cases.dpo_case(lora=None)) | {"name": "third", "reference": {"sweep": first.name}}
    (run,) = fleet.train(last)["runs"]
    full, adapter = (str(each.best().export(tmp_path / str(n))) for n, each in enumerate((first, second)))
    start = {"model": {"name": full, "adapter": adapter}, "reference": full}
    assert_same(run["model"], run["history"], expected(last | start))
    first.delete()
    second.delete()
    fleet.cli("export", "third", "--to", exported := tmp_path / "third")
    on_its_base = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(full), run["model"])
    assert AutoPeftModelForCausalLM.from_pretrained(exported)(TOKENS).logits.equal(on_its_base(TOKENS).logits)
    moved = exported.rename(tmp_path / "moved")
    assert AutoModelForCausalLM.from_pretrained(moved)(TOKENS).logits.equal(on_its_base(TOKENS).logits)


def test_a_child_says_when_its_parent_has_no_model_and_goes_on_once_it_has(fleet, spec, tmp_path):
    broken = spec | {"lora": {"target_modules": ["absent"]}, "chunks": 1}
    child = child_of(broken, cases.case(), "sft", top=2)
    result = fleet.cli("run", write_spec(tmp_path, broken), write_spec(tmp_path, child, "child"), expect=1)
    assert f"Runs 1, 2 failed: The sweep '{spec['name']}' ended with no model to start from." in result.stdout
    assert result.stderr.count("See the traceback") == 1
    fleet.submit(spec | {"chunks": 1})
    first, second = fleet.train(child)["runs"]
    assert (first["state"], second["state"]) == ("completed", "stopped")
    assert second["reason"] == f"the sweep '{spec['name']}' ended with only 1 model"

    better = fleet.client().sweep(spec["name"]).runs[2].clone({"args.learning_rate": 1e-2})
    assert better.sweep.wait().best().id == better.id
    runs = fleet.train(child)["runs"]
    assert [(run["state"], run["starts_from"]["run"]) for run in runs] == [("completed", 2), ("completed", better.id)]


def test_a_waiting_child_goes_over_to_the_sweep_that_replaces_its_parent(fleet, spec, tmp_path):
    fleet.submit(gated(spec, gate := tmp_path / "gate", step=5))
    child = fleet.submit(child_of(spec, cases.case(), "sft") | {"chunks": 1})
    wait_at(gate)
    assert (
        f"once {spec['name']} has ended"
        in fleet.cli("estimate", write_spec(tmp_path, child_of(spec, {}, "sft")), expect=2).stderr
    )
    with fleet.environment():
        fleet.client().submit(
            spec | {"args": spec["args"] | {"learning_rate": choice(1e-5, 1e-2)}, "chunks": 1}, replace=True
        )
    gate.unlink()
    assert fleet.sweep(child.wait().name)["runs"][0]["starts_from"]["run"] == 2


def test_a_stopped_parent_gives_what_it_has_with_a_warning(fleet, spec, tmp_path):
    parent = fleet.submit(first := gated(spec, gate := tmp_path / "gate", step=5))
    child = fleet.submit(child_of(spec, cases.case(), "sft") | {"chunks": 1})
    wait_at(gate)
    assert f"waiting for {spec['name']}" in fleet.cli("status", child.name).stdout
    fleet.reader().order("stop", parent.name, None)
    gate.unlink()
    result = fleet.sweep(child.wait().name)
    assert (result["runs"][0]["state"], result["waits_for"]) == ("completed", [])
    assert any("was stopped at step 5 of 12" in warning for warning in result["warnings"])
    for attempt in (
        lambda: fleet.submit(first | {"model": {"sweep": child.name}}),
        lambda: parent.runs[1].clone({"model": {"name": None, "sweep": child.name}}),
    ):
        with pytest.raises(InputError, match="they would form a cycle"):
            attempt()


def test_check_tries_a_child_on_the_model_that_its_parent_starts_from(new_fleet, spec, tmp_path):
    (folder := tmp_path / "child").mkdir()
    (folder / "rewards.py").write_text("def seven(completions, **_):\n    return [7] * len(completions)\n")
    child = child_of(spec, cases.grpo_case(), "grpo", top=2) | {"rewards": ["rewards.py:seven"], "lora": None}
    paths, fleet = (write_spec(folder, child), write_spec(tmp_path, spec)), new_fleet()
    assert f"give the spec of {spec['name']} too" in fleet.cli("check", paths[0]).stdout
    _, of_parent, of_child = fleet.cli("check", *paths).stdout.split("ranked by")
    assert "count towards the loss" in of_parent
    assert "Runs 1, 2: " in of_child and "The reward seven gives 7" in of_child


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"a": {"sweep": "b"}, "b": {"sweep": "a"}}, "These sweeps form a cycle: "),
        ({"a": {"sweep": "a"}}, "cannot start from itself"),
        ({"sft": "some/model", "dpo": {"sweep": "stf"}}, "model.sweep: there is no sweep named 'stf'"),
        ({"a": {"sweep": "b", "top": 0}}, "model.top: expected greater than 0"),
        ({"a": {"sweep": "b", "name": "some/model"}}, "give one of name, factory and sweep"),
        ({"a": {"name": "some/model", "top": 2}}, "chooses among the runs of a `sweep`"),
    ],
)
def test_a_cycle_or_an_unknown_parent_is_refused_before_a_fleet_starts(spec, tmp_path, models, message):
    sources = [load_spec(spec | {"name": name, "model": model}) for name, model in models.items()]
    with pytest.raises(InputError, match=message):
        next(submit_all(Connection(Settings(home=tmp_path)), sources, replace=False))
    assert not (tmp_path / "logs").exists()


def test_two_specs_of_one_name_are_refused(spec, tmp_path):
    sources = [load_spec(write_spec(tmp_path, spec, name)) for name in "ab"]
    with pytest.raises(InputError, match=r"a\.yaml and .*b\.yaml are both named"):
        next(submit_all(Connection(Settings(home=tmp_path)), sources, replace=False))
