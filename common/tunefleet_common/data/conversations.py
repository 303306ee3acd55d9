"""Parses the values that a trainer reads: plain text, or chat messages in TRL's or ShareGPT's form."""

import json
from contextlib import suppress
from typing import Any

from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_NESTING

Message = dict[str, Any]
Messages = list[Message]

TOO_DEEP = (
    f"this row is nested more deeply than the limit of {MAX_NESTING} levels, or it contains itself. "
    "Flatten or remove it."
)

CALL_AS_TEXT = "function_call"
"""The `from` of a ShareGPT turn whose text is a tool call. The message keeps that `from`, for the worker to see."""

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt", "bard", "bing", CALL_AS_TEXT), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_YES_OR_NO = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


class RowError(InputError):
    """An error in one row. The caller adds the row's position to the message."""


def is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return False
    return True


def parsed_json(text: str) -> Any:
    """None for text that is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def yes_or_no(value: Any) -> bool | None:
    """Reads a boolean as people save it in a table or in JSON. None for any other value."""
    return _YES_OR_NO.get(str(value).strip().lower())


def as_content(name: str, value: Any, keeps_fields: bool = True) -> str | Messages:
    if value is None:
        raise RowError(f"'{name}' has no value. Fill it in, or remove the row.")
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if text := text_of_parts(value):
        return text
    if value and isinstance(value, list | dict) and not _holds_a_message(value):
        kind = "a list" if isinstance(value, list) else "an object"
        raise RowError(
            f"'{name}' is {excerpt(value)}, {kind} where text belongs. Write it as text, or as messages that each "
            "have a 'role' and a 'content'."
        )
    return as_messages(name, value, keeps_fields)


def as_messages(name: str, value: Any, keeps_fields: bool = True) -> Messages:
    """Without `keeps_fields`, a ShareGPT turn keeps only its role and its content."""
    if isinstance(value, str):  # A table can hold a conversation only as JSON.
        try:
            value = json.loads(value)
        except ValueError:
            raise RowError(f"'{name}' is text that is not JSON. Write it as a list of messages.") from None
        except RecursionError:
            raise RowError(TOO_DEEP) from None
        if is_too_deep({name: value}):
            raise RowError(TOO_DEEP)
    if not value or not isinstance(value, list | dict):
        raise RowError(f"'{name}' is {excerpt(value)}, which holds no messages. Fill it in, or remove the row.")
    return [_as_message(name, message, keeps_fields) for message in (value if isinstance(value, list) else [value])]


def _as_message(name: str, message: Any, keeps_fields: bool) -> Message:
    if isinstance(message, dict) and "role" not in message:
        fields = {key.lower(): value for key, value in message.items()}
        if "from" in fields and ("value" in fields or "tool_calls" in fields):
            fields = _from_sharegpt(name, fields, keeps_fields)
        message = fields if "role" in fields else message
    has_body = isinstance(message, dict) and (message.get("content") is not None or message.get("tool_calls"))
    if not has_body or not isinstance(message.get("role"), str):
        raise RowError(f"'{name}' holds {excerpt(message)}. Give each message a 'role' and a 'content'.")
    role = message["role"].lower()
    if role in ("human", "gpt", "user", "assistant", "system"):
        return message | {"role": _SHAREGPT_ROLES[role]}
    return message


def _from_sharegpt(name: str, turn: dict[str, Any], keeps_fields: bool) -> Message:
    speaker = str(turn["from"]).strip().lower()
    if speaker not in _SHAREGPT_ROLES:
        raise RowError(f"'{name}' has a turn from '{turn['from']}'. Use human, gpt, system or tool.")
    message = {"role": _SHAREGPT_ROLES[speaker], "content": turn.get("value")}
    if keeps_fields:
        used = ("from", "value", *message)
        message |= {key: value for key, value in turn.items() if key not in used and value is not None}
        if speaker == CALL_AS_TEXT:
            message["from"] = CALL_AS_TEXT
    return message


def _holds_a_message(value: list[Any] | dict[str, Any]) -> bool:
    items = value if isinstance(value, list) else [value]
    keys = {str(key).lower() for item in items if isinstance(item, dict) for key in item}
    return not keys.isdisjoint(("role", "from", "content"))


def is_chat_as_json(value: Any) -> bool:
    """Whether this is text that holds messages as JSON, as a table's cell does."""
    if not (isinstance(value, str) and value.startswith(("[", "{")) and (parsed := parsed_json(value))):
        return False
    messages = parsed if isinstance(parsed, list) else [parsed]
    bodies = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return all(isinstance(each, dict) and any(body <= each.keys() for body in bodies) for each in messages)


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def text_of_parts(content: Any) -> str | None:
    """The text of a list of content parts. None for any other value, and if a part is not text."""
    if isinstance(content, list) and all(map(is_text_part, content)):
        return "".join(part["text"] for part in content)
    return None


def is_weightless(message: Message) -> bool:
    """Whether the turn has weight 0, which makes it context only."""
    return "weight" in message and yes_or_no(message["weight"]) is False


def split_answer(messages: Messages) -> tuple[Messages, Messages]:
    """Splits the messages into the prompt and the last assistant turn, if there is such a turn."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return (messages[: turns[-1]], [messages[turns[-1]]]) if turns and turns[-1] else (messages, [])


def as_text(value: str | Messages) -> str:
    """The content as text. Plain text, a message that wraps it, and a message of text parts give the same result."""
    return value if isinstance(value, str) else "\n".join(map(_text_of, value))


def _text_of(message: Message) -> str:
    content = message.get("content")
    if content in (None, "") and message.get("tool_calls"):
        return json.dumps(message["tool_calls"], ensure_ascii=False)
    text = text_of_parts(content)
    return str(content) if text is None else text


def excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
