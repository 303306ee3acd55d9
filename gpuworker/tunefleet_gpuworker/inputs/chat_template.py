"""Renders a row's conversation as the run's trainer does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tunefleet_common.data.conversations import Messages
from tunefleet_common.data.rows import DataRow

RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
"""What a template raises for messages that it cannot take. It runs Python's own operators on them."""


def options_in(row: DataRow) -> dict[str, Any]:
    """What the trainers that read answers from the rows pass to the template, beside the messages."""
    tools = row.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) else tools
    return {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: PreTrainedTokenizerBase
    text: str | None = None
    """The template that the trainer uses in place of the tokenizer's, as SFT does for `assistant_only_loss`."""
    prompt_options: Mapping[str, Any] | None = None
    """Set for a trainer that renders only prompts. Such a trainer takes these options, and none from a row."""

    def render(self, chat: Messages, row: DataRow) -> str:
        return self._apply(chat, row, tokenize=False)

    def tokens(self, chat: Messages, row: DataRow) -> list[int]:
        return self._apply(chat, row, tokenize=True, return_dict=False)

    def try_render(self, chat: Messages, row: DataRow) -> str | None:
        """None if the template refuses the messages."""
        try:
            return self.render(chat, row)
        except RENDER_ERRORS:
            return None

    def _apply(self, chat: Messages, row: DataRow, **output: bool) -> Any:
        if self.prompt_options is None:
            options = options_in(row)
        else:
            options = {"add_generation_prompt": True, **self.prompt_options}
        return self.tokenizer.apply_chat_template(chat, **{"chat_template": self.text} | options | output)
