"""From users' data to the rows that a trainer gets."""

import csv
import json

import datasets
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import tiny
from support.inprocess import run_config
from tunefleet import InputError
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.store import FolderStore, layout, store_of
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.inputs.arrow_tables import TableWriter
from tunefleet_gpuworker.inputs.data import load_data
from tunefleet_gpuworker.inputs.user_code import UserCode

ROWS = [
    {"prompt": 'Say "hi",\ntwice', "completion": "NA"},
    {"prompt": "Café ☕", "completion": "0042"},
    {"prompt": "2026-01-31", "completion": "None"},
]


@pytest.fixture
def prepared(tmp_path, catalog, monkeypatch):
    """The train and eval rows for a `data` block, by the client's and then the worker's code."""
    monkeypatch.chdir(tmp_path)

    def prepare(trainer="sft", **data):
        store = FolderStore(tmp_path / "store")
        rewards = {"rewards": "some.module:reward"} if trainer == "grpo" else {}
        config = run_config(store, {"trainer": trainer, "model": "some/model", "data": data, **rewards}, catalog)
        loaded = load_data(config, store, tmp_path / "cache", UserCode(store, tmp_path))
        return list(loaded.train), list(loaded.eval or [])

    return prepare


def test_every_format_gives_the_same_rows(prepared, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    objects = [ROWS, iter(ROWS), pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)]
    for source in ["a.csv", "a.json", "a.jsonl", tmp_path / "a.parquet", *objects]:
        assert prepared(train=source) == (ROWS, [])
    assert prepared(train=["a.csv", "a.json"], eval="a.parquet") == (ROWS * 2, ROWS)


def test_columns_are_renamed_and_wrapped_as_chat(prepared):
    train, _ = prepared(train=[{"q": "a", "r": 7, "id": 1}], columns={"prompt": "q", "completion": "r"}, chat=True)
    assert train == [{"id": 1, **tiny.as_chat({"prompt": "a", "completion": "7"})}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


TURNS = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
ALPACA = {"instruction": "Add.", "input": "1 2", "output": "3"}


@pytest.mark.parametrize(
    ("trainer", "row", "shaped"),
    [
        ("sft", {"id": 1, "conversations": TURNS}, {"id": 1, "messages": [user("q"), assistant("a")]}),
        ("sft", {"messages": json.dumps([user("q")])}, {"messages": [user("q")]}),
        ("sft", ALPACA, {"prompt": "Add.\n\n1 2", "completion": "3"}),
        ("sft", ALPACA | {"input": ""}, {"prompt": "Add.", "completion": "3"}),
        ("sft", ALPACA | {"text": "as given"}, ALPACA | {"text": "as given"}),
        ("sft", {"Prompt ": "q", "COMPLETION": "a", "Row ID": 1}, {"prompt": "q", "completion": "a", "row_id": 1}),
        ("sft", {"prompt": "q", "Completion": "a", "ID": 1}, {"prompt": "q", "completion": "a", "ID": 1}),
        ("dpo", {"instruction": "q", "chosen": "a", "rejected": "b"}, {"prompt": "q", "chosen": "a", "rejected": "b"}),
        (
            "dpo",
            {"conversations": TURNS[:1], "chosen": TURNS[1], "rejected": "b"},
            {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        (
            "dpo",
            {"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
            {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        ),
        ("grpo", ALPACA, {"prompt": "Add.\n\n1 2", "output": "3"}),
        ("grpo", {"conversations": TURNS}, {"prompt": [user("q")], "reference": "a"}),
    ],
)
def test_known_shapes_become_trls(prepared, trainer, row, shaped):
    assert prepared(trainer, train=[row]) == ([shaped], [])


@pytest.mark.parametrize(
    ("trainer", "row", "shaped"),
    [
        (
            "dpo",
            {"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
            {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        ),
        (
            "grpo",
            {"messages": [user("q"), assistant("a")], "reference": "mine"},
            {"prompt": [user("q")], "reference": "mine"},
        ),
        ("sft", {"messages": [{"role": "human", "content": "q"}]}, {"messages": [user("q")]}),
        (
            "grpo",
            {"instruction": "Add.", "input": 0, "history": [["q", "a"]]},
            {"prompt": [user("q"), assistant("a"), user("Add.\n\n0")], "history": [["q", "a"]]},
        ),
    ],
)
def test_chat_loses_and_doubles_nothing(prepared, trainer, row, shaped):
    assert prepared(trainer, train=[row], chat=True) == ([shaped], [])


def test_dpo_on_plain_text_needs_a_prompt(prepared):
    with pytest.raises(InputError, match="DPO on plain text needs a 'prompt'"):
        prepared("dpo", train=[{"chosen": "a", "rejected": "b"}])


def test_format_runs_before_columns_and_other_columns_stay(prepared):
    rows = [{"Question": "a", "answer": "b", "id": 3}]
    options = {
        "format": lambda row: {"asked": row["question"].upper()},
        "columns": {"prompt": "asked", "completion": "answer"},
    }
    assert prepared(train=rows, **options) == ([{"Question": "a", "prompt": "A", "completion": "b", "id": 3}], [])


def test_a_share_keeps_equal_prompts_on_one_side_and_the_rest_in_order(prepared):
    rows = [{"prompt": f"question {n % 200}", "completion": str(n)} for n in range(600)]
    train, held_out = prepared(train=rows, eval=0.2)
    prompts = {row["prompt"] for row in held_out}
    assert 25 <= len(prompts) <= 55
    assert train == [row for row in rows if row["prompt"] not in prompts]
    assert held_out == [row for row in rows if row["prompt"] in prompts]

    _, other = prepared(train=rows[199::-1], eval=0.2, chat=True)
    assert {row["prompt"][0]["content"] for row in other} == prompts
    assert prepared(train=rows, eval=0.2, limit=7, eval_limit=3) == (train[:7], held_out[:3])


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_a_share_of_little_data_leaves_neither_side_empty(prepared, share):
    assert sorted(map(len, prepared(train=ROWS, eval=share))) == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "prompt,completion\n", "a.csv has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.csv", "question,answer\na,b\n", "The columns are: question, answer"),
        (
            "a.csv",
            'prompt,completion\n"a\nb",c\nd,e,f\n',
            "a.csv, line 4: this row is broken: its cell 3 has no column",
        ),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "a.csv, line 3: this row is broken"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', "a.jsonl, line 2: 'text' has no value"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "a", "completion": "b"}\n', "line 2: this row has prompt and"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}\n', "Give each message a 'role' and a 'content'"),
        ("a.jsonl", "3\n", "expected a mapping of columns"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.docx", "text", "this kind of file cannot be read"),
    ],
)
def test_bad_data_is_named_by_its_place(prepared, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError) as raised:
        prepared(train=name)
    assert message in str(raised.value)


def test_one_prompt_cannot_be_split(prepared):
    with pytest.raises(InputError, match="fewer than two different prompts"):
        prepared(train=ROWS[:1] * 3, eval=0.5)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.sampled_from([0.5, "", "42", "null", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(values=st.lists(VALUES, min_size=1, max_size=4))
def test_any_json_values_come_back_from_the_cache_as_they_went_in(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("table") / "rows.arrow"
    table = TableWriter(path)
    for value in values:
        table.add({"column": value})
    table.close()
    assert [row["column"] for row in datasets.Dataset.from_file(str(path))] == values


@pytest.mark.parametrize("scheme", ["file", "local"])
def test_an_upload_that_is_not_json_lines_is_bad_input_in_any_store(tmp_path, scheme):
    store = store_of(Settings(home=tmp_path, store=f"{scheme}://{tmp_path}/store"))
    store.write(layout.upload(sha256 := "0" * 64), b'{"text": "a"}\n{"text"\n')
    data = {"train": {"upload": sha256, "name": "rows"}}
    config = RunConfig.model_validate({"trainer": "sft", "model": {"name": "some/model"}, "data": data})
    with pytest.raises(InputError, match="rows, row 2: this is not a JSON object"):
        load_data(config, store, tmp_path, UserCode(store, tmp_path))
