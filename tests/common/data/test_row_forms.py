"""The rows of the trainers that learn from preferences or from prompts."""

import pytest

from tunefleet import InputError
from tunefleet_common.data.rows import Shape


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def shaped(trainer, *rows, **options):
    check = Shape(trainer, **options).checker()
    return [check(f"line {number}", row) for number, row in enumerate(rows, 1)]


TURNS = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
ANSWER = {"prompt": "q", "completion": "a"}
PAIR = {"chosen": "a", "rejected": "b"}
DIALOGUES = {"chosen": "Human: q\nAssistant: a", "rejected": "Human: q\nAssistant: b"}
WHOLE_CHATS = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}


def test_labels_become_booleans():
    labels = [True, 1, 1.0, "1", "True", " YES ", False, 0, 0.0, "0", "FALSE", "no"]
    rows = shaped("kto", *(ANSWER | {"Label": label} for label in labels))
    assert [repr(row["label"]) for row in rows] == ["True"] * 6 + ["False"] * 6


@pytest.mark.parametrize(
    ("trainer", "row", "expected"),
    [
        (
            "kto",
            {"conversations": TURNS, "kto_tag": "false"},
            {"prompt": [user("q")], "completion": [assistant("a")], "label": False},
        ),
        ("kto", {"instruction": "q", "output": "a", "label": 1}, ANSWER | {"label": True}),
        ("kto", {"instruction": "q", **PAIR}, {"prompt": "q", **PAIR}),
        ("kto", {"prompt": "q", **WHOLE_CHATS}, WHOLE_CHATS),
        ("reward", {"prompt": "q", **WHOLE_CHATS, "margin": "0.5"}, WHOLE_CHATS | {"margin": 0.5}),
        (
            "reward",
            {"conversations": TURNS[:1], **PAIR},
            {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        ("rloo", {"conversations": TURNS}, {"prompt": [user("q")], "reference": "a"}),
        ("distillation", {"messages": TURNS}, {"prompt": [user("q")], "reference": "a"}),
    ],
)
def test_other_formats_are_converted(trainer, row, expected):
    assert shaped(trainer, row) == [expected]


@pytest.mark.parametrize(
    ("trainer", "row"),
    [
        *((trainer, DIALOGUES) for trainer in ("dpo", "kto", "reward")),
        ("reward", PAIR),
        ("reward", {"chosen_ids": [1, 2], "rejected_ids": [1], "prompt": "q"}),
    ],
)
def test_trls_own_forms_pass_unchanged(trainer, row):
    assert shaped(trainer, row) == [row]


@pytest.mark.parametrize(
    ("trainer", "rows", "message"),
    [
        ("kto", [ANSWER | {"label": 1}, ANSWER | {"label": -1}], "line 2: 'label' is -1. Write true or false"),
        ("kto", [ANSWER | {"label": None}], "'label' is null"),
        ("kto", [ANSWER], "KTO needs 'prompt', 'completion' and 'label'"),
        ("kto", [{"prompt": "q", **PAIR, "label": 1}], "TRL would give both answers that label"),
        ("kto", [{"messages": TURNS[:1], "label": 1}], "does not end in an assistant's turn"),
        ("kto", [DIALOGUES, PAIR], "line 2: KTO on plain text needs a 'prompt'"),
        ("reward", [PAIR | {"margin": "wide"}], "'margin' is \"wide\""),
        ("reward", [PAIR | {"margin": 1}, PAIR], "line 2: this row has chosen and rejected as text, but"),
    ],
)
def test_bad_rows_are_refused_by_their_line(trainer, rows, message):
    with pytest.raises(InputError) as raised:
        shaped(trainer, *rows)
    assert message in str(raised.value)


def test_whole_dialogues_with_one_prompt_stay_on_one_side_of_a_split():
    same_prompt = {"chosen": "Human: q\nAssistant: so a", "rejected": "Human: q\nAssistant: so b"}
    assert Shape("dpo").prompt_of(DIALOGUES) == Shape("dpo").prompt_of(same_prompt) == "Human: q"
