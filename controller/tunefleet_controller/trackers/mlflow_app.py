"""MLflow's server app, patched to open experiments on their runs.

`mlflow server --app-name tunefleet` finds the app by an entry point. By default MLflow opens an experiment on its
traces, and a sweep has no traces. Only a switch in the page's corner changes that default, and the browser stores the
switch's value.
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
