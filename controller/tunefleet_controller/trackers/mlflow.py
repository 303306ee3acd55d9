"""MLflow: an experiment per sweep, and in it one MLflow run per run."""

import json
import math
import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunefleet_common.messages import RunKey
from tunefleet_common.results import RunView, SweepView
from tunefleet_controller.loop import Controller

_CURSORS = "tunefleet:mlflow"
_RUN_TAG = "tunefleet.run"
_STATUS = {
    **dict.fromkeys(("waiting", "running"), "RUNNING"),
    **dict.fromkeys(("stopped", "pruned"), "KILLED"),
    **dict.fromkeys(("diverged", "failed"), "FAILED"),
    "completed": "FINISHED",
}


def embedded_uri(home: Path) -> str:
    return f"sqlite:///{home / 'mlflow' / 'mlflow.db'}"


def open_client(home: Path) -> Any:
    """A client for MLFLOW_TRACKING_URI or the embedded database, which it creates. This takes seconds."""
    # By default one call to a server that is down blocks for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    with FileLock(home / "mlflow" / "schema.lock"):  # Two processes must not create the tables at once.
        return MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri(home))


@dataclass
class _Cursor:
    """How much of a run MLflow has."""

    run_id: str
    step: int = -1
    status: str = "RUNNING"


class MlflowTracker:
    def __init__(self, controller: Controller, redis: Any, home: Path) -> None:
        self._controller, self._redis, self._home = controller, redis, home

    @cached_property
    def _client(self) -> Any:
        return open_client(self._home)

    def __call__(self, sweep: SweepView, changed: set[int]) -> None:
        for run in sweep.runs:
            if run.id in changed and (run.total_steps or run.error):
                self._update(sweep, run)
        for deleted in changed - {run.id for run in sweep.runs}:  # Its curves stay, for MLflow's users to delete.
            if stored := self._redis.hget(_CURSORS, key := str(RunKey(sweep.id, deleted))):
                if (cursor := _Cursor(**json.loads(stored))).status == "RUNNING":
                    self._client.set_terminated(cursor.run_id, "KILLED")
                self._redis.hdel(_CURSORS, key)

    def _update(self, sweep: SweepView, run: RunView) -> None:
        key = RunKey(sweep.id, run.id)
        stored = self._redis.hget(_CURSORS, str(key))
        cursor = _Cursor(**json.loads(stored)) if stored else _Cursor(self._start(sweep, run))
        rows = self._controller.registry.rows(key, after=cursor.step)
        if stored and not rows and cursor.status == _STATUS[run.state]:
            return
        if self._client.get_run(cursor.run_id).info.lifecycle_stage != "deleted":
            from mlflow.entities import Metric

            # MLflow ignores a row that it has, so a repeat after a crash adds nothing: the times are the same.
            metrics = [
                Metric(_safe(name), math.nan if value is None else value, int(row.at * 1000), row.step)
                for row in rows
                for name, value in row.values.items()
            ]
            self._client.log_batch(cursor.run_id, metrics=metrics)
            if cursor.status != _STATUS[run.state]:
                self._set_status(cursor.run_id, run)
        cursor.step, cursor.status = rows[-1].step if rows else cursor.step, _STATUS[run.state]
        self._redis.hset(_CURSORS, str(key), json.dumps(asdict(cursor)))

    def _set_status(self, run_id: str, run: RunView) -> None:
        if _STATUS[run.state] == "RUNNING":
            self._client.update_run(run_id, status="RUNNING")
            return
        self._client.set_tag(
            run_id, "tunefleet.outcome", f"{run.state}: {run.error or run.reason or run.model or 'on request'}"
        )
        self._client.set_terminated(run_id, _STATUS[run.state])

    def _start(self, sweep: SweepView, run: RunView) -> str:
        """The id of the run's MLflow run, which is created unless a try before a crash did that."""
        from mlflow.entities import Param

        key, experiment = RunKey(sweep.id, run.id), self._experiment(sweep.name)
        found = self._client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{key}'")
        tags = {_RUN_TAG: str(key), "mlflow.user": sweep.owner} | (
            {"tunefleet.parent": str(run.parent)} if run.parent else {}
        )
        name = f"{run.id} {run.label}".strip()[:200]
        run_id = (found[0] if found else self._client.create_run(experiment, tags=tags, run_name=name)).info.run_id
        params = [
            Param(_safe(name), str(value))
            for name, value in self._controller.definitions.runs[key].config.flat().items()
        ]
        self._client.log_batch(run_id, params=params)
        return run_id

    def _experiment(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":  # MLflow keeps the name of a deleted experiment taken.
                self._client.restore_experiment(experiment.experiment_id)
            return experiment.experiment_id
        embedded = not os.environ.get("MLFLOW_TRACKING_URI")
        return self._client.create_experiment(name, (self._home / "mlflow/artifacts").as_uri() if embedded else None)


def _safe(name: str) -> str:
    """MLflow refuses a whole batch for one name that has other characters, or that looks like an odd path."""
    parts = re.sub(r"[^\w./ :-]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
