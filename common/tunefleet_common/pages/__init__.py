"""The dashboard and the report. They are one page, which reads the API or the data that it holds."""

import base64
import hashlib
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from pydantic_core import to_json

_FOLDER = Path(__file__).parent
_SCRIPTS = ("elements", "sources", "charts", "timeline", "ranking", "details", "steering", "sweep", "app")


def plotly_path() -> Path:
    spec = find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def dashboard() -> str:
    return _page('<script id="plotly" src="plotly.js" async></script>', "'self'", "'self'")


def report(data: Any) -> str:
    library = plotly_path().read_text("utf-8")
    text = to_json(data, inf_nan_mode="null").decode().replace("<", "\\u003c")
    tags = f'<script id="data" type="application/json">{text}</script>\n<script>{library}</script>'
    return _page(tags, _allowing(library), "'none'")


def _allowing(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _page(tags: str, scripts_allowed: str, connections_allowed: str) -> str:
    """The policy lets the browser run our scripts and no others, and load nothing from anywhere else."""
    script = "\n".join((_FOLDER / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_allowing(script)} {scripts_allowed}; connect-src {connections_allowed}; "
        "style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    return Template((_FOLDER / "page.html").read_text("utf-8")).substitute(
        policy=policy, style=(_FOLDER / "style.css").read_text("utf-8"), tags=tags, script=script
    )
