"""Finds out which forms of a message a chat template writes properly, by rendering small examples.

Templates differ in that: some need a call's arguments as text and others as an object, for example.
"""

import json
from dataclasses import dataclass
from typing import Any

from tunefleet_common.data.chat_traits import Trait, content_form
from tunefleet_common.data.conversations import Message, Messages
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate

_QUESTION = {"role": "user", "content": "A question"}
_TEXT, _MORE_TEXT, _NAME = "probe_text", "probe_more", "probe_function"
_ARGUMENTS = {"probe_key": "probe_value"}
_FUNCTION = {
    "name": _NAME,
    "description": "A function",
    "parameters": {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "A parameter"}},
        "required": ["probe_key"],
    },
}
_CALL_ID = "call00000"  # Mistral's templates need nine characters.


@dataclass(frozen=True)
class TemplateProbe:
    template: ChatTemplate
    has_tools: bool
    """A tokenizer may have a second template, for rows with tools."""

    def needs_repair(self, trait: Trait, chats: list[Messages]) -> bool:
        """Whether the template takes the trait only in another form. `chats` are those of a row with the trait."""
        match trait.kind, trait.detail:
            case "content", "missing":
                call = self._call()
                return self._render([call | {"content": None}]) is None and self._render([call]) is not None
            case "content", "parts":
                return not self._writes_parts(trait.role) and _TEXT in self._with_content(trait.role, _TEXT)
            case "content", form:
                contents = (each.get("content") for chat in chats for each in chat if each["role"] == trait.role)
                example = next(content for content in contents if content_form(content) == form)
                with_another = self._with_content(trait.role, _with_other_values(example))
                is_lost = self._with_content(trait.role, example) in ("", with_another)
                return is_lost and (form != "list" or trait.role == "tool")  # Other roles' lists hold parts.
            case "arguments", form:
                return not self._writes_arguments(form) and self._writes_arguments(_other(form))
            case (("call as text" | "calls as text"), _):
                return self._writes_calls_without_ids(1 if trait.kind == "call as text" else 2)
            case "tools", form:
                return form == "bare" and not self._writes_tool(_FUNCTION) and self._writes_tool(wrapped(_FUNCTION))
        return trait.kind == "no options"

    def _render(self, turns: Messages) -> str | None:
        """Renders the turns as a question's answer."""
        return self.template.try_render([_QUESTION, *turns], {"tools": [wrapped(_FUNCTION)] if self.has_tools else []})

    def _call(self, form: str | None = None) -> Message:
        """An assistant's turn with one call. By default its arguments have a form that the template takes."""
        form = form or ("object" if self._render([self._call("object")]) is not None else "text")
        function = {"name": _NAME, "arguments": json.dumps(_ARGUMENTS) if form == "text" else _ARGUMENTS}
        return {"role": "assistant", "content": "", "tool_calls": [wrapped(function) | {"id": _CALL_ID}]}

    def _with_content(self, role: str, content: Any) -> str:
        """Renders a short chat in which `role` says `content`. Empty if the template refuses that."""
        message = {"role": role, "content": content}
        if role in ("system", "developer"):
            return self.template.try_render([message, _QUESTION], {}) or ""
        if role == "user":
            return self.template.try_render([message], {}) or ""
        if role == "tool":
            return self._render([self._call(), message | {"tool_call_id": _CALL_ID, "name": _NAME}]) or ""
        return self._render([message]) or ""

    def _writes_parts(self, role: str) -> bool:
        """False also for a template that prints the list itself, keys and all."""
        text = self._with_content(role, [{"type": "text", "text": each} for each in (_TEXT, _MORE_TEXT)])
        prints_keys = text.count("type") > self._with_content(role, _TEXT).count("type")
        return _TEXT in text and _MORE_TEXT in text and not prints_keys

    def _writes_arguments(self, form: str) -> bool:
        """False also for a template that encodes JSON a second time, or prints an object as Python does."""
        text = self._render([self._call(form)]) or ""
        return "probe_value" in text and '\\"probe_key' not in text and "'probe_key': 'probe_value'" not in text

    def _writes_calls_without_ids(self, count: int) -> bool:
        names = [f"{_NAME}_{number}" for number in range(count)]
        function = self._call()["tool_calls"][0]["function"]
        calls = [wrapped(function | {"name": name}) for name in names]
        turns: Messages = [
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": _TEXT},
        ]
        text = self._render(turns) or ""
        return all(name in text for name in names)

    def _writes_tool(self, tool: dict[str, Any]) -> bool:
        return _NAME in (self.template.try_render([_QUESTION], {"tools": [tool]}) or "")


def _with_other_values(value: Any) -> Any:
    """The same keys with other values. Some templates print only an object's keys."""
    if isinstance(value, dict):
        return {key: _with_other_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_other_values, value))
    return value + 1 if isinstance(value, int | float) else _TEXT


def _other(form: str) -> str:
    return "object" if form == "text" else "text"


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    """A function's call or definition, in OpenAI's form."""
    return {"type": "function", "function": function}
