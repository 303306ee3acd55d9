"""The warning that the runs' objectives may not measure the same thing: when it comes, and when it does not."""

import re

import pytest

from support import cases, functions, tiny
from support.inprocess import Bench
from support.servers import SHA256, running_controller, submit_rows
from tunefleet import choice
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec import comparability
from tunefleet_common.spec.plan import make_plan

SFT = {"trainer": "sft", "model": "some/model", "data": {"train": tiny.rows(4), "eval": tiny.rows(2, seed=1)}}
SFT_WITHOUT_EVAL = SFT | {"data": {"train": tiny.rows(4)}}
SFT_WITH_A_SHARE = SFT | {"data": {"train": tiny.rows(4), "eval": 0.5}}
DPO = SFT | {"trainer": "dpo", "data": {"train": tiny.pairs(4), "eval": tiny.pairs(2, seed=1)}}
GRPO = SFT | {"trainer": "grpo", "rewards": [functions.distinct_letters]}
SCORED = SFT | {"metrics": "json:dumps", "objective": {"eval_accuracy": "max"}}


def ranked_by(spec, metric):
    return spec | {"objective": {metric: "max"}}


def unlike_keys(warnings):
    found = [
        re.fullmatch("The runs differ in (.*), so their .* may not measure the same thing: .+", each)
        for each in warnings
    ]
    return [key for match in filter(None, found) for key in match[1].split(", ")]


@pytest.fixture
def warnings_of(catalog):
    def warnings(spec):
        with stage(load_spec(spec), catalog) as staged:
            return make_plan(staged.spec, catalog).warnings

    return warnings


@pytest.mark.parametrize(
    ("spec", "change", "named"),
    [
        (SFT, {"args": {"per_device_eval_batch_size": 1}}, "args.per_device_eval_batch_size"),
        (SFT, {"devices_per_run": 2}, "devices_per_run"),
        (
            SFT | {"devices_per_run": 2},
            {"args": {"average_tokens_across_devices": False}},
            "args.average_tokens_across_devices",
        ),
        (SFT, {"trainer_kwargs": functions.masking_collator}, "trainer_kwargs"),
        (SFT, {"data": {"format": "json:dumps"}}, "data.format"),
        (SFT, {"data": {"columns": {"completion": "prompt", "prompt": "completion"}}}, "data.columns"),
        (SFT, {"data": {"eval": tiny.rows(2, seed=2)}}, "data.eval"),
        (SFT, {"model": "other/model"}, "model"),
        (SFT, {"model": {"tokenizer_kwargs": {"additional_special_tokens": ["a"]}}}, "model.tokenizer_kwargs"),
        (SFT, {"args": {"dataloader_drop_last": True}}, "args.dataloader_drop_last"),
        (SFT, {"args": {"train_sampling_strategy": "group_by_length"}}, "args.train_sampling_strategy"),
        (SFT | {"args": {"shuffle_dataset": True}}, {"args": {"seed": 1}}, "args.seed"),
        (SFT, {"args": {"truncation_mode": "keep_end"}}, "args.truncation_mode"),
        (SFT, {"args": {"loss_type": "dft"}}, "args.loss_type"),
        (SFT_WITH_A_SHARE, {"data": {"train": tiny.rows(5)}}, "data.train"),
        (SFT_WITHOUT_EVAL, {"data": {"limit": 2}}, "data.limit"),
        (SFT_WITHOUT_EVAL, {"args": {"neftune_noise_alpha": 5}}, "args.neftune_noise_alpha"),
        (SCORED, {"metrics": {"generation": {"max_new_tokens": 4}}}, "metrics"),
        (DPO, {"reference": "other/model"}, "reference"),
        (DPO, {"model": {"adapter": "some/adapter"}}, "model.adapter"),
        (DPO, {"args": {"ld_alpha": 0.5}}, "args.ld_alpha"),
        (ranked_by(DPO, "eval_rewards/margins"), {"args": {"beta": 0.5}}, "args.beta"),
        (ranked_by(DPO, "eval_loss"), {"args": {"f_divergence_type": "forward_kl"}}, "args.f_divergence_type"),
        (GRPO, {"args": {"temperature": 0.5}}, "args.temperature"),
        (GRPO, {"args": {"generation_kwargs": {"top_k": 1}}}, "args.generation_kwargs"),
        (GRPO, {"args": {"reward_weights": [2]}}, "args.reward_weights"),
        (GRPO, {"rewards": [functions.noisy_length]}, "rewards"),
        (
            ranked_by(GRPO, "eval_rewards/dumps/mean") | {"rewards": "json:dumps"},
            {"rewards": "pickle:dumps"},
            "rewards",
        ),
        (SFT | {"objective": {"grad_norm": "min", "eval_entropy": "min"}}, {"model": "other/model"}, "model"),
    ],
)
def test_a_setting_that_changes_what_is_measured_is_named(warnings_of, spec, change, named):
    assert unlike_keys(warnings_of(spec | {"configs": [{}, change]})) == [named]


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        (SFT, {"args": {"learning_rate": 1.0, "seed": 1, "per_device_train_batch_size": 2}, "lora": {"r": 2}}),
        (SFT, {"data": {"train": tiny.rows(5), "limit": 2}, "args": {"neftune_noise_alpha": 5}}),
        (SFT, {"model": {"quantization": "nf4", "adapter": "some/adapter"}, "metrics": "json:dumps"}),
        (SFT_WITHOUT_EVAL, {"args": {"per_device_eval_batch_size": 1}}),
        (SFT_WITHOUT_EVAL, {"devices_per_run": 2}),
        (SFT, {"args": {"average_tokens_across_devices": False}}),
        (SFT | {"devices_per_run": 2}, {"args": {"fsdp": True}}),
        (ranked_by(SFT, "eval_mean_token_accuracy"), {"args": {"loss_type": "dft"}}),
        (ranked_by(SFT, "train_runtime"), {"model": "other/model"}),
        (SCORED, {"model": "other/model", "args": {"max_length": 8, "per_device_eval_batch_size": 1}}),
        (DPO, {"args": {"beta": 0.5, "loss_type": "ipo"}}),
        (DPO | {"reference": "some/reference"}, {"model": {"adapter": "some/adapter"}}),
        (GRPO, {"model": "other/model", "args": {"beta": 0.1, "loss_type": "grpo", "num_generations": 4}}),
        (
            ranked_by(GRPO, "eval_rewards/distinct_letters/mean"),
            {"rewards": [functions.distinct_letters, functions.noisy_length], "args": {"reward_weights": [1, 2]}},
        ),
    ],
)
def test_a_setting_that_only_makes_a_run_better_or_worse_is_not(warnings_of, spec, change):
    assert warnings_of(spec | {"configs": [{}, change]}) == []


def test_functions_of_one_name_are_told_apart_by_what_they_do(warnings_of):
    summed = choice(lambda *_: {"compute_loss_func": sum}, lambda *_: {})
    assert unlike_keys(warnings_of(SFT | {"trainer_kwargs": summed})) == ["trainer_kwargs"]


def test_each_argument_that_the_rules_name_is_one_of_trls(catalog):
    named = {key for rule in comparability._RULES for key in rule.keys if key.startswith("args.")}
    assert named - {f"args.{field}" for fields in catalog.values() for field in fields} == set()


def test_equal_models_get_other_scores_by_the_eval_batch_size_and_a_warning_says_why(
    tmp_path, spec, catalog, warnings_of
):
    scores = set()
    for size in (1, 4):
        training = Bench(tmp_path, spec | cases.case(per_device_eval_batch_size=size), catalog).build()
        training.evaluate()
        scores.add(training.take_rows()[0].values["eval_loss"])
        training.close()
    assert len(scores) == 2
    assert warnings_of(spec | cases.case(per_device_eval_batch_size=choice(1, 4))) == [
        "The runs differ in args.per_device_eval_batch_size, so their eval_loss may not measure the same thing: TRL "
        "takes the mean of the eval batches' means, which moves with the rows that share a batch."
    ]


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("api"), fields) as api:
        yield api


def submit(api, model, name, **more):
    rows = {"upload": SHA256, "name": "rows"}
    submit_rows(api, model, name, data={"train": rows, "eval": rows}, **more).raise_for_status()
    return api.http.get(f"/sweeps/{name}").json()["warnings"]


def test_a_clone_that_brings_the_difference_is_warned_of(api, model):
    def clone(**args):
        api.http.post("/sweeps/cloned/runs/1/clone", json={"set": {"args": args}}).raise_for_status()
        return api.http.get("/sweeps/cloned").json()["warnings"]

    assert submit(api, model, "cloned") == clone(learning_rate=0.1) == []
    assert unlike_keys(clone(per_device_eval_batch_size=1)) == ["args.per_device_eval_batch_size"]
    assert "args.eval_steps does nothing without eval_strategy: steps." in clone(eval_steps=5)


def test_a_spec_that_is_submitted_again_is_compared_with_the_runs_that_the_sweep_has(api, model):
    assert submit(api, model, "again") == submit(api, model, "again", args={"learning_rate": 0.1}) == []
    assert unlike_keys(submit(api, model, "again", args={"max_length": 8})) == ["args.max_length"]
