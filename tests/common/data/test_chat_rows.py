"""What can be said about chat data without a tokenizer."""

import json

import datasets
import pytest

from support.chats import assistant, calling, parts, tool, user
from tunefleet import InputError
from tunefleet.datafiles import read_file
from tunefleet.datafiles.base import Reading
from tunefleet.datafiles.objects import read_objects
from tunefleet_common.data.chat_traits import left_to_the_template
from tunefleet_common.data.oddities import oddities
from tunefleet_common.data.rows import Shape

QUESTION, ANSWER = [user("q")], [assistant("a")]
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    ("trainer", "row", "expected"),
    [
        (
            "sft",
            {"prompt": json.dumps(QUESTION), "completion": json.dumps(ANSWER), "tools": ""},
            {"prompt": QUESTION, "completion": ANSWER, "tools": None},
        ),
        ("grpo", {"prompt": json.dumps(QUESTION)}, {"prompt": QUESTION}),
        ("sft", {"text": json.dumps(QUESTION)}, {"text": json.dumps(QUESTION)}),
        (
            "dpo",
            {"messages": json.dumps(QUESTION), "chosen": json.dumps(ANSWER[0]), "rejected": json.dumps(assistant("b"))},
            {"prompt": QUESTION, "chosen": ANSWER, "rejected": [assistant("b")]},
        ),
        (
            "sft",
            {"conversations": [{"from": "gpt", "value": "a", "weight": 0, "name": None}]},
            {"messages": [assistant("a", weight=0)]},
        ),
        ("sft", {"messages": [user([parts("q")[0] | {"image": None}])]}, {"messages": [user(parts("q"))]}),
        ("sft", {"instruction": parts("q", "r"), "output": 0.5}, {"prompt": "qr", "completion": "0.5"}),
        ("grpo", {"messages": [*QUESTION, assistant(parts("a", "b"))]}, {"prompt": QUESTION, "reference": "ab"}),
    ],
)
def test_chats_are_read_from_each_form_that_holds_them(trainer, row, expected):
    assert Shape(trainer).apply(row) == expected


@pytest.mark.parametrize(
    ("trainer", "row", "message"),
    [
        ("sft", {"messages": [user([*parts("q"), IMAGE])]}, "'messages' has a part of type 'image_url'"),
        ("grpo", {"prompt": [user([{"type": "image"}])]}, "'prompt' has a part of type 'image'"),
        ("sft", {"conversations": [{"from": "human", "value": [IMAGE]}]}, "has a part of type 'image_url'"),
        ("sft", {"instruction": "q", "output": ["a", "b"]}, '\'output\' is ["a", "b"], a list where text belongs'),
        ("dpo", {"prompt": "q", "chosen": "a", "rejected": ["b"]}, "'rejected' is [\"b\"], a list where text belongs"),
        ("sft", {"messages": [assistant(["a", "b"])]}, "a 'content' that is a list where text belongs"),
        ("sft", {"messages": ANSWER, "tools": "[{"}, "'tools' is \"[{\""),
    ],
)
def test_what_is_not_text_is_refused_by_its_line(trainer, row, message):
    with pytest.raises(InputError, match=r"^line 7: ") as raised:
        Shape(trainer).checker()("line 7", row)
    assert message in str(raised.value)


def test_arrow_adds_no_nulls_to_calls_and_tools(tmp_path):
    rows = [
        {"messages": [calling({"title": "a"})], "tools": [tool(title={"type": "string"})], "other": {"a": 1}},
        {"messages": [calling({"year": 7})], "tools": [tool(year={"minimum": 1})], "other": {"b": 2}},
    ]
    table = datasets.Dataset.from_list(rows)
    assert table[0]["messages"] == [calling({"title": "a", "year": None})]
    table.to_parquet(tmp_path / "a.parquet")
    expected = [rows[0] | {"other": {"a": 1, "b": None}}, rows[1] | {"other": {"a": None, "b": 2}}]
    assert [row for _, row in read_objects(table, "rows")] == expected
    assert [row for _, row in read_file(tmp_path / "a.parquet", Reading())] == expected


def test_a_null_that_the_user_wrote_stays():
    rows = [{"messages": [calling({"title": None})]}]
    table = datasets.Dataset.from_list(rows, datasets.Features({"messages": datasets.List(datasets.Json())}))
    assert [row for source in (rows, table) for _, row in read_objects(source, "rows")] == rows * 2


RUDE = assistant("no", weight=0)


@pytest.mark.parametrize(
    ("trainer", "row", "expected"),
    [
        ("sft", {"prompt": "q", "completion": "a", "label": "False"}, "SFT does not read 'label'"),
        ("sft", {"messages": ANSWER, "kto_tag": False}, "SFT does not read 'kto_tag'"),
        ("sft", {"prompt": "q", "completion": "a", "label": True}, None),
        ("sft", {"text": "a review", "label": 0}, None),
        ("kto", {"prompt": "q", "completion": "a", "label": False}, None),
        ("sft", {"messages": [assistant("a", weight=0.5)]}, "neither 0 nor 1"),
        ("sft", {"messages": [*QUESTION, RUDE]}, None),
        ("dpo", {"prompt": QUESTION, "chosen": [RUDE], "rejected": ANSWER}, "weight 0 counts in full"),
        ("dpo", {"chosen": [RUDE, *ANSWER], "rejected": [RUDE, assistant("b")]}, None),
        ("sft", {"messages": [calling("{title")]}, "not a JSON object"),
        ("sft", {"messages": [calling("{}", content="")]}, None),
        ("grpo", {"prompt": QUESTION, "tools": [tool()]}, "does not show the model the column 'tools'"),
        ("sft", {"prompt": json.dumps(QUESTION), "completion": "a"}, "'prompt' holds messages as JSON"),
        ("sft", {"instruction": "q", "input": ["a"], "output": "b"}, "'input' is not text"),
        ("reward", {"question": "q", "chosen": "a", "rejected": "b"}, "there is no 'prompt'"),
    ],
)
def test_oddities_are_found_and_nothing_else(trainer, row, expected):
    found = list(oddities(Shape(trainer), Shape(trainer).apply(row)))
    assert [expected in oddity for oddity in found] == ([True] if expected else [])


def test_a_client_names_what_only_the_template_can_settle():
    row = {"messages": [user("<b>q</b>"), assistant("a<|im_end|>\n", reasoning_content="r", weight=1)]}
    expected = {"messages with 'reasoning_content'", "text that ends with <|im_end|>"}
    assert set(left_to_the_template(Shape("sft"), row)) == expected
