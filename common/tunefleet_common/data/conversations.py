"""Parses the values that a trainer reads: plain text, or chat messages in TRL's or ShareGPT's form."""

import json
from typing import Any

from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_NESTING

Messages = list[dict[str, Any]]

TOO_DEEP = (
    f"this row is nested more deeply than the limit of {MAX_NESTING} levels, or it contains itself. "
    "Flatten or remove it."
)

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}


class RowError(InputError):
    """An error in one row. The caller adds the row's position to the message."""


def is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return False
    return True


def as_content(name: str, value: Any) -> str | Messages:
    if value is None:
        raise RowError(f"'{name}' has no value. Fill it in, or remove the row.")
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, int | float) else as_messages(name, value)


def as_messages(name: str, value: Any) -> Messages:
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
    return [_as_message(name, message) for message in (value if isinstance(value, list) else [value])]


def _as_message(name: str, message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and "role" not in message:
        fields = {key.lower(): value for key, value in message.items()}
        if "from" in fields and "value" in fields:
            if (role := _SHAREGPT_ROLES.get(str(fields["from"]).strip().lower())) is None:
                raise RowError(f"'{name}' has a turn from '{fields['from']}'. Use human, gpt, system or tool.")
            fields = {"role": role, "content": fields["value"]}
        message = fields if "role" in fields else message
    has_body = isinstance(message, dict) and (message.get("content") is not None or message.get("tool_calls"))
    if not has_body or not isinstance(message.get("role"), str):
        raise RowError(f"'{name}' holds {excerpt(message)}. Give each message a 'role' and a 'content'.")
    role = message["role"].lower()
    if role in ("human", "gpt", "user", "assistant", "system"):
        return message | {"role": _SHAREGPT_ROLES[role]}
    return message


def split_answer(messages: Messages) -> tuple[Messages, Messages]:
    """Splits the messages into the prompt and the last assistant turn, if there is such a turn."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return (messages[: turns[-1]], [messages[turns[-1]]]) if turns and turns[-1] else (messages, [])


def as_text(value: str | Messages) -> str:
    """The content as text. Plain text and a message that wraps the same text give the same result."""
    return value if isinstance(value, str) else "\n".join(str(message.get("content")) for message in value)


def excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
