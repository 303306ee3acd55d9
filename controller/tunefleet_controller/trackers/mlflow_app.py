"""MLflow's server, with pages that open on runs. `mlflow server --app-name tunefleet` finds it by an entry point.

MLflow's own pages open an experiment on its traces, of which a sweep has none. Only the switch in their corner changes
that, and it is kept in the browser.
"""

from pathlib import Path

from mlflow.server import app as flask_app
from mlflow.server.fastapi_app import app

__all__ = ["app"]

_SET_THE_SWITCH = """<script>localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"')</script>"""


def _first_page() -> str:
    page = Path(str(flask_app.static_folder), "index.html").read_text("utf-8")
    return page.replace("</head>", f"{_SET_THE_SWITCH}</head>", 1)


flask_app.view_functions["serve"] = _first_page
