"""`controller` and `worker` in the foreground, on a Redis of the user's, with a Hub and an MLflow of theirs."""

import json
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient

from support import cases, hub
from support.fleets import Fleet, wait_until, write_spec
from support.plain import assert_same
from tunefleet import FleetError
from tunefleet.fleet.local_control import redis_server


def end(process):
    process.terminate()
    assert process.wait(120) == 0


@pytest.fixture(scope="module")
def services(tmp_path_factory, fields, model):
    folder = tmp_path_factory.mktemp("services")
    (folder / "rows").mkdir()
    for split, rows in (("train", cases.TRAIN), ("test", cases.EVAL)):
        (folder / "rows" / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        redis_port, api_port = one.getsockname()[1], other.getsockname()[1]
    with ExitStack() as stack:
        fleet = Fleet(
            folder / "home",
            fields,
            TUNEFLEET_REDIS_URL=f"redis://127.0.0.1:{redis_port}/3",
            TUNEFLEET_URL=f"http://127.0.0.1:{api_port}",
            TUNEFLEET_TOKEN="theirs",
            MLFLOW_TRACKING_URI=f"sqlite:///{folder}/theirs.db",
            HF_ENDPOINT=stack.enter_context(hub.serving({"team/tiny": Path(model), "team/rows": folder / "rows"})),
            HF_HOME=str(folder / "hf"),
            NO_PROXY="127.0.0.1",
        )
        stack.callback(fleet.close)
        MlflowClient(fleet.env["MLFLOW_TRACKING_URI"])
        command = [redis_server(), "--bind", "127.0.0.1", "--port", str(redis_port), "--save", ""]
        stack.callback(end, subprocess.Popen(command, cwd=folder))
        stack.callback(end, fleet.spawn("controller", "--port", api_port, stdout=None, stderr=None))
        wait_until(lambda: is_up(fleet))
        worker = fleet.spawn(
            "worker", "--workers", 1, stdout=None, stderr=None, env=fleet.env | {"HF_TOKEN": hub.TOKEN}
        )
        stack.callback(end, worker)
        fleet.wait_for_workers()
        yield fleet


def is_up(fleet):
    try:
        return fleet.status()
    except FleetError:
        return False


def test_a_private_hub_model_and_data_set_train_with_the_workers_token(services, spec, expected):
    data = {"train": {"hub": "team/rows"}, "eval": {"hub": "team/rows", "split": "test"}}
    sweep = services.train(spec | {"model": "team/tiny", "data": data, "trackers": "mlflow"})
    (run,) = sweep["runs"]
    assert run["error"] is None
    assert_same(run["model"], run["history"], expected(spec))
    resolved = json.loads(Path(run["model"], "tunefleet.json").read_text())
    assert resolved["model"]["revision"] == resolved["data"]["train"]["revision"] == hub.COMMIT

    mlflow = MlflowClient(services.env["MLFLOW_TRACKING_URI"])
    experiment = wait_until(lambda: mlflow.get_experiment_by_name(sweep["name"])).experiment_id
    (tracked,) = wait_until(lambda: mlflow.search_runs([experiment], "status = 'FINISHED'"))
    assert tracked.data.metrics["eval_loss"] == run["metrics"]["eval_loss"]
    assert not (services.home / "mlflow" / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=team/tinny", "the model 'team/tinny' cannot be had from the Hugging Face Hub"),
        ("data.train={hub: team/cows}", "the dataset 'team/cows' cannot be had"),
        ("data.train={hub: team/rows, split: dev}", 'Unknown split "dev"'),
        (
            "data={train: {hub: team/rows}, eval: null, columns: {prompt: q}}",
            "names the column 'q', which is not there",
        ),
    ],
)
def test_what_the_hub_lacks_is_bad_input(services, spec, tmp_path, override, message):
    del spec["data"]["eval"]
    spec["data"]["train"] = {"hub": "team/rows"}
    assert message in services.cli("run", write_spec(tmp_path, spec), "--set", override, expect=2).stderr
