"""Each row of a mixture is trained on as it would be in a file of its own, as often as its `repeat` says."""

from collections import Counter

import pytest

from support import cases, tiny
from support.inprocess import Bench, train_rebuilding
from support.plain import assert_same, make_trainer, plain_trl
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.inputs.data import load_data
from tunefleet_gpuworker.trainers.mixture_preview import mixture_preview

PLAIN = tiny.rows(4)
CHAT_PROMPTS = [tiny.as_chat(row) for row in tiny.rows(3, seed=1)]
MESSAGES = [cases.conversation(row) for row in tiny.rows(3, seed=2)]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in tiny.rows(3, seed=3)]


def as_sharegpt(row):
    speakers = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in row["messages"]]}


def numbered(name, count):
    return [{"prompt": f"{name} {number}", "completion": name} for number in range(count)]


@pytest.fixture
def data_of(spec, catalog, tmp_path):
    def loaded(train, args=None, **data):
        bench = Bench(tmp_path, spec | {"data": {"train": train, **data}, "args": args or {}}, catalog)
        return load_data(bench.config, bench.store, tmp_path / "cache", bench.builder.code)

    return loaded


def tokenized_alone(spec, rows, folder, **args):
    """The rows as plain TRL prepares them when they are all of its data."""
    return list(make_trainer(spec | {"data": {"train": rows}, "args": args}, str(folder), "cpu").train_dataset)


def tokens(rows, columns=("input_ids", "labels")):
    return [{name: row[name] for name in columns} for row in rows]


@pytest.mark.parametrize(
    "args", [{}, {"packing": True, "max_length": 32, "shuffle_dataset": True, "assistant_only_loss": True}]
)
def test_files_of_all_forms_train_as_plain_trl_does_on_each_files_own_tokens(spec, catalog, tmp_path, args):
    for_chats = {"assistant_only_loss": True} if args else {}
    plain, texts = (tokens(tokenized_alone(spec, rows, tmp_path)) for rows in (PLAIN, TEXTS))
    prompts, chats = (tokens(tokenized_alone(spec, rows, tmp_path, **for_chats)) for rows in (CHAT_PROMPTS, MESSAGES))
    alpaca = [{"instruction": row["prompt"], "output": row["completion"]} for row in tiny.rows(3, seed=1)]
    renamed = [{"q": row["prompt"], "a": row["completion"]} for row in PLAIN]
    train = [
        {"file": TEXTS, "repeat": 2},
        {"file": list(map(as_sharegpt, MESSAGES))},
        {"file": renamed, "columns": {"prompt": "q", "completion": "a"}},
        {"file": alpaca, "chat": True},
    ]
    args = cases.ARGS | {"max_steps": 5} | args
    mixed = spec | {"args": args, "data": {"train": train, "eval": [{"file": MESSAGES}, {"file": PLAIN}]}}
    joined = {"train": 2 * texts + chats + plain + prompts, "eval": chats + plain}
    expected = plain_trl(spec | {"args": args | {"assistant_only_loss": False}, "data": joined})
    assert_same(*train_rebuilding(tmp_path, mixed, catalog, at={2}), expected)


def whole_conversations(pair):
    chat = tiny.as_chat(pair)
    return {side: chat["prompt"] + chat[side] for side in ("chosen", "rejected")}


WHOLE, PAIRS = list(map(whole_conversations, tiny.pairs(2))), list(map(tiny.as_chat, tiny.pairs(2, seed=1)))


@pytest.mark.parametrize(
    ("trainer", "files", "columns"),
    [
        ("dpo", [PAIRS, WHOLE], ["prompt_ids", "chosen_ids", "rejected_ids"]),
        ("reward", [WHOLE, [row | {"margin": 2.0} for row in PAIRS]], ["chosen_ids", "rejected_ids"]),
        ("kto", [[row | {"label": False} for row in CHAT_PROMPTS], WHOLE], ["prompt_ids", "completion_ids", "label"]),
    ],
)
def test_preference_files_of_different_forms_get_their_own_tokens(spec, catalog, tmp_path, trainer, files, columns):
    spec |= {"trainer": trainer, "args": {}, "data": {"train": [{"file": rows} for rows in files]}}
    mixed = Bench(tmp_path, spec, catalog).build().trainer.train_dataset
    alone = [row for rows in files for row in tokenized_alone(spec, rows, tmp_path)]
    assert sorted(tokens(mixed, columns), key=str) == sorted(tokens(alone, columns), key=str)
    assert [row.get("margin") for row in mixed] == ([0, 0, 2, 2] if trainer == "reward" else [None] * len(alone))


def test_repeat_takes_whole_copies_and_a_fixed_share_of_the_rest(data_of):
    def prompts(repeat, seed=1):
        return Counter(data_of([{"file": numbered("a", 20), "repeat": repeat}], {"seed": seed}).train["prompt"])

    half = prompts(0.5)
    assert sorted(int(prompt[2:]) for prompt in half) == [0, 3, 4, 8, 9, 10, 11, 13, 17, 18]  # On every host.
    assert prompts(0.25).keys() < half.keys()
    assert prompts(2.5, seed=2) == prompts(2) + half
    assert prompts(2) == {row["prompt"]: 2 for row in numbered("a", 20)}
    assert prompts(0.001).total() == 1


def test_the_eval_share_is_the_same_for_every_repeat_and_shares_no_prompt_with_any_file(data_of):
    plain = numbered("a", 30)
    system = {"role": "system", "content": "Be brief."}
    chats = [{"messages": [system, *cases.conversation(row)["messages"]]} for row in plain + numbered("b", 30)]
    runs = [data_of([{"file": plain}, {"file": chats, "repeat": repeat}], eval=0.3) for repeat in (0, 1, 3)]

    def prompts(rows):
        return Counter(row["prompt"] or row["messages"][1]["content"] for row in rows)

    assert list(runs[0].eval) == list(runs[1].eval) == list(runs[2].eval)
    held_out, trained = prompts(runs[2].eval), prompts(runs[2].train)
    assert {(prompt[0], count) for prompt, count in held_out.items()} == {("a", 2), ("b", 1)}
    assert {(prompt[0], count) for prompt, count in trained.items()} == {("a", 4), ("b", 3)}
    assert not held_out.keys() & trained.keys()
    assert len(held_out) + len(trained) == 60
    assert list(data_of([{"file": plain}], eval=0.3).eval) == list(data_of(plain, eval=0.3).eval)


def test_limits_thin_a_mixture_but_take_the_first_rows_of_an_entry_or_a_single_file(data_of):
    mixture = [{"file": numbered("a", 20), "limit": 10, "repeat": 3}, {"file": numbered("b", 10)}]
    data = data_of(mixture, limit=8, eval=numbered("c", 9), eval_limit=2)
    assert Counter(data.train["completion"]) == {"a": 6, "b": 2}
    assert set(data.train["prompt"]) < {row["prompt"] for row in numbered("a", 10) + numbered("b", 10)}
    assert list(data.eval) == numbered("c", 2)
    (warning,) = data_of(mixture, limit=1).warnings
    assert warning == "No row of entry 1 of the train data is trained on, because data.limit has no room for them."


def test_an_entry_takes_what_it_does_not_set_from_data(data_of):
    def shouted(row, mark):
        return {"completion": row["completion"].upper() + mark}

    own = {"file": numbered("b", 1), "format": {"call": shouted, "kwargs": {"mark": "?"}}, "chat": False}
    data = data_of([{"file": numbered("a", 1)}, own], format={"call": shouted, "kwargs": {"mark": "!"}}, chat=True)
    assert list(data.train["completion"]) == [[{"role": "assistant", "content": "A!"}], "B?"]


def test_forms_that_only_a_format_reveals_are_refused_too(spec, catalog, tmp_path):
    train = [{"file": tiny.pairs(2)}, {"file": tiny.pairs(2, seed=1), "format": tiny.as_chat}]
    with pytest.raises(InputError, match="has plain text and entry 1 of the train data has chats"):
        Bench(tmp_path, spec | {"trainer": "dpo", "data": {"train": train}}, catalog).build()


def test_check_shows_each_files_count_and_first_row(spec, catalog, tmp_path):
    train = [{"file": TEXTS, "repeat": 2}, {"file": PLAIN, "repeat": 0.5}, {"file": MESSAGES}]
    bench = Bench(tmp_path, spec | {"data": {"train": train}, "args": {"assistant_only_loss": True}}, catalog)
    trainer = bench.build().trainer
    lines = list(mixture_preview(bench.config, trainer.inputs.data, trainer))
    assert lines[0] == "entry 0 of the train data has 3 rows. With repeat 2 it gives 6 train rows."
    assert lines[3] == "entry 1 of the train data has 4 rows. With repeat 0.5 it gives 2 train rows."
    assert lines[2].replace("⟦", "").strip() == f"{TEXTS[0]['text']}<|end|>⟧"
    assert lines[5].strip() in [f"{row['prompt']}⟦{row['completion']}<|end|>⟧" for row in PLAIN]
    question, answer = (turn["content"] for turn in MESSAGES[0]["messages"])
    assert lines[8].strip() == f"<|user|>{question}<|end|><|assistant|>⟦{answer}<|end|>⟧"
    assert any("rows of entry 0 of the train data, entry 1 of the train data are" in each for each in trainer.warnings)


def test_rewards_get_none_for_a_column_that_a_rows_file_lacks(spec, catalog, tmp_path):
    def reward(prompts, level, reference, **kwargs):
        seen = set(zip(level, reference, strict=True))
        return [float(seen == {(3, None), (None, MESSAGES[0]["messages"][1]["content"])})] * len(prompts)

    train = [{"file": [{"instruction": "Hi", "level": 3}], "chat": True}, {"file": [as_sharegpt(MESSAGES[0])]}]
    spec |= cases.grpo_case(rewards=[reward], max_steps=1) | {"trainer": "grpo", "data": {"train": train}}
    training = Bench(tmp_path, spec, catalog).build()
    training.step()
    assert training.take_rows()[0].values["reward"] == 1
