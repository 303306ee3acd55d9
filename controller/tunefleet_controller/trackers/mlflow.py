"""MLflow: an experiment per sweep, and in it one MLflow run per run."""

import math
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunefleet_common.protocol.messages import Row
from tunefleet_controller.trackers.base import RunMissing, TrackedRun
from tunefleet_controller.trackers.mlflow_experiments import RUN_TAG, experiment_of

_STATUS = {
    **dict.fromkeys(("stopped", "pruned"), "KILLED"),
    **dict.fromkeys(("diverged", "failed"), "FAILED"),
    "completed": "FINISHED",
}


def embedded_uri(home: Path) -> str:
    return f"sqlite:///{home / 'mlflow' / 'mlflow.db'}"


def open_client(home: Path) -> Any:
    """A client for MLFLOW_TRACKING_URI, or else for the embedded database, created if needed. This takes seconds."""
    # By default one call to a server that is down blocks for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    with FileLock(home / "mlflow" / "schema.lock"):  # Two processes must not create the tables at once.
        return MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri(home))


class MlflowTracker:
    title = "MLflow"

    def __init__(self, home: Path) -> None:
        self._home = home

    @cached_property
    def _client(self) -> Any:
        return open_client(self._home)

    def start(self, run: TrackedRun) -> str:
        from mlflow.entities import Param

        embedded = not os.environ.get("MLFLOW_TRACKING_URI")
        artifacts = (self._home / "mlflow/artifacts").as_uri() if embedded else None
        experiment = experiment_of(self._client, run.sweep, artifacts)
        found = self._client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{run.key}'")
        tags = {RUN_TAG: str(run.key), "mlflow.user": run.sweep.owner}
        tags |= {"tunefleet.parent": str(run.view.parent)} if run.view.parent else {}
        run_id = (found[0] if found else self._client.create_run(experiment, tags=tags, run_name=run.name)).info.run_id
        self._client.log_batch(run_id, params=[Param(_safe(name), str(value)) for name, value in run.params.items()])
        return run_id

    def log(self, handle: str, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        if run := self._kept(handle):
            reached = {metric.key: metric.step for metric in run.data.to_proto().metrics}
            metrics = [
                Metric(_safe(name), math.nan if value is None else value, int(row.at * 1000), row.step)
                for row in rows
                for name, value in row.curves.items()
                if row.step > reached.get(_safe(name), -1)
            ]
            self._client.log_batch(handle, metrics=metrics)

    def set_state(self, handle: str, state: str, outcome: str) -> None:
        if not self._kept(handle):
            return
        if state == "running":
            self._client.update_run(handle, status="RUNNING")
        else:
            self._client.set_tag(handle, "tunefleet.outcome", f"{state}: {outcome}")
            self._client.set_terminated(handle, _STATUS[state])

    def _kept(self, run_id: str) -> Any:
        """The MLflow run, or None if a user has deleted it in MLflow. A deleted run accepts no more data."""
        from mlflow.exceptions import MlflowException

        try:
            return None if (run := self._client.get_run(run_id)).info.lifecycle_stage == "deleted" else run
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise RunMissing from error
            raise


def _safe(name: str) -> str:
    """Sanitizes a name. MLflow refuses a whole batch if one name has odd characters or looks like an odd path."""
    parts = re.sub(r"[^\w./ :-]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
