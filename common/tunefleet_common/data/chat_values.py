"""Checks what a chat holds beside plain text: content parts, tool calls, tools and the template's options."""

from typing import Any

from tunefleet_common.data.conversations import (
    CALL_AS_TEXT,
    Message,
    Messages,
    RowError,
    excerpt,
    is_text_part,
    parsed_json,
)

_MEDIA = ("image", "audio", "video", "file", "document")


def checked_messages(name: str, messages: Messages) -> Messages:
    """Refuses what no text model can learn from. What depends on the chat template is left to the worker."""
    return [_checked(name, message) for message in messages]


def _checked(name: str, message: Message) -> Message:
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        message = message | {"content": [_checked_part(name, message["role"], part) for part in content]}
    if calls and (objects := _objects_in(calls)) is not None:  # Parquet files often hold the calls as JSON.
        message = message | {"tool_calls": objects}
    return message


def _checked_part(name: str, role: str, part: Any) -> Any:
    if isinstance(part, dict) and isinstance(kind := part.get("type"), str):
        if kind.removeprefix("input_").removesuffix("_url") in _MEDIA:
            raise RowError(
                f"'{name}' has a part of type '{kind}', and only text can be trained on. Remove the part or the row."
            )
        if kind == "text" and not is_text_part(part):
            raise RowError(f"'{name}' has the part {excerpt(part)}. Give it a 'text' that is text.")
        if is_text_part(part):  # Templates take a part with the key 'image' for an image, even if its value is null.
            return {key: value for key, value in part.items() if value is not None} | {"type": "text"}
    elif role != "tool":  # A tool may return any JSON.
        raise RowError(
            f"'{name}' has a 'content' that is a list where text belongs, with the item {excerpt(part)}. Write it as "
            'text, or as parts such as {"type": "text", "text": "Hello"}.'
        )
    return part


def _objects_in(value: Any) -> list[dict[str, Any]] | None:
    """Reads one object, a list of objects, or the JSON of either. None for any other value."""
    parsed = parsed_json(value) if isinstance(value, str) else value
    objects = [parsed] if isinstance(parsed, dict) else parsed
    return objects if isinstance(objects, list) and all(isinstance(each, dict) for each in objects) else None


def tools_in(row: dict[str, Any]) -> list[dict[str, Any]]:
    return _objects_in(row.get("tools")) or []


def calls_in_text(message: Message) -> list[dict[str, Any]]:
    """The calls of a ShareGPT turn that is from `function_call`, each with a name and arguments."""
    calls = _objects_in(message.get("content")) if message.get("from") == CALL_AS_TEXT else None
    return calls if calls and all(call.keys() == {"name", "arguments"} for call in calls) else []


def check_template_inputs(row: dict[str, Any]) -> None:
    """Parses the columns that TRL hands to the chat template, in place. A table holds them as JSON, or is empty."""
    for name in ("tools", "chat_template_kwargs"):
        if isinstance(row.get(name), str) and row[name].strip() in ("", "null"):
            row[name] = None
    if tools := row.get("tools"):
        given = parsed_json(tools) if isinstance(tools, str) else tools
        if given is None or (given and _objects_in(given) is None):
            raise RowError(
                f"'tools' is {excerpt(tools)}. Write it as a list of objects, or as the JSON of such a list."
            )
        if given and not isinstance(given, list):
            row["tools"] = _objects_in(given)
    if (options := row.get("chat_template_kwargs")) is not None:
        parsed = parsed_json(options) if isinstance(options, str) else options
        if not isinstance(parsed, dict):
            raise RowError(f"'chat_template_kwargs' is {excerpt(options)}. Write it as an object.")
        row["chat_template_kwargs"] = parsed


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form has the name and the arguments under 'function'. Other forms have them at the top."""
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool
