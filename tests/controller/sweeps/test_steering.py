"""Stopping, resuming, cloning, deleting and submitting again, on a real fleet."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import cases
from support.fleets import TUNEFLEET, wait_until, write_spec
from support.gates import gated, wait_at
from support.plain import assert_same, read_weights
from tunefleet import InputError, NotFoundError, choice

CASES = {"sft": cases.case, "dpo": cases.dpo_case, "grpo": cases.grpo_case}


def stop_at_gate(fleet, name, gate, *runs):
    wait_at(gate)
    stopping = fleet.spawn("stop", name, *runs)
    wait_until(lambda: fleet.sweep(name)["runs"][0]["state"] == "stopped")
    gate.unlink()
    assert stopping.wait() == 0


@pytest.mark.parametrize("trainer", CASES)
def test_a_stopped_run_and_its_state_clone_both_end_as_plain_trl(fleet, spec, expected, tmp_path, trainer):
    options = {"steps_per_generation": 2, "per_device_train_batch_size": 2, "beta": 0.1} if trainer == "grpo" else {}
    spec |= {"trainer": trainer, **CASES[trainer](logging_steps=2, **options)}
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=5) | {"chunks": 2})
    stop_at_gate(fleet, sweep.name, tmp_path / "gate", 1)
    assert (sweep.runs[1].state, sweep.runs[1].step) == ("stopped", 5)
    assert read_weights(sweep.runs[1].export(tmp_path / "stopped"))

    clone = sweep.runs[1].clone(start="state")
    sweep.runs[1].resume()
    runs = fleet.sweep(sweep.wait().name)["runs"]
    assert (clone.id, [run["parent"] for run in runs], runs[1]["chunks"][0]["from_step"]) == (2, [None, 1], 5)
    for run in runs:
        assert_same(run["model"], run["history"], expected(spec))


def test_clones_take_new_values_keep_the_rest_and_outlive_their_parent(fleet, spec, tmp_path):
    spec["args"] |= {"max_steps": 10, "lr_scheduler_type": "constant"}
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=3) | {"chunks": 2})
    stop_at_gate(fleet, sweep.name, tmp_path / "gate")
    assert sweep.wait().state == "stopped"
    parent, stored = (
        read_weights(sweep.runs[1].export(tmp_path / "parent")),
        fleet.sweep(sweep.name)["runs"][0]["model"],
    )

    assert fleet.cli("clone", sweep.name, 1, "--start", "state", "--set", "args.learning_rate=1e-4").stdout == "2\n"
    sweep.runs[1].clone({"args.learning_rate": 0.0}, start="weights")
    sweep.runs[1].clone({"lora": {"r": 2}, "data.train": cases.TRAIN[:8]})
    sweep.runs[1].delete()
    assert not Path(stored).parents[1].exists()
    state, weights, fresh = fleet.sweep(sweep.wait().name)["runs"]
    assert [(run["state"], run["step"], run["parent"]) for run in (state, weights, fresh)] == [("completed", 10, 1)] * 3
    assert [row["learning_rate"] for row in state["history"][1:]] == [5e-3] * 3 + [1e-4] * 7
    assert weights["chunks"][0]["from_step"] == 0
    assert weights["baseline"] == weights["score"] != state["baseline"]
    assert all(tensor.equal(parent[name]) for name, tensor in read_weights(weights["model"]).items())
    assert fresh["params"]["lora.r"] == 2
    assert set(re.findall(r"\((.*)clone of 1\)", fleet.cli("status", sweep.name).stdout)) == {"state ", "weights ", ""}

    longer = sweep.runs[2].clone({"args.max_steps": 13}, start="state")
    history = sweep.wait().history().query(f"run == {longer.id}")
    assert (list(history["step"]), history["train_loss"].count()) == (list(range(14)), 1)


def test_a_running_parent_is_cloned_where_it_is_and_a_warm_dpo_clone_keeps_the_reference(fleet, spec):
    spec |= {"trainer": "dpo", **cases.dpo_case(lora=None, max_steps=100_000)}
    sweep = fleet.submit(spec)
    step = wait_until(lambda: sweep.runs[1].step)
    clone = sweep.runs[1].clone({"args.max_steps": 1}, start="weights")
    wait_until(lambda: clone.state == "completed" and sweep.runs[1].step > step)
    parent, cloned = fleet.sweep(sweep.name)["runs"]
    assert parent["chunks"][0]["to_step"] >= step
    # Against itself as the reference, a model's rewards are zero.
    assert parent["history"][0]["eval_rewards/chosen"] == 0 != cloned["history"][0]["eval_rewards/chosen"]
    sweep.delete()
    wait_until(lambda: not any(worker["run"] for worker in fleet.status()["workers"]) and not fleet.snapshots())
    wait_until(lambda: not list(fleet.home.glob("store/sweeps/*a_running_parent*")))
    with pytest.raises(NotFoundError):
        sweep.results()


def test_wrong_orders_name_the_cause_and_change_nothing(fleet, spec):
    before = fleet.train(spec)
    run = fleet.client().sweep(spec["name"]).runs[1]
    for changes, start, message in [
        ({"lora.r": 8}, "weights", "lora.r: this changes the shape of the weights"),
        ({"lora": None}, "state", "changes the shape"),
        ({"args.per_device_train_batch_size": 2}, "state", "Start it from 'weights' or 'fresh'"),
        ({}, "state", "no steps left"),
        ({"args.max_steps": 12}, "state", "no steps left"),
        ({"args.num_train_epochs": 1.5}, "state", "no steps left"),
        ({"learning_rate": 1}, "fresh", "as args.learning_rate"),
        ({"args.learning_rte": 1}, "fresh", "Did you mean 'learning_rate'"),
        ({"args.seed": choice(1, 2)}, "fresh", "takes no choice"),
        ({"chunks": 2}, "fresh", "a clone cannot change this"),
        ({}, "warm", "The starts are: fresh, state, weights"),
    ]:
        with pytest.raises(InputError, match=message):
            run.clone(changes, start=start)
    for command in (["stop", 1, 7], ["resume", 7], ["clone", 7], ["delete", 1, 7, "--yes"]):
        assert "has no run 7. Its runs are: 1." in fleet.cli(command[0], spec["name"], *command[1:], expect=2).stderr
    assert "'best' is not a run's id" in fleet.cli("export", spec["name"], "best", expect=2).stderr
    for command, state in ((["stop", 1], "completed"), (["resume", 1], "completed"), (["resume"], "finished")):
        said = fleet.cli(command[0], spec["name"], *command[1:]).stderr
        assert said.endswith(f"is {state}, so there is nothing to {command[0]}.\n")
    asked = subprocess.run(
        [TUNEFLEET, "delete", spec["name"]], env=fleet.env, input="n\n", capture_output=True, text=True
    )
    assert (asked.returncode, "[y/N]" in asked.stderr) == (2, True)
    assert fleet.sweep(spec["name"]) == before


def states(sweep):
    return {run.id: run.state for run in sweep.runs.values()}


def test_submitting_again_keeps_adds_and_stops(fleet, spec, tmp_path):
    def with_seeds(*seeds):
        return held | {"args": spec["args"] | {"seed": choice(*seeds)}}

    held = gated(spec, gate := tmp_path / "gate", step=1) | {"chunks": 1}
    sweep = fleet.submit(with_seeds(1, 2, 3, 4, 5))
    sweep.runs[3].stop()
    sweep.runs[4].delete()
    fleet.submit(with_seeds(1, 2, 3, 4, 6))
    gate.unlink()
    assert states(sweep.wait()) == {1: "completed", 2: "completed", 3: "stopped", 5: "stopped", 6: "completed"}
    assert sweep.runs[5].reason == "the spec no longer lists it"
    first = fleet.sweep(sweep.name)["runs"][0]

    assert states(fleet.submit(with_seeds(5, 3)).wait()) == states(sweep) | {5: "completed", 3: "stopped"}
    assert fleet.sweep(sweep.name)["runs"][0] == first


def test_a_change_of_data_is_refused_unless_it_replaces(fleet, spec, tmp_path):
    spec |= {"name": "again", "chunks": 1}
    first = fleet.train(spec)
    assert json.loads(fleet.cli("run", write_spec(tmp_path, spec), "--json").stdout)["id"] == first["id"]
    path = write_spec(tmp_path, spec | {"chunks": 2, "data": spec["data"] | {"train": cases.TRAIN[1:]}})
    refusal = fleet.cli("submit", path, expect=2).stderr
    assert ("chunks: 1 -> 2" in refusal, 'data.train: "rows ' in refusal, "--replace" in refusal) == (True, True, True)

    other = fleet.spawn("submit", path, "--replace", env=fleet.env | {"TUNEFLEET_USER": "someone else"})
    assert ("belongs to" in other.communicate()[1], other.returncode) == (True, 2)
    assert json.loads(fleet.cli("run", path, "--replace", "--json").stdout)["id"] != first["id"]
    assert fleet.sweep("again.1")["runs"] == first["runs"]


def test_an_objective_that_functions_do_not_log_is_refused_and_can_be_corrected(fleet, spec, tmp_path):
    (tmp_path / "mine.py").write_text("def score(predictions, references): return {'right': 1}")
    spec["metrics"] = {"function": f"{tmp_path}/mine.py:score", "generation": {"max_new_tokens": 1}}
    said = fleet.cli("run", write_spec(tmp_path, spec | {"objective": {"eval_rigth": "max"}}), expect=2).stderr
    assert ("No run logs the objective 'eval_rigth'" in said, "eval_right" in said) == (True, True)
    fleet.cli("run", write_spec(tmp_path, spec | {"objective": {"eval_right": "max"}, "chunks": 1}))

    late = spec | {"name": "found after a chunk", "objective": {"entropie": "min"}, "chunks": 2}
    late["trainer_kwargs"] = lambda *_: {}
    assert "No run logs" in fleet.train(late)["runs"][0]["error"]
    assert fleet.train(late | {"objective": {"entropy": "min"}})["best"] == 1


def test_a_sweep_that_ended_with_nothing_to_compare_needs_no_replace(fleet, spec):
    def metrics(**generation):
        return {"metrics": {"function": lambda *_: {"right": 1}, "generation": generation}, "chunks": 1}

    assert fleet.train(spec | metrics(max_tokens=1))["runs"][0]["state"] == "failed"
    unscored = fleet.train(spec | {"objective": {"entropie": "min"}, "trainer_kwargs": lambda *_: {}, "chunks": 1})
    assert (unscored["runs"][0]["state"], unscored["best"]) == ("completed", None)
    assert fleet.train(spec | metrics(max_new_tokens=1))["best"] == 1
    assert fleet.sweep(f"{spec['name']}.1")["id"] == unscored["id"]


def test_the_cadence_and_trls_saves_decide_what_is_written_when(fleet, spec, expected, tmp_path):
    cadence = {"evaluate": {"steps": 5, "epochs": 1}, "model": {"chunks": 2, "steps": 5}, "checkpoint": {"steps": 3}}
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=4) | {"chunks": 3, "cadence": cadence})
    folder = fleet.home / "store" / "sweeps" / fleet.sweep(sweep.name)["id"]
    wait_until(lambda: list(folder.glob("runs/1/checkpoints/*-step3.safetensors")))
    gate.unlink()
    (run,) = fleet.sweep(sweep.wait().name)["runs"]
    assert_same(run["model"], run["history"], expected(spec))
    assert [row["step"] for row in run["history"] if "eval_loss" in row] == [0, 5, 6, 10, 12]
    assert sorted(map(int, run["models"])) == [5, 8, 10, 12]
    assert (
        "at the steps 5, 8, 10, 12"
        in fleet.cli("export", sweep.name, "--step", 7, "--to", tmp_path / "7", expect=2).stderr
    )

    spec["args"] |= {"save_steps": 2, "save_total_limit": 2, "eval_strategy": "steps", "eval_steps": 2}
    saving = fleet.submit(
        spec | {"name": "saves", "objective": {"eval_loss": "max"}, "cadence": {"evaluate": None}}
    ).wait()
    models = fleet.sweep("saves")["runs"][0]["models"]
    assert sorted(models.values()) == [models["10"], models["12"]]
    wait_until(lambda: sorted(map(str, Path(models["12"]).parent.iterdir())) == sorted(models.values()))
    best, tenth = read_weights(saving.best().export(tmp_path / "best", step="best")), read_weights(models["10"])
    assert all(best[name].equal(tenth[name]) for name in tenth)


def test_a_cadence_in_seconds(fleet, spec):
    run = fleet.train(spec | {"cadence": {"evaluate": {"seconds": 1e-6}, "model": {"seconds": 1e6}}})["runs"][0]
    assert ([row["step"] for row in run["history"] if "eval_loss" in row], list(run["models"])) == (
        list(range(13)),
        ["12"],
    )
