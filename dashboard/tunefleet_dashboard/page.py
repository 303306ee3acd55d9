"""Assembles one HTML page from `static/`. As the dashboard it reads the API; as a report it embeds its data."""

import base64
import functools
import hashlib
from pathlib import Path
from string import Template
from typing import Any

from pydantic_core import to_json

_FOLDER = Path(__file__).with_name("static")
_SCRIPTS = (
    "elements", "sources", "plot", "charts", "timeline", "filter", "ties", "ranking", "finding", "evaluations",
    "scatter", "mattered", "answers", "details", "dialog", "clone", "steering", "sweep", "listing", "app",
)  # fmt: skip


@functools.cache
def dashboard() -> str:
    return _page("", connections="'self'")


def report(data: Any) -> str:
    text = to_json(data, inf_nan_mode="null").decode().replace("<", "\\u003c")
    return _page(f'<script id="data" type="application/json">{text}</script>', connections="'none'")


def _page(data: str, connections: str) -> str:
    """Fills in the template. The Content Security Policy allows only our script, and loads nothing from elsewhere."""
    script = "\n".join((_FOLDER / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{checksum}'; connect-src {connections}; "
        "style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    return Template((_FOLDER / "page.html").read_text("utf-8")).substitute(
        policy=policy, style=(_FOLDER / "style.css").read_text("utf-8"), data=data, script=script
    )
