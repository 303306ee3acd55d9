"""Takes the turns of weight 0 out of a tokenized row's labels.

A template does not say which tokens belong to which turn, and only some have `{% generation %}` marks. So a turn's
place is found by rendering other versions of the chat, and seeing where their tokens part from the row's.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trl.data_utils import common_prefix_length

from tunefleet_common.data.chat_values import function_of
from tunefleet_common.data.conversations import Message, Messages, excerpt, is_weightless
from tunefleet_common.data.rows import DataRow
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.inputs.chat_template import RENDER_ERRORS, ChatTemplate

IGNORED = -100
"""The label of a token that does not count towards the loss."""

_MARK = "\x07"
"""A character with which no real text starts or ends."""
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")


def without_weightless_turns(row: DataRow, template: ChatTemplate) -> dict[str, list[int]]:
    """For `Dataset.map`, on a row that SFT has given `input_ids` and `labels`."""
    chat = row["prompt"] + row["completion"] if "prompt" in row else row.get("messages")
    labels = list(row["labels"])
    if isinstance(chat, list) and any(map(is_weightless, chat)):
        for start, end in _Turns(template, chat, row).weightless_spans():
            labels[start:end] = [IGNORED] * len(labels[start:end])
    return {"labels": labels}


class _Turns:
    def __init__(self, template: ChatTemplate, chat: Messages, row: DataRow) -> None:
        self._template, self._chat, self._row = template, chat, row
        self._tokens = list(row["input_ids"])
        if self._render(chat) != self._tokens:
            raise self._not_found("the trainer's tokens are not those of the chat template")

    def weightless_spans(self) -> Iterator[tuple[int, int]]:
        start_of = functools.cache(self._start_of)
        for index, message in enumerate(self._chat):
            if is_weightless(message):
                yield start_of(index), start_of(index + 1)
                if message["role"] == "system":  # Some templates move its text into a user's turn.
                    yield self._span_of_text(index)

    def _start_of(self, index: int) -> int:
        """The position of a turn's first token, or else of the first token after the turn's header."""
        if index in (0, len(self._chat)):
            return len(self._tokens) if index else 0
        before = self._render(self._chat[:index])
        if before is not None and self._tokens[: len(before)] == before:
            return len(before)
        # The template writes a chat's last turn in another way, as Qwen3's does. So all turns must stay in place.
        for marked in _marked_versions(self._chat[index]):
            other = self._render_with(index, marked)
            if other is not None and other != self._tokens:
                return common_prefix_length(other, self._tokens)
        if other is not None:  # The template leaves the turn out.
            return self._start_of(index + 1)
        raise self._not_found("the chat template refuses the chats by which a turn is found")

    def _span_of_text(self, index: int) -> tuple[int, int]:
        other = self._render_with(index, self._chat[index] | {"content": _MARK}) or self._tokens
        tokens_after = common_prefix_length(other[::-1], self._tokens[::-1])
        return common_prefix_length(other, self._tokens), len(self._tokens) - tokens_after

    def _render_with(self, index: int, message: Message) -> list[int] | None:
        return self._render([*self._chat[:index], message, *self._chat[index + 1 :]])

    def _render(self, chat: Messages) -> list[int] | None:
        with suppress(*RENDER_ERRORS):
            return self._template.tokens(chat, self._row)
        return None

    def _not_found(self, cause: str) -> InputError:
        return InputError(
            f"A turn of weight 0 cannot be left out of the loss, because {cause}. The chat is {excerpt(self._chat)}. "
            "Write such rows as a 'prompt' that holds those turns and a 'completion', without 'weight'."
        )


def _marked_versions(message: Message) -> list[Message]:
    """Versions of the message that differ from it right at the start of each text that it has."""
    marked = message | {name: _marked(message[name]) for name in _TEXT_FIELDS if message.get(name)}
    if isinstance(message.get("tool_calls"), list):
        marked["tool_calls"] = list(map(_marked_call, message["tool_calls"]))
    # Some templates refuse a content beside a call.
    return [marked] if message.get("content") else [marked | {"content": _MARK}, marked]


def _marked(content: Any) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": _MARK}, *content]
    return f"{_MARK}{content}"


def _marked_call(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    marked = function | {"name": _marked(function.get("name"))}
    return marked if function is call else call | {"function": marked}
