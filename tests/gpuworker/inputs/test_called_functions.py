"""What the worker does with a function's `kwargs`, and with a `format` that returns text."""

import functools

import pytest

from support import cases, tiny
from support.inprocess import Bench, train_rebuilding
from support.plain import assert_same, plain_trl
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.inputs.data import load_data

QUESTIONS = [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.rows(10)]


def letters(completions, weight=1.0, **kwargs):
    return [weight * len(set(completion)) for completion in completions]


async def length(completions, **kwargs):
    return [kwargs["scale"] * len(completion) for completion in completions]


def as_text(row, mark="Q"):
    return f"{mark}: {row['question']}\nA:{row['answer']}"


def call(function, **kwargs):
    return {"call": function, "kwargs": kwargs}


@pytest.fixture
def data_of(spec, catalog, tmp_path):
    def loaded(train, format, changes=None, **data):
        bench = Bench(tmp_path, spec | {"data": {"train": train, "format": format, **data}} | (changes or {}), catalog)
        return load_data(bench.config, bench.store, tmp_path / "cache", bench.builder.code)

    return loaded


def test_rewards_with_kwargs_train_and_are_logged_as_partials_are_under_plain_trl(spec, catalog, tmp_path):
    spec |= cases.grpo_case(max_steps=3) | {"trainer": "grpo"}
    spec["data"]["train"] = [row | {"Weight": 9} for row in spec["data"]["train"]]  # Not the parameter `weight`.
    rewards = [call(letters, weight=0.25), call(length, scale=-0.5)]
    model, history = train_rebuilding(tmp_path, spec | {"rewards": rewards}, catalog, at={1})
    partials = [functools.partial(letters, weight=0.25), functools.partial(length, scale=-0.5)]
    assert_same(model, history, plain_trl(spec | {"rewards": partials}))
    assert history[0]["rewards/letters/mean"] > 0 > history[0]["rewards/length/mean"]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (call(letters, wieght=2), "kwargs.wieght: letters has no such parameter. Did you mean 'weight'"),
        (call(letters, alpha=2), "kwargs.alpha: letters has no such parameter. The parameters to set are: weight"),
        (call(letters, completions=2), "kwargs.completions: TRL passes letters a value of that name itself"),
        (call(length, scale=2), "kwargs.scale: TRL passes length the data's column of that name"),
    ],
)
def test_a_value_that_would_not_reach_a_reward_is_refused(spec, catalog, tmp_path, reward, message):
    spec |= {"trainer": "grpo", "rewards": [reward], "data": {"train": [{"prompt": "a", "scale": 1}]}, "args": {}}
    with pytest.raises(InputError, match=message):
        Bench(tmp_path, spec, catalog).build()


def test_metrics_get_their_kwargs_and_the_columns_that_they_name_also_of_a_mixture(spec, catalog, tmp_path):
    def score(predictions, references, bonus, level):
        return {"score": bonus + sum(level), "references": len(set(references) - {None})}

    chats = [cases.conversation(row) | {"level": 1} for row in tiny.rows(1, seed=1)]
    plain = [row | {"level": 2, "bonus": 100} for row in tiny.rows(2)]
    spec["data"]["eval"] = [{"file": chats}, {"file": plain}]
    spec["metrics"] = {"function": call(score, bonus=10), "generation": {"max_new_tokens": 1}}
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    training.evaluate()
    values = training.take_rows()[-1].values
    assert (values["eval_score"], values["eval_references"]) == (15, 3)


def test_a_format_that_returns_text_trains_as_trls_formatting_func(spec, catalog, tmp_path):
    spec |= {"data": {"train": QUESTIONS, "eval": QUESTIONS[:3]}, "args": cases.ARGS | {"max_steps": 4}}
    formatted = spec | {"data": spec["data"] | {"format": call(as_text, mark="Ask")}}
    plain = spec | {"trainer_kwargs": lambda *_: {"formatting_func": lambda row: as_text(row, "Ask")}}
    assert_same(*train_rebuilding(tmp_path, formatted, catalog, at={2}), plain_trl(plain))


@pytest.mark.parametrize(
    ("columns", "field"),
    [(tiny.rows(1)[0], "text"), (cases.conversation(tiny.rows(1)[0]), "text"), ({"body": "old"}, "body")],
)
def test_the_text_wins_over_the_columns_that_trl_would_read_in_its_place(data_of, columns, field):
    data = data_of([QUESTIONS[0] | columns], as_text, {"args": {"dataset_text_field": field}})
    assert list(data.train) == [QUESTIONS[0] | {field: as_text(QUESTIONS[0])}]
    (warning,) = data.warnings
    assert f"in place of '{next(iter(columns))}' of the train data" in warning


def test_text_is_held_out_by_the_prompt_that_its_row_had(data_of):
    rows = [{"question": f"q{number // 2}", "answer": str(number)} for number in range(40)]
    one, other = (data_of(rows, call(as_text, mark=mark), eval=0.3, columns={"prompt": "question"}) for mark in "AB")
    assert list(one.eval["answer"]) == list(other.eval["answer"])
    assert not set(one.eval["question"]) & set(one.train["question"])
    assert one.warnings == []


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        (call(as_text, marc="A"), {}, "kwargs.marc: as_text has no such parameter. Did you mean 'mark'"),
        (lambda row: [as_text(row)], {}, "It gets one row at a time, and not a batch"),
        (lambda row: as_text(row) if row == QUESTIONS[0] else {"text": "a"}, {}, "row 2: .* text for some rows"),
        (as_text, {"trainer": "dpo"}, "Only SFT can train on a text alone"),
        (as_text, {"trainer": "grpo", "rewards": letters}, "a dict of columns, with a 'prompt'"),
    ],
)
def test_a_format_that_cannot_work_is_told_why(data_of, format, changes, message):
    with pytest.raises(InputError, match=message):
        data_of(QUESTIONS, format, changes)
