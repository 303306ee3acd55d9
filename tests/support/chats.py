"""Messages, tools and chat templates for the tests of chat data."""

import shutil
from pathlib import Path

import trl

from support import tiny

TRL_TEMPLATES = Path(trl.__file__).parent / "chat_templates"

TEXT_ONLY = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
"""Like SmolLM2's: it takes only text, writes no other field, and has no `{% generation %}` marks."""


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def tool(**properties):
    return {"type": "function", "function": {"name": "find", "parameters": {"properties": properties}}}


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def with_template(model, folder, template, **special_tokens):
    """A copy of the tiny model, whose tokenizer has another template."""
    shutil.copytree(model, folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save_pretrained(folder)
    return str(folder)
