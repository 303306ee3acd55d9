"""The spec's `baselines`, and `trainer: none`."""

import pytest

from tunefleet import choice, loguniform
from tunefleet_common.errors import SpecError
from tunefleet_common.protocol.views import label
from tunefleet_common.spec.cloning import clone_values, warm_faults
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import make_plan
from tunefleet_common.spec.policies import Racing

ROWS = {"upload": "0" * 64, "name": "rows"}
OTHER_ROWS = {"upload": "1" * 64, "name": "other rows"}
SFT = {"name": "s", "trainer": "sft", "model": "m", "data": {"train": ROWS, "eval": 0.1}, "baselines": ["untuned"]}
NONE = {"name": "s", "trainer": "none", "model": "m", "data": {"eval": ROWS}, "metrics": {"builtin": ["chrf", "bleu"]}}
WORDINGS = {"call": "package:ask", "kwargs": {"style": choice("short", "long")}}


def labels(plan):
    return list(map(label, params_of([*plan.runs, *plan.baseline_runs])))


def test_each_starting_model_gets_each_baseline_once_and_the_runs_keep_their_labels(catalog):
    spec = SFT | {"model": choice("a", "b"), "lora": {"r": choice(2, 4)}, "baselines": ["untuned", {"few_shot": 5}]}
    assert labels(make_plan(spec, catalog)) == [
        *labels(make_plan(spec | {"baselines": None}, catalog)),
        *(f"baseline={kind} model={model}" for model in "ab" for kind in ("untuned", "5-shot")),
    ]


def test_a_search_and_other_train_rows_add_no_untuned_baseline(catalog):
    data = {"train": choice(ROWS, OTHER_ROWS), "eval": ROWS, "limit": choice(10, 20)}
    search = {"search": {"method": "random", "trials": 9}, "args": {"learning_rate": loguniform(1e-5, 1e-3)}}
    assert len(make_plan(SFT | search | {"data": data}, catalog).baselines) == 1
    assert len(make_plan(SFT | {"data": data, "baselines": {"few_shot": 1}}, catalog).baselines) == 2


def test_an_argument_that_changes_the_objective_gives_each_of_its_values_a_baseline(catalog):
    spec = SFT | {"args": {"max_length": choice(8, 64), "learning_rate": choice(0.1, 0.2)}}
    assert [run.args["max_length"] for run in make_plan(spec, catalog).baseline_runs] == [8, 64]
    by_texts = {"metrics": {"builtin": ["chrf"]}, "objective": {"eval_chrf": "max"}}
    assert len(make_plan(spec | by_texts, catalog).baselines) == 1


def test_a_range_that_changes_the_scoring_and_an_option_that_needs_sampling_get_warnings(catalog):
    metrics = NONE["metrics"] | {"generation": {"temperature": loguniform(0.1, 2)}}
    search = {"search": {"method": "random", "trials": 9}, "baselines": [{"few_shot": 1}]}
    plan = make_plan(NONE | search | {"metrics": metrics, "data": {"train": ROWS, "eval": OTHER_ROWS}}, catalog)
    assert plan.warnings[0] == "metrics.generation.temperature does nothing without do_sample: true."
    assert "only at the ends of the range of metrics.generation.temperature" in plan.warnings[1]
    assert make_plan(SFT | search | {"args": {"learning_rate": loguniform(1e-5, 1e-3)}}, catalog).warnings == []


def test_the_untuned_model_has_no_adapter_that_changes_it(catalog):
    lora = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj"]}
    (untuned,) = make_plan(SFT | {"lora": lora}, catalog).baseline_runs
    assert untuned.lora == {"target_modules": ["q_proj"]}


def test_a_baselines_clone_is_a_baseline_and_cannot_be_warm(catalog):
    (untuned,) = make_plan(SFT, catalog).baseline_runs
    assert clone_values(untuned, {"model": "other"})["baseline"] == {"few_shot": 0}
    assert "only evaluates" in str(next(warm_faults(untuned, untuned, "weights")))


def test_without_a_trainer_the_first_metric_ranks_and_losers_are_dropped(catalog):
    generation = {"generation": {"num_beams": choice(1, 2)}}
    spec = NONE | {"data": {"eval": ROWS, "format": WORDINGS}, "metrics": NONE["metrics"] | generation}
    plan = make_plan(spec, catalog)
    assert (plan.objective, plan.settings.prune, plan.warnings) == ({"eval_chrf": "max"}, Racing(), [])
    assert labels(plan)[:2] == ["num_beams=1 style=short", "num_beams=2 style=short"]
    assert make_plan(spec | {"prune": None}, catalog).settings.prune is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SFT | {"baselines": ["zero_shot"]}, "a baseline is untuned, or {few_shot: N}"),
        (SFT | {"baselines": [{"few_shot": 0}]}, "N from 1 to 100"),
        (SFT | {"baselines": [{"few_shot": True}]}, "N from 1 to 100"),
        (SFT | {"baseline": "untuned"}, "baselines"),
        (SFT | {"data": {"train": ROWS}}, "comes from training"),
        (SFT | {"data": {"train": None, "eval": ROWS}}, "data.train: this is required"),
        (SFT | {"trainer": "dpo"}, "measured against the starting model"),
        (SFT | {"trainer": "reward", "baselines": [{"few_shot": 1}]}, "writes no answers"),
        (SFT | {"prune": "racing"}, "racing is for trainer: none"),
        (NONE | {"baselines": ["untuned"]}, "untuned already"),
        (NONE | {"baselines": [{"few_shot": 2}]}, "takes its examples from data.train"),
        (NONE | {"lora": {}}, "set model.adapter"),
        (NONE | {"args": {"temperature": 0.5}}, "go under metrics.generation"),
        (NONE | {"args": {"per_device_eval_batch_size": 0}}, "args.per_device_eval_batch_size: expected greater"),
        (NONE | {"devices_per_run": 2}, "has one device"),
        (NONE | {"data": {"train": ROWS}}, "data.eval: trainer: none answers"),
        (NONE | {"data": {"eval": 0.1}}, "a share is taken from data.train"),
        (NONE | {"data": {"train": ROWS, "eval": 0.1, "format": WORDINGS}}, "would get other rows"),
        (NONE | {"metrics": None}, "scores generated text"),
        (NONE | {"metrics": {"call": "package:judge"}}, "say which value of metrics.function"),
        (NONE | {"objective": {"eval_loss": "min"}}, "The runs log: eval_bleu, eval_chrf, eval_distinct_texts"),
        (NONE | {"metrics": {"builtin": ["chrf"], "generation": {"num_return_sequences": 2}}}, "one answer a prompt"),
        (NONE | {"prune": "halving"}, "Leave this out for racing"),
        (NONE | {"select": "best"}, "select: trainer: none trains nothing"),
        (NONE | {"cadence": {"model": {"steps": 1}}}, "cadence: trainer: none trains nothing"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(catalog, spec, message):
    with pytest.raises(SpecError) as caught:
        make_plan(spec, catalog)
    assert message in str(caught.value)
