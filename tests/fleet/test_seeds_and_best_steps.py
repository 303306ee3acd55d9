"""`seeds`, `confirm`, `select: best` and `load_best_model_at_end` on a real fleet, against plain TRL."""

import json
from pathlib import Path

import torch

from support import cases
from support.fleets import wait_until
from support.plain import assert_same, read_weights
from support.scoring import plain_evaluation
from tunefleet import choice


def assert_same_weights(folder, weights):
    torch.testing.assert_close(read_weights(folder), weights, rtol=0, atol=0)


def test_seeds_and_confirm_train_what_args_seed_would(fleet, spec, expected):
    spec |= {"args": spec["args"] | {"max_steps": 2, "learning_rate": 1e-2}, "chunks": 1}
    grid = spec | {"args": spec["args"] | {"learning_rate": choice(1e-5, 1e-2)}, "seeds": [5]}
    name = fleet.train(grid)["name"]
    sweep = json.loads(fleet.cli("confirm", name, "--top", 1, "--seeds", 2, "--json", "--history").stdout)
    _, listed, added = sweep["runs"]
    for run, seed in ((listed, 5), (added, 1)):
        assert_same(run["model"], run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
        assert (run["configuration"], run["seeds"], run["mean"]) == (2, 2, (listed["score"] + added["score"]) / 2)
    assert sweep["best"] == min(listed, added, key=lambda run: run["score"])["id"]


def test_select_best_gives_one_model_to_the_ranking_the_export_evaluate_and_a_chain(fleet, spec, expected, tmp_path):
    def spoiling_the_fifth_step(*_):
        from transformers import TrainerCallback

        class Spoiler(TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                for name, weight in model.named_parameters() if state.global_step == 5 else ():
                    if "lora_B" in name:
                        weight.data.neg_()

        return {"callbacks": [Spoiler()]}

    spec |= cases.case(max_steps=6) | {"trainer_kwargs": spoiling_the_fifth_step}
    sweep = fleet.submit(spec | {"select": "best", "chunks": 2, "cadence": {"evaluate": {"steps": 1}}}).wait()
    (run,) = fleet.sweep(sweep.name)["runs"]
    best = min(run["history"][1:], key=lambda row: row["eval_loss"])
    assert 1 < best["step"] < 6, "the test needs a run that improves and then gets worse"
    assert (run["selected_step"], run["score"]) == (best["step"], best["eval_loss"])
    assert (run["metrics"]["loss"], run["metrics"]["eval_loss"]) == (best["loss"], best["eval_loss"])
    assert_same(run["models"]["6"], run["history"], expected(spec))
    exported = sweep.best().export(tmp_path / "best")
    assert plain_evaluation(exported, spec)["eval_loss"] == run["score"]
    assert list(sweep.evaluate(cases.EVAL)["eval_loss"]) == [run["score"]]
    assert fleet.reader().predictions(fleet.reader().sweep(sweep.name), 1).step == best["step"]
    wait_until(lambda: set(map(str, Path(run["model"]).parent.iterdir())) == set(run["models"].values()))
    assert list(run["models"]) == ["6", str(best["step"])]

    child = {"name": "after the best step", "model": {"sweep": sweep.name}, "lora": None, "chunks": 1}
    (heir,) = fleet.train(spec | child | {"args": spec["args"] | {"max_steps": 1}})["runs"]
    assert heir["baseline"] == run["score"]

    sweep.runs[1].clone({"args.max_steps": 1}, start="weights").sweep.wait()
    warning = f"Run 2 starts from step 6 of run 1, and not from step {best['step']}, at which that run is ranked"
    assert any(each.startswith(warning) for each in fleet.sweep(sweep.name)["warnings"])


def test_load_best_model_at_end_exports_what_plain_trl_does(fleet, spec, expected):
    """The loss falls, so by `greater_is_better` the first evaluation is the best. TRL needs a save at that step."""
    args = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    spec["args"] |= args | {"max_steps": 4, "save_total_limit": 1}
    runs = fleet.train(spec | {"args": spec["args"] | {"save_steps": choice(1, 2)}, "chunks": 2})["runs"]
    assert [run["selected_step"] for run in runs] == [1, None]
    for run, save_steps in zip(runs, (1, 2), strict=True):
        plain = expected(spec | {"args": spec["args"] | {"save_steps": save_steps}})
        assert_same_weights(run["model"], plain.weights)
        assert run["score"] == plain.logs[run["selected_step"] or 4]["eval_loss"]
