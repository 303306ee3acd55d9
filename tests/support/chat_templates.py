"""The tiny tokenizer with other chat templates: those that TRL comes with, and some odd ones."""

from pathlib import Path

import trl

from support import tiny

_OWN = {
    None: None,
    "tiny": tiny.TEMPLATE,
    "numbered": "{% for each in messages %}{{ loop.index }}. {{ each.content }}\n{% endfor %}",
    "shouting": "{% for each in messages %}{{ each.content | upper }}{% endfor %}",
    "quoting": '{% for each in messages %}{{ "{{" }}\\é"""\n{{ each.content }}"""\n{% endfor %}"""',
}


def _chat(*roles):
    return [{"role": role, "content": f'The {role} says "{number}",\nand more.'} for number, role in enumerate(roles)]


CHATS = [
    _chat("user"),
    _chat("system", "user"),
    _chat("user", "assistant", "user"),
    _chat("system", "user", "assistant", "user", "assistant", "user"),
]


def tokenizer_with(name, adds_bos=False):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_bos_token = adds_bos
    trls = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    tokenizer.chat_template = _OWN[name] if name in _OWN else trls.read_text()
    return tokenizer
