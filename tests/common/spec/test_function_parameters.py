"""A function's `kwargs` are searched, merged, shown in labels and compared like any other value of a spec."""

import json
from functools import partial

import pytest

from tunefleet.submit.spec_file import SpecSource, load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.views import label
from tunefleet_common.spec.by_content import by_content, without_parameters
from tunefleet_common.spec.cloning import clone_values
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import check_run, make_plan
from tunefleet_common.spec.strict import digest
from tunefleet_controller.sweeps import search

BASE = {"name": "s", "trainer": "grpo", "model": "org/model", "data": {"train": "rows.jsonl", "eval": 0.5}}
CODE = "def near(completions, alpha=1, beta=1, **kwargs): ...\ndef far(completions, alpha=1, **kwargs): ...\n"


def near(**kwargs):
    return {"call": "code.py:near", "kwargs": kwargs}


def scaled(scale, completions, alpha=1, **kwargs):
    return [scale * alpha] * len(completions)


@pytest.fixture
def plan(tmp_path, catalog):
    """Plans BASE with changes. With `overrides`, the spec goes through a file, as on the command line."""
    (tmp_path / "code.py").write_text(CODE)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')

    def planned(*overrides, **changes):
        source = SpecSource(BASE | changes, tmp_path)
        if overrides:
            (tmp_path / "spec.json").write_text(json.dumps(source.values))
            source = load_spec(tmp_path / "spec.json", overrides)
        with stage(source, catalog) as staged:
            return make_plan(staged.spec, catalog)

    return planned


def labels(plan):
    return list(map(label, params_of(plan.runs)))


def rewards(plan):
    return [[(reward.call, reward.kwargs) for reward in run.rewards] for run in plan.runs]


@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("rewards.1", lambda function: {"rewards": ["code.py:far", function]}),
        ("data.format", lambda function: {"data": BASE["data"] | {"format": function}}),
        ("data.train.0.format", lambda function: {"data": {"train": [{"file": "rows.jsonl", "format": function}]}}),
        ("metrics.function", lambda function: {"metrics": function}),
        ("metrics.function", lambda function: {"metrics": {"function": function}}),
        ("trainer_kwargs", lambda function: {"trainer_kwargs": function}),
        ("trainer_class", lambda function: {"trainer": {"class": function, "base": "grpo"}}),
        ("model.factory", lambda function: {"model": {"factory": function}}),
        ("rewards.0.model.factory", lambda function: {"rewards": [{"model": {"factory": function}}]}),
    ],
)
def test_a_parameter_makes_runs_and_labels_them_wherever_a_function_goes(plan, key, place):
    made = plan(**{"rewards": "code.py:far"} | place(near(alpha={"choice": [0.1, 0.5]}, beta=2)))
    assert params_of(made.runs) == [{f"{key}.kwargs.alpha": 0.1}, {f"{key}.kwargs.alpha": 0.5}]
    assert labels(made) == ["alpha=0.1", "alpha=0.5"]
    assert made.runs[0].start_key != made.runs[1].start_key
    assert (made.runs[0].data_key != made.runs[1].data_key) == key.startswith(("data", "trainer"))
    assert by_content(without_parameters(made.values[0])) == by_content(without_parameters(made.values[1]))


def test_call_may_be_a_callable_or_a_choice(plan):
    made = plan(rewards={"call": {"choice": ["code.py:far", scaled]}, "kwargs": {"alpha": {"choice": [1, 2]}}})
    assert labels(made) == [f"rewards={name} alpha={alpha}" for name in ("code.py:far", "scaled") for alpha in (1, 2)]
    assert all(run.rewards[0].code for run in made.runs)


def test_partials_are_labelled_by_their_arguments_but_not_by_secrets(plan):
    options = [
        partial(scaled, scale, alpha=0.5, api_key=f"sk-{scale}", judge=object(), uniform=True) for scale in (1, 2)
    ]
    made = plan(rewards=[{"choice": options}])
    assert labels(made) == ["scale=1", "scale=2"]
    assert made.runs[0].rewards[0].bound == {"scale": 1, "alpha": 0.5, "judge": "object", "uniform_": True}


def test_a_function_without_kwargs_has_the_identity_that_it_had_before_there_were_any(plan):
    made = plan(rewards=[partial(scaled, 2), near(), "package.module:name"])
    pickled, from_file, _ = made.runs[0].rewards
    assert by_content(made.values[0])["rewards"] == [
        f"scaled, source {pickled.source[:12]}",
        f"near, source {from_file.code[:12]}",
        {"call": "package.module:name"},
    ]
    assert digest(pickled) == digest({key: getattr(pickled, key) for key in ("call", "code", "python", "source")})
    assert Function.model_validate_json(pickled.model_dump_json()).bound == {"scale": 2}


def test_configs_merge_kwargs_and_a_new_call_drops_them(plan):
    configs = [
        {"rewards": {1: {"kwargs": {"alpha": 3}}}},
        {"rewards": {0: {"kwargs": {"alpha": 4}}}},
        {"rewards": {1: "code.py:far"}},
    ]
    assert rewards(plan(rewards=["code.py:far", near(alpha=1, beta=2)], configs=configs)) == [
        [("code.py:far", {}), ("code.py:near", {"alpha": 3, "beta": 2})],
        [("code.py:far", {"alpha": 4}), ("code.py:near", {"alpha": 1, "beta": 2})],
        [("code.py:far", {}), ("code.py:far", {})],
    ]


@pytest.mark.parametrize("key", ["rewards.0.kwargs.alpha", "rewards.kwargs.alpha"])
def test_set_reaches_a_parameter_also_in_an_entry_of_configs(plan, key):
    configs = [{}, {"rewards": [near(alpha=1, beta=2)]}]
    assert rewards(plan(f"{key}=7", rewards="code.py:far", configs=configs)) == [
        [("code.py:far", {"alpha": 7})],
        [("code.py:near", {"alpha": 7, "beta": 2})],
    ]


@pytest.mark.parametrize(
    ("overrides", "changes", "message"),
    [
        (["rewards.2.kwargs.alpha=1"], {}, "rewards.2: there is no such item. The list has 2"),
        (["rewards.kwargs.alpha=1"], {}, "Say which one to change, as in rewards.0.kwargs"),
        ([], {"rewards": {"call": "code.py:near", "kwarg": {}}}, "rewards.0.kwarg: unknown key. Did you mean 'kwargs'"),
        ([], {"rewards": {"call": "code.py:near", "kwargs": [1]}}, "rewards.0.kwargs: expected a mapping"),
        ([], {"rewards": {"call": "code.py:neer", "kwargs": {"alpha": 1}}}, "Did you mean 'near'"),
        ([], {"trainer_kwargs": {"kwargs": {"alpha": 1}}}, "trainer_kwargs.call: this is required"),
        ([], {"model": {"factory": near(alpha=1), "kwargs": {"alpha": 2}}}, "factory.kwargs sets 'alpha' too"),
    ],
)
def test_a_mistake_is_named(plan, overrides, changes, message):
    with pytest.raises(InputError, match=message):
        plan(*overrides, **{"rewards": ["code.py:far", "code.py:near"]} | changes)


def test_a_clone_changes_one_parameter_also_of_a_partial(plan, catalog):
    (parent,) = plan(rewards=[near(alpha=1, beta=2), partial(scaled, 2, alpha=1)]).runs
    values = clone_values(parent, {"rewards.0.kwargs.beta": 3, "rewards.1.kwargs.alpha": 4})
    clone = check_run("grpo", values, catalog, [])
    assert [reward.kwargs for reward in clone.rewards] == [{"alpha": 1, "beta": 3}, {"alpha": 4}]
    assert list(map(label, params_of([parent, clone]))) == ["beta=2 alpha=1", "beta=3 alpha=4"]


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_a_search_draws_parameters_and_finds_its_runs_again(plan, method):
    kwargs = {"choice": [{}, {"alpha": {"uniform": [2, 3]}}]}
    made = plan(rewards={"call": "code.py:near", "kwargs": kwargs}, search={"method": method, "trials": 4})
    proposals = search.propose(made.template, made.settings.search, made.objective, [])
    drawn = [next(proposals) for _ in range(12)]
    alphas = [each["rewards"][0]["kwargs"]["alpha"] for each in drawn if "kwargs" in each["rewards"][0]]
    assert len(set(alphas)) == 11
    assert all(2 <= alpha <= 3 for alpha in alphas)
    assert all(search.locate(search.template_by_content(made.template), by_content(each)) for each in drawn)


def test_only_the_scores_that_a_parameter_changes_get_a_warning(plan):
    varied = ["code.py:far", near(far={"choice": [1, 2]})]
    assert "other rewards are added up" in plan(rewards=varied).warnings[0]
    assert "different rewards" in plan(rewards=varied, objective={"eval_rewards/near/mean": "max"}).warnings[0]
    assert plan(rewards=varied, objective={"eval_rewards/far/mean": "max"}).warnings == []
