"""Finds what is odd about a shaped row, though the row can be trained on. No tokenizer is needed for that."""

from collections.abc import Iterator
from typing import Any

from tunefleet_common.data.chat_values import function_of, tools_in
from tunefleet_common.data.conversations import (
    Message,
    Messages,
    as_text,
    is_chat_as_json,
    is_text_part,
    is_weightless,
    parsed_json,
    yes_or_no,
)
from tunefleet_common.data.rows import DataRow, Shape, content_columns, shares_a_start


def oddities(shape: Shape, row: DataRow) -> Iterator[str]:
    """Each oddity is worded so that "in 3 of the rows" can follow it. An oddity may come more than once."""
    columns = content_columns(shape.columns_read(row))
    for name in columns:
        if _is_blank(row[name]):
            yield f"'{name}' is empty"
        if isinstance(row[name], list):
            yield from (oddity for message in row[name] for oddity in _of_message(message))
        if is_chat_as_json(row[name] if isinstance(row[name], str) else row[name][-1].get("content")):
            yield f"'{name}' holds messages as JSON, which are read as plain text,"
    if len(row) > len(columns):
        yield from _of_other_columns(shape, row, columns)
    if "chosen" in columns and "prompt" not in columns and not shares_a_start(row):
        yield "there is no 'prompt', and 'chosen' and 'rejected' do not start with one,"
    if not shape.trainer_rows.honours_weights and any(map(is_weightless, _answer_turns(row, columns))):
        yield "only SFT can leave a turn out of the loss, so an answer's turn of weight 0 counts in full"


def _is_blank(value: Any) -> bool:
    return not as_text(value if isinstance(value, str) else value[-1:]).strip()


def _of_message(message: Message) -> Iterator[str]:
    if message.get("weight") is not None and yes_or_no(message["weight"]) is None:
        yield "a turn's 'weight' is neither 0 nor 1, and so counts as 1,"
    content = message.get("content")
    if message["role"] != "tool" and isinstance(content, dict):
        yield "a message's 'content' is an object where text belongs"
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and "type" in part and message["role"] != "tool" and not is_text_part(part):
            yield f"a message has a part of type {part['type']!r:.40}, which few chat templates can write,"
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        arguments = function_of(call).get("arguments") if isinstance(call, dict) else None
        if arguments and isinstance(arguments, str) and not isinstance(parsed_json(arguments), dict):
            yield "a tool call's 'arguments' are text that is not a JSON object"


def _of_other_columns(shape: Shape, row: DataRow, columns: tuple[str, ...]) -> Iterator[str]:
    trainer = shape.trainer_rows
    if isinstance(row.get("prompt"), str):
        yield from (f"'{name}' is not part of the prompt" for name in ("system", "history") if row.get(name))
    given = row.get("input")
    if "prompt" in columns and isinstance(given, list | dict) and as_text(row["prompt"]).endswith(str(given)):
        yield "'input' is not text, and is written into the prompt as Python prints it,"
    if columns and tools_in(row):
        if trainer.reads_only_prompts:
            yield "this trainer does not show the model the column 'tools', which is filled"
        elif "prompt" in columns and isinstance(row["prompt"], str):
            yield "plain text has no place for 'tools' (set data.chat to true), which is filled"
    if not trainer.reads("label") and not {"completion", "messages"}.isdisjoint(columns):
        for name in row:
            if name.strip().lower() in ("label", "kto_tag") and yes_or_no(row[name]) is False:
                yield (
                    f"SFT does not read '{name}', so it learns from answers that are marked as bad too. To learn to "
                    f"avoid those, use trainer: kto. '{name}' is false or 0"
                )


def _answer_turns(row: DataRow, columns: tuple[str, ...]) -> Messages:
    """The turns after the prompt. A pair without a prompt has its shared start for one."""
    answers = [row[name] for name in columns if name != "prompt" and isinstance(row[name], list)]
    shared = 0
    if len(answers) == 2 and "prompt" not in columns:
        shared = next((at for at, (one, other) in enumerate(zip(*answers, strict=False)) if one != other), 0)
    return [turn for answer in answers for turn in answer[shared:]]
