"""Writes Markdown in which users' text stays text, and YAML."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ruamel.yaml import YAML


def text(value: object) -> str:
    """On one line, and without links, markup or HTML."""
    return re.sub(r"[\\`*\[\]<>|&$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)", r"\\\g<0>", " ".join(str(value).split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {text(item)}" for item in items)


def code_block(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def as_yaml(values: dict[str, Any]) -> str:
    yaml, output = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 10_000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(json.loads(json.dumps(values)), output)  # A copy, so that values which occur twice get no anchors.
    return output.getvalue()
