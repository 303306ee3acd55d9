"""`prune: auto` and budgets on a real fleet, against plain TRL."""

import json
import random

import pytest
from playwright.sync_api import expect

from support import cases, tiny
from support.fleets import wait_until
from support.plain import assert_same
from support.played import button, row
from support.scoring import plain_evaluation
from tunefleet import choice, loguniform

EVAL_ROWS = 20


def with_args(spec, **args):
    return spec | {"args": spec["args"] | args}


def assert_exact(run, plain):
    """Plain TRL has no partial scores."""
    history = [{name: each[name] for name in each if not name.startswith("partial_")} for each in run["history"]]
    assert_same(run["model"], history, plain)


def chosen(rows, count):
    return [rows[place] for place in sorted(random.Random(0).sample(range(len(rows)), len(rows))[:count])]


def test_the_winner_equals_plain_trl_and_the_others_are_scored_only_when_asked(fleet, spec, expected, page, tmp_path):
    rows = tiny.rows(40, seed=1)
    spec = with_args(spec, max_steps=8) | {"data": {"train": cases.TRAIN, "eval": rows}}
    sweep = fleet.submit(with_args(spec, learning_rate=choice(1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 2e-2)) | {"prune": "auto"})
    view = fleet.sweep(sweep.wait().name)
    runs = view["runs"]
    assert [(run["step"], run["rank"]) for run in runs] == [(1, 6), (1, 5), (2, 4), (2, 3), (4, 2), (8, 1)]
    assert_exact(runs[5], expected(with_args(spec, learning_rate=2e-2)))
    assert [each["step"] for each in runs[5]["history"] if "eval_loss" in each] == [0, 2, 4, 8]
    first = runs[0]
    assert (first["is_set_aside"], first["model"], first["score"], first["metrics"]["eval_loss"]) == (True, *[None] * 3)
    assert (first["partial_rows"], runs[2]["partial_rows"], view["leader"]) == (32, None, 6)
    assert "2 runs were set aside with a score (~) on only some of the eval rows" in view["notices"][0]
    assert "Run 6 ranks first: it is ahead of run 5 as it stands at step 4 of 8, by" in view["finding"]
    assert f"~{first['partial_score']:.4f} (32 rows)" in fleet.cli("status", sweep.name).stdout

    exported = sweep.runs[1].export(tmp_path / "first")
    first = fleet.sweep(sweep.name)["runs"][0]
    assert (first["score"], first["rank"]) == (plain_evaluation(exported, spec)["eval_loss"], 6)
    for count in (16, 32):
        on_some = plain_evaluation(exported, spec, chosen(rows, count))["eval_loss"]
        assert first["history"][1][f"partial_{count}_rows/eval_loss"] == on_some
    assert sweep.runs[6].compare(sweep.runs[3]).shared_rows == 40

    page.goto(sweep._connection.dashboard(sweep.name))
    expect(row(page, 2)).to_contain_text("set aside")
    expect(row(page, 2)).to_contain_text("(32 rows)")
    row(page, 2).get_by_text("set aside").click()
    button(page, "Score").click()
    expect(row(page, 2)).not_to_contain_text("(32 rows)")
    wait_until(lambda: fleet.sweep(sweep.name)["runs"][1]["model"])

    child = {"name": "after auto", "model": {"sweep": sweep.name, "top": 2}, "lora": None, "chunks": 1}
    heirs = fleet.train(with_args(spec, max_steps=1) | child)["runs"]
    assert [heir["starts_from"]["run"] for heir in heirs] == [6, 5]
    assert list(sweep.evaluate(rows, [4])["eval_loss"]) == [runs[3]["score"]]


def other_trainers(folders):
    plain, pairs = tiny.rows(EVAL_ROWS, seed=1), tiny.pairs(EVAL_ROWS, seed=1)
    return {
        "dpo": (cases.dpo_case(precompute_ref_log_probs=True), pairs),
        "grpo": (cases.grpo_case(steps_per_generation=2), plain),
        "kto": (cases.kto_case(), tiny.labelled(EVAL_ROWS, seed=1)),
        "rloo": (cases.grpo_case(), plain),
        "reward": (cases.reward_case(), pairs),
        "distillation": (cases.distillation_case(folders), plain),
    }


@pytest.mark.parametrize("trainer", ["dpo", "grpo", "kto", "rloo", "reward", "distillation"])
def test_a_look_at_some_rows_leaves_each_trainer_exact(fleet, spec, folders, expected, trainer):
    case, rows = other_trainers(folders)[trainer]
    spec |= with_args(case, max_steps=3) | {"trainer": trainer, "data": case["data"] | {"eval": rows}}
    (run,) = fleet.train(spec | {"prune": "auto", "objective": {"eval_loss": "min"}})["runs"]
    assert_exact(run, expected(spec))
    assert run["history"][1]["partial_16_rows/eval_loss"] is not None


def test_a_metric_of_generated_text_is_judged_on_the_same_rows_by_all_ranks_and_runs(fleet, spec):
    def sum_of_ids(predictions, references, id):
        return {"ids": sum(id)}

    rows = [each | {"id": number} for number, each in enumerate(tiny.rows(70, seed=1))]
    spec = with_args(spec, max_steps=2, per_device_eval_batch_size=35) | {"data": {"train": rows[:8], "eval": rows}}
    spec |= {"metrics": {"function": sum_of_ids, "generation": {"max_new_tokens": 1}}, "objective": {"eval_ids": "max"}}
    runs = fleet.train(spec | {"prune": "auto", "devices_per_run": choice(1, 2)})["runs"]
    assert [run["history"][1]["partial_64_rows/eval_ids"] for run in runs] == [sum(chosen(range(70), 64))] * 2


def test_a_random_search_looks_at_all_its_draws_and_completes_the_best(fleet, spec):
    spec = with_args(spec, learning_rate=loguniform(1e-5, 1e-2), max_steps=4)
    view = fleet.train(spec | {"search": {"method": "random", "trials": 3}, "prune": "auto", "chunks": 1})
    by_rate = sorted(view["runs"], key=lambda run: run["params"]["args.learning_rate"])
    assert [run["step"] for run in by_rate] == [1, 2, 4]


def test_tpe_with_seeds_keeps_to_a_budget_of_steps_and_a_larger_budget_goes_on(fleet, spec):
    spec = with_args(spec, learning_rate=loguniform(1e-4, 1e-2), num_train_epochs=1, per_device_train_batch_size=3)
    spec |= {"search": {"method": "tpe", "trials": 3, "concurrent": 1}, "seeds": [1, 2], "chunks": 1}
    for steps, completed in ((22, 2), (48, 6)):
        view = fleet.train(spec | {"budget": {"steps": steps}})
        assert steps - 4 < sum(run["step"] for run in view["runs"]) <= steps
        assert sum(run["state"] == "completed" for run in view["runs"]) == completed


def test_a_budget_of_time_keeps_its_clock_when_the_spec_is_submitted_again(fleet, spec):
    spec = with_args(spec, max_steps=2) | {"budget": {"hours": 1}, "chunks": 1}
    first = fleet.train(spec)
    assert first["runs"][0]["state"] == "completed"
    assert fleet.train(spec)["deadline"] == first["deadline"]
    assert fleet.train(spec | {"budget": {"hours": 2}})["deadline"] > first["deadline"] + 3600


def test_a_sweep_whose_time_is_too_short_ends_and_says_so(fleet, spec):
    sweep = fleet.submit(with_args(spec, max_steps=10**6) | {"budget": {"hours": 2 / 3600}}).wait()
    view = json.loads(fleet.cli("status", sweep.name, "--json").stdout)
    assert (view["state"], view["runs"][0]["is_set_aside"]) == ("finished", True)
    assert view["warnings"][-1].startswith("The budget's time ran out before any run had completed.")
