"""Finds the traits of a row whose effect depends on the tokenizer and its chat template.

Millions of rows have only a few distinct traits, so the worker asks the template about each trait once.
"""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from tunefleet_common.data.chat_values import calls_in_text, function_of, tools_in
from tunefleet_common.data.conversations import Message, Messages, is_weightless, text_of_parts
from tunefleet_common.data.rows import DataRow, Shape, content_columns

Kind = Literal[
    "field",  # A message has the field `detail`.
    "earlier field",  # The same, in a turn before the user's last turn. Some templates shorten those turns.
    "content",  # A message's content is not text, but `detail`: one of `content_form`'s answers.
    "arguments",  # A call's arguments are `detail`: "text" or "object".
    "several calls",
    "call as text",  # A ShareGPT turn from `function_call` holds one call.
    "calls as text",
    "tools",  # The row has tools, whose functions are `detail`: "wrapped" or "bare".
    "no options",  # The row has a null in the column `chat_template_kwargs`.
    "weight 0",
    "all answers weight 0",
    "starts with",  # A message, or plain text if there is no role, starts with the token `detail`.
    "ends with",
    "ends untidily with",  # Plain text ends with the token `detail` twice, or has white space after it.
]


class Trait(NamedTuple):
    kind: Kind
    detail: str = ""
    role: str = ""

    @property
    def is_about_a_token(self) -> bool:
        return self.kind in ("starts with", "ends with", "ends untidily with")


_LONGEST_TOKEN = 40
_MOST_LISTED = 8
_TOKEN = rf"<[^<>\s]{{1,{_LONGEST_TOKEN}}}>|\[/?[A-Za-z_]{{1,{_LONGEST_TOKEN}}}\]"
_FIRST_TOKEN, _LAST_TOKEN = re.compile(rf"\s*({_TOKEN})"), re.compile(rf"({_TOKEN})\Z")
_USUAL_START_OR_END = re.compile(r"<[|｜].*|</?s>|<[be]os>|<(start|end)_of_turn>")  # noqa: RUF001 - DeepSeek's bar.
_OWN_FIELDS = frozenset({"role", "content", "weight", "from"})


def chats_in(shape: Shape, row: DataRow) -> list[Messages]:
    """The conversations that the trainer makes of a shaped row: two for a pair, and none for plain text."""
    columns = content_columns(shape.columns_read(row))
    if not columns or not isinstance(row[columns[0]], list):
        return []
    prompt = row["prompt"] if "prompt" in columns else []
    return [prompt + row[name] for name in columns if name != "prompt"] or [prompt]


def traits_of(shape: Shape, row: DataRow) -> set[Trait]:
    if not (chats := chats_in(shape, row)):
        return set(_of_plain_text(row, content_columns(shape.columns_read(row))))
    traits = {trait for chat in chats for trait in _of_chat(chat)}
    if Trait("weight 0") in traits and shape.trainer_rows.honours_weights and has_only_weightless_answers(row):
        traits.add(Trait("all answers weight 0"))
    if not shape.trainer_rows.reads_only_prompts:
        traits |= {Trait("tools", "wrapped" if "function" in tool else "bare") for tool in tools_in(row)}
        if row.get("chat_template_kwargs", {}) is None:
            traits.add(Trait("no options"))
    return traits


def has_only_weightless_answers(row: DataRow) -> bool:
    """For a row of SFT, which may have nulls in the columns of other forms."""
    turns = row.get("messages") if row.get("prompt") is None else row.get("completion")
    answers = [turn for turn in turns if turn["role"] == "assistant"] if isinstance(turns, list) else []
    return bool(answers) and all(map(is_weightless, answers))


def last_question(chat: Messages) -> int:
    """The index of the user's last turn, or -1."""
    return max((index for index, message in enumerate(chat) if message["role"] == "user"), default=-1)


def _of_plain_text(row: DataRow, columns: tuple[str, ...]) -> Iterator[Trait]:
    if columns and (token := _first_token(row[columns[0]])):
        yield Trait("starts with", token)
    for text in (row[name] for name in columns if name != "prompt"):
        if (token := _last_token(text)) and (not text.endswith(token) or _last_token(text[: -len(token)]) == token):
            yield Trait("ends untidily with", token)


def _of_chat(chat: Messages) -> Iterator[Trait]:
    for index, message in enumerate(chat):
        yield from _of_content(message)
        is_plain = len(message) == 2 and "content" in message and message["role"] in ("user", "assistant")
        if not is_plain:
            kind: Kind = "earlier field" if index < last_question(chat) else "field"
            yield from (Trait(kind, name, message["role"]) for name in _fields_in_doubt(message))
            yield from _of_calls(message)
            if is_weightless(message):
                yield Trait("weight 0")


def has_field(message: Message, trait: Trait) -> bool:
    return message["role"] == trait.role and trait.detail in _fields_in_doubt(message)


def _fields_in_doubt(message: Message) -> list[str]:
    """The fields that a template may drop. Every template writes the content of a plain question or answer."""
    names = [name for name in message if name not in _OWN_FIELDS]
    if message.get("tool_calls") or message["role"] not in ("user", "assistant"):
        names.append("content")
    return [name for name in names if message.get(name) not in (None, "", [], {})]


def _of_content(message: Message) -> Iterator[Trait]:
    role, text = message["role"], message.get("content")
    if not isinstance(text, str):
        yield Trait("content", content_form(text), role)
        text = text_of_parts(text) or ""
    if token := _first_token(text):
        yield Trait("starts with", token, role)
    if token := _last_token(text):
        yield Trait("ends with", token, role)


def content_form(content: Any) -> str:
    if content is None:
        return "missing"
    if isinstance(content, str):
        return "text"
    if isinstance(content, list):
        return "list" if text_of_parts(content) is None else "parts"
    return "object" if isinstance(content, dict) else "number"


def _of_calls(message: Message) -> Iterator[Trait]:
    if in_text := calls_in_text(message):
        yield Trait("call as text" if len(in_text) == 1 else "calls as text")
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        if len(calls) > 1:
            yield Trait("several calls")
        for call in calls:
            is_text = isinstance(call, dict) and isinstance(function_of(call).get("arguments"), str)
            yield Trait("arguments", "text" if is_text else "object")


def _first_token(text: str) -> str | None:
    match = _FIRST_TOKEN.match(text)
    return match[1] if match else None


def _last_token(text: str) -> str | None:
    end = text.rstrip()[-_LONGEST_TOKEN - 3 :]
    match = end.endswith((">", "]")) and _LAST_TOKEN.search(end)
    return match[1] if match else None


def left_to_the_template(shape: Shape, row: DataRow) -> Iterator[str]:
    """Names what a row holds that a tokenizer or its template may drop or double, for a client that has neither."""
    for trait in traits_of(shape, row):
        kind, detail, _ = trait
        if kind in ("field", "earlier field") and detail != "content":
            yield f"messages with '{detail}'"
        elif kind == "tools":
            yield "'tools'"
        elif trait.is_about_a_token and _USUAL_START_OR_END.fullmatch(detail):
            yield f"text that {'starts' if kind == 'starts with' else 'ends'} with {detail}"


def on_unchecked_template(things: Collection[str], sweep: str) -> str:
    """The warning for a client that does not wait for a worker. `things` come from `left_to_the_template`."""
    listed = ", ".join(sorted(things)[:_MOST_LISTED]) + (" and more" if len(things) > _MOST_LISTED else "")
    return (
        f"The rows have {listed}. A chat template may drop such fields, and add such tokens a second time. "
        f"`tunefleet check` says now whether this model's does, and `tunefleet status {shlex.quote(sweep)}` once a "
        "run has started."
    )
