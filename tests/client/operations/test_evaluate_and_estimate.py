"""`evaluate` and `estimate`, which answer a question with a sweep that is gone afterwards."""

import json

import pytest

from support import cases, tiny
from support.fleets import wait_until, write_spec
from tunefleet import InputError, choice
from tunefleet.operations.estimate import Shape, share_left, sweep_seconds
from tunefleet_common.protocol.timings import Timings
from tunefleet_common.spec.policies import Halving


def assert_no_temporary_sweep_left(fleet):
    assert not [
        each
        for each in fleet.status()["sweeps"]
        if each["name"].startswith("estimate-") or "-evaluation-" in each["name"]
    ]
    wait_until(
        lambda: not [*fleet.home.glob("store/sweeps/estimate-*"), *fleet.home.glob("store/sweeps/*-evaluation-*")]
    )


@pytest.mark.parametrize("trainer", ["sft", "dpo"])
def test_evaluate_gives_what_plain_trl_gives_after_the_same_training(fleet, spec, expected, tmp_path, trainer):
    other = tiny.rows(7, seed=9) if trainer == "sft" else tiny.pairs(7, seed=9)
    spec |= {"trainer": trainer, **(cases.case() if trainer == "sft" else cases.dpo_case(lora=None)), "chunks": 1}
    rates = [1e-4, spec["args"]["learning_rate"]]
    sweep = fleet.submit(spec | {"args": spec["args"] | {"learning_rate": choice(*rates)}}).wait()
    before = fleet.sweep(sweep.name)
    (tmp_path / "other.json").write_text(json.dumps(other))
    result = json.loads(fleet.cli("evaluate", sweep.name, "--data", "other.json", "--json", cwd=tmp_path).stdout)
    (run,) = [run for run in result["runs"] if run["id"] == 2]
    plain = expected(spec | {"data": spec["data"] | {"eval": other}}).final_evaluation
    wanted = {name: value for name, value in plain.items() if name.startswith("eval_") and name != "eval_num_tokens"}
    assert wanted.items() <= run["metrics"].items()
    ((metric, way),) = result["objective"].items()
    scores = [run["metrics"][metric] for run in result["runs"]]
    assert (len(scores), scores) == (2, sorted(scores, reverse=way == "max"))
    after = fleet.sweep(sweep.name)
    (kept,) = after["evaluations"]
    assert (kept["data"], [run["metrics"][metric] for run in kept["runs"]]) == ("other.json", scores)
    assert after == before | {"evaluations": [kept]}
    assert_no_temporary_sweep_left(fleet)


def test_evaluate_calls_the_rewards_and_the_metrics_and_refuses_what_it_cannot_score(fleet, spec, tmp_path):
    spec |= {"trainer": "grpo", **cases.grpo_case(max_steps=2), "chunks": 1}
    spec["metrics"] = {
        "function": lambda predictions, references: {"rows": len(references)},
        "generation": {"max_new_tokens": 2},
    }
    sweep = fleet.submit(spec | {"configs": [{}, {"lora": {"target_modules": ["absent"]}}]}).wait()
    (row,) = sweep.evaluate(tiny.rows(3, seed=9)).to_dict("records")
    assert (row["run"], row["eval_rows"], row["eval_reward"] > 0, row["error"]) == (1, 3, True, None)
    (tmp_path / "wrong.csv").write_text("question,answer\na,b\n")
    for data, runs, message in (
        (tiny.rows(3), [2], "Run 2 is failed, so it has no model"),
        (tiny.rows(3), [7], "has no run 7"),
        (tmp_path / "wrong.csv", None, "GRPO needs a 'prompt'"),
        (tmp_path / "absent.csv", None, "absent.csv"),
        (0.1, None, "Give a file"),
    ):
        with pytest.raises(InputError, match=message):
            sweep.evaluate(data, runs)
    assert_no_temporary_sweep_left(fleet)


def test_estimate_times_each_shape_once_and_says_which_cannot_be_trained(fleet, spec, tmp_path):
    spec["args"] |= {"learning_rate": choice(1e-3, 1e-2), "max_steps": 1000}
    spec["configs"] = [
        {"lora": {"r": 2}},
        {"lora": None, "args": {"max_steps": 3}},
        {"lora": {"target_modules": ["no"]}},
    ]
    result = json.loads(fleet.cli("estimate", write_spec(tmp_path, spec), "--json", expect=1).stdout)
    long, short, broken = result["shapes"]
    assert [(shape["runs"], shape.get("total_steps")) for shape in result["shapes"]] == [(2, 1000), (2, 3), (2, None)]
    assert (result["workers"], result["fleet_seconds"], "not found" in broken["error"]) == (2, 0, True)
    assert long["run_seconds"] > 1000 * long["step_seconds"] + 8 * long["eval_seconds"] > 0
    assert result["seconds"] > long["run_seconds"] + short["run_seconds"]
    assert min(long["peak_memory"], long["tokens_per_second"], long["eval_seconds"]) > 0
    assert spec["name"] not in [sweep["name"] for sweep in fleet.status()["sweeps"]]
    assert_no_temporary_sweep_left(fleet)


def test_a_sweeps_time_is_its_work_shared_evenly_but_no_less_than_one_runs():
    unused = {"snapshots": 0, "peak_memory": 0, "tokens_per_second": 0}
    timings = Timings(total_steps=100, step=1, evaluations=4, evaluation=5, warming_up=7, building=2, **unused)
    assert share_left(Halving(), 16) == 208 / 1024
    assert sweep_seconds([Shape({}, 8, timings, None)], workers=2, starts=1, share=1) == 7 + (2 * 5 + 8 * 122) / 2
    assert sweep_seconds([Shape({}, 8, timings, None)], workers=8, starts=1, share=0.25) == 7 + 5 + 122


def test_a_group_takes_all_its_devices_for_its_time_and_leaves_a_spare_one_idle():
    unused = {"snapshots": 0, "peak_memory": 0, "tokens_per_second": 0, "evaluations": 0, "evaluation": 0}
    timings = Timings(total_steps=100, step=1, warming_up=0, **unused)
    pairs, singles = Shape({}, 4, timings, None, devices=2), Shape({}, 7, timings, None)
    assert sweep_seconds([pairs], workers=4, starts=1, share=1) == 200
    assert sweep_seconds([pairs], workers=3, starts=1, share=1) == 400
    assert sweep_seconds([pairs, singles], workers=3, starts=1, share=1) == 500
    assert sweep_seconds([pairs, singles], workers=4, starts=1, share=1, slots=2) == 400 + 700 / 4
