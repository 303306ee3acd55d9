"""Turns a tokenizer's chat template into Ollama's, which is in Go's template language.

Jinja is not translated. Short chats are rendered, and the text around their messages is read off. Other chats then show
where the two templates differ.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from tunefleet_common.data.conversations import Messages
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate

_ROLES = {"s": "system", "u": "user", "a": "assistant"}


def _chat(roles: str) -> Messages:
    """Such as "suau", for a system message, a question, an answer and another question."""
    return [{"role": _ROLES[role], "content": f"probe{number}text"} for number, role in enumerate(roles)]


def _render(tokenizer: PreTrainedTokenizerBase, chat: Messages) -> str | None:
    return ChatTemplate(tokenizer, prompt_options={}).try_render(chat, {})


def _text_around(tokenizer: PreTrainedTokenizerBase, roles: str) -> list[str] | None:
    """The text before, between and after the messages. None unless the template writes each once, in their order."""
    pattern = "(.*)" + "".join(f"{message['content']}(.*)" for message in _chat(roles))
    match = re.fullmatch(pattern, _render(tokenizer, _chat(roles)) or "", re.DOTALL)
    return list(match.groups()) if match and not re.search(r"probe\dtext", "".join(match.groups())) else None


@dataclass(frozen=True)
class ChatLayout:
    """The text that a template puts around the messages."""

    start: str
    """Up to the first question, in a chat without a system message. It holds any default system message."""
    before_system: str
    after_system: str
    """Up to the first question."""
    before_answer: str
    """From a question up to an answer that is part of the chat."""
    before_question: str
    """From an answer up to the next question."""
    prompt: str
    """From the last question up to where the model writes."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "ChatLayout | None":
        """None if the template does not write a question as it is given."""
        if (single := _text_around(tokenizer, "u")) is None:
            return None
        start, prompt = single
        with_system = _text_around(tokenizer, "su") or [start, "\n\n"]
        turns = _text_around(tokenizer, "uau") or [start, prompt, f"{tokenizer.eos_token or ''}{start}"]
        return cls(start, with_system[0], with_system[1], turns[1], turns[2], prompt)

    def without_prefix(self, text: str) -> "ChatLayout":
        return replace(self, start=self.start.removeprefix(text), before_system=self.before_system.removeprefix(text))

    def render(self, chat: Messages) -> str:
        """What `go_template` writes for a chat whose questions and answers alternate, and that ends in a question."""
        has_system = chat[0]["role"] == "system"
        text = self.before_system + chat[0]["content"] + self.after_system if has_system else self.start
        first, *rest = chat[has_system:]
        before = {"user": self.before_question, "assistant": self.before_answer}
        return text + first["content"] + "".join(before[each["role"]] + each["content"] for each in rest) + self.prompt

    def go_template(self) -> str:
        """If the chat ends in an answer, the model goes on with that answer, as is Ollama's custom."""
        return "\n".join(
            [
                "{{- if .System }}" + _go(self.before_system) + "{{ .System }}" + _go(self.after_system),
                "{{- else }}" + _go(self.start) + "{{ end }}",
                '{{- $last := "" }}',
                "{{- range .Messages }}",
                '{{- if eq .Role "assistant" }}' + _go(self.before_answer) + "{{ .Content }}{{ $last = .Role }}",
                '{{- else if ne .Role "system" }}',
                '{{- if eq $last "assistant" }}'
                + _go(self.before_question)
                + '{{ else if $last }}{{ "\\n\\n" }}{{ end }}',
                "{{- .Content }}{{ $last = .Role }}",
                "{{- end }}",
                "{{- end }}",
                '{{- if ne $last "assistant" }}' + _go(self.prompt) + "{{ end }}",
            ]
        )


def _go(text: str) -> str:
    """An action that writes `text`. Go reads JSON's strings. A Modelfile would end the template at three quotes."""
    literal = json.dumps(text, ensure_ascii=False)[1:-1]
    return '{{ "' + re.sub(r"\\.", lambda escape: r"\u0022" if escape[0] == r"\"" else escape[0], literal) + '" }}'


def differences(tokenizer: PreTrainedTokenizerBase, layout: ChatLayout) -> Iterator[str]:
    """Says where Ollama's prompt is not the one that the tokenizer's template writes."""

    def differs(chat: Messages) -> bool:
        return _render(tokenizer, chat) != layout.render(chat)

    has_other_turns = differs(_chat("uau")) or differs(_chat("uauau"))
    if differs(_chat("su")):
        yield "The chat template writes no system message as it is. Ollama puts one in front of the first question."
    elif differs(_chat("suau")) and not has_other_turns:
        yield "After the first turn, the chat template moves the system message. Ollama leaves it at the start."
    if has_other_turns:
        yield "In a chat of several turns, Ollama's prompt differs from the chat template's. A first turn is the same."
    elif differs([*_chat("u"), {"role": "assistant", "content": "<think>\nwhy\n</think>\n\nso"}, *_chat("u")]):
        yield "The chat template takes the reasoning out of earlier answers, and Ollama leaves it in."
    if differs([{"role": "user", "content": " spaced \n"}]):
        yield "The chat template trims the space around a message, and Ollama does not."
    source = tokenizer.get_chat_template()
    if "strftime_now" in source:
        yield "The chat template can write today's date. In the Modelfile, that stays the day of the export."
    if re.search(r"\btools\b", source):
        yield "The chat template takes tools, and the Modelfile's does not."
