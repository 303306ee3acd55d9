"""One suite for every tracker: each is fed from a real controller's history, and what it stored is read back."""

import itertools
import json
import math
import struct
from pathlib import Path

import pytest
import wandb
from mlflow import MlflowClient
from mlflow.entities import ViewType
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from wandb.proto.wandb_internal_pb2 import Record

from support.servers import running_controller, submit_rows
from tunefleet_common.protocol import messages as m
from tunefleet_controller.follower import for_each
from tunefleet_controller.scheduler.events import Delete, Renamed, Resume, Stop
from tunefleet_controller.trackers import TRACKERS
from tunefleet_controller.trackers.feed import Feed
from tunefleet_controller.trackers.mlflow import embedded_uri, open_client

WORKER = m.WorkerInfo(id="w", name="w", host="h", device="CPU", session="s")


def read_mlflow(home, sweep):
    client = MlflowClient(embedded_uri(home))
    (run,) = client.search_runs([client.get_experiment_by_name(sweep["name"]).experiment_id])
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    curves = {name: sorted((point.step, point.value) for point in points) for name, points in history.items()}
    return float(run.data.params["args.learning_rate"]), curves, run.data.tags["tunefleet.outcome"]


def read_tensorboard(home, sweep):
    (file,) = (home / "tensorboard" / sweep["id"]).glob("*/*")
    events = EventAccumulator(str(file.parent), {"tensors": 0}, purge_orphaned_data=False).Reload()
    curves = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    start = parse_session_start_info_plugin_data(events.SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content)
    outcome = events.Tensors("state")[-1].tensor_proto.string_val[0].decode()
    return start.hparams["args.learning_rate"].number_value, curves, outcome


def wandb_records(path):
    """W&B's file is a LevelDB log behind 7 bytes of its own, and its library has no reader for Python."""
    data, at, record = path.read_bytes(), 7, b""
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def read_wandb(home, sweep):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    files = [list(wandb_records(path)) for path in home.glob("wandb/offline-run-*/*.wandb")]
    place = (sweep["name"], sweep["id"][-64:])
    (records,) = [each for each in files if any((one.run.run_group, one.run.job_type) == place for one in each)]
    config, curves, summary = {}, {}, {}
    for record in records:
        config |= values(record.run.config.update)
        summary |= values(record.summary.update)
        for name, value in (row := values(record.history.item)).items():
            if not name.startswith("_"):
                curves.setdefault(name, []).append((row["_step"], value))
    return config["args.learning_rate"], curves, summary["outcome"]


READERS = {"mlflow": read_mlflow, "tensorboard": read_tensorboard, "wandb": read_wandb}


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields):
    with pytest.MonkeyPatch.context() as patch, running_controller(tmp_path_factory.mktemp("api"), fields) as api:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(api.home)}.items():
            patch.setenv(f"WANDB_{name}", value)
        yield api
        wandb.teardown()


class Tracked:
    """A sweep of one run, for which the test plays the worker."""

    def __init__(self, api, model, tracker, name):
        self.api, self.name, self.clock = api, tracker, itertools.count(1_700_000_000)
        self.sweep = submit_rows(api, model, name, trackers=[tracker], args={"learning_rate": 0.25}).json()
        self.restart()

    def restart(self):
        self.tracker = TRACKERS[self.name](self.api.home)
        self.feed = Feed(self.name, self.tracker, self.api.controller, self.api.views, self.api.redis)

    def report(self, kind, **values):
        self.api.controller.apply([m.Heartbeat(worker=WORKER, pid=1)])
        with self.api.controller.reading() as fleet:
            self.api.controller.apply([kind(lease=fleet.workers["w"].lease.id, **values)])

    def train(self, steps, values=lambda step: {"loss": step / 4}):
        rows = [m.Row(step=step, at=next(self.clock), values=values(step)) for step in steps]
        self.report(m.Progress, step=steps[-1], total_steps=9999, rows=rows)
        self.feed(self.sweep["id"], {1})

    def end(self, kind=m.ChunkDone, **values):
        self.report(kind, **values or {"model": "somewhere"})
        self.feed(self.sweep["id"], {1})
        return READERS[self.name](Path(self.api.home), self.sweep)


@pytest.fixture(params=TRACKERS)
def run(api, model, request):
    return Tracked(api, model, request.param, request.node.name[5:])


@pytest.fixture(autouse=True)
def empty_fleet(api):
    """With a worker there, the controller would ask its host about the next sweep's model."""
    with api.controller.reading() as fleet:
        api.controller.apply([m.Left(worker=WORKER.id), *map(Delete, fleet.sweeps)])


def curve(steps):
    return {"loss": [(step, step / 4) for step in steps]}


def test_a_run_has_its_parameters_its_outcome_and_each_of_its_values(run):
    run.train(range(1), lambda _: {"eval_rewards/mean": 2})
    run.train(range(1, 701))
    run.train(range(701, 702), lambda _: {"grad_norm": None})
    rate, curves, outcome = run.end(m.ChunkFailed, cause="exception", message="it broke")
    ((step, not_finite),) = curves.pop("grad_norm")
    assert (rate, outcome, step, math.isnan(not_finite)) == (0.25, "failed: it broke", 701, True)
    assert curves == curve(range(1, 701)) | {"eval_rewards/mean": [(0, 2)]}


def test_throughput_has_curves_beside_the_logged_values(run):
    row = m.Row(step=1, at=next(run.clock), values={"loss": 0.25}, throughput={"tokens_per_second": 512})
    run.report(m.Progress, step=1, total_steps=9999, rows=[row])
    assert run.end()[1] == curve([1]) | {"throughput/tokens_per_second": [(1, 512)]}


def test_repeated_steps_a_stop_and_a_restart_leave_one_continuous_curve(run):
    run.train(range(1, 5))
    run.train(range(3, 7))
    run.api.controller.apply([Stop(run.sweep["id"])])
    assert run.end(model=None)[2].startswith("stopped")
    run.restart()
    run.api.controller.apply([Resume(run.sweep["id"])])
    run.train(range(5, 9))
    _, curves, outcome = run.end()
    assert (curves, outcome.startswith("completed")) == (curve(range(1, 9)), True)


def test_rows_that_arrived_before_a_failure_are_not_added_twice(run, monkeypatch):
    def log_and_fail(*arguments, log=run.tracker.log):
        log(*arguments)
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(run.tracker, "log", log_and_fail)
        run.train(range(1, 4))
    run.train(range(2, 6))
    assert run.end()[1] == curve(range(1, 6))


def test_steps_that_are_trained_again_after_redis_was_emptied_are_not_added_twice(run):
    run.train(range(1, 5))
    run.api.redis.delete(f"tunefleet:{run.name}")
    run.train(range(3, 7))
    assert run.end()[1] == curve(range(1, 7))


def test_a_new_sweep_is_kept_apart_from_a_deleted_one_of_its_name(run, api, model):
    run.train(range(1, 4))
    run.end()
    api.controller.apply([m.Left(worker=WORKER.id), Delete(run.sweep["id"])])
    namesake = Tracked(api, model, run.name, run.sweep["name"])
    namesake.train(range(1, 2))
    assert namesake.end()[1] == curve([1])


def mlflow_runs(api, name):
    """The runs in the experiment of that name, as tunefleet knows them."""
    client = MlflowClient(embedded_uri(api.home))
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], run_view_type=ViewType.ALL)
    return sorted(run.data.tags["tunefleet.run"] for run in runs)


def earlier_releases_experiment(api, name, sweep_id):
    """It has no tag that names its sweep, and holds the first two steps of run 1."""
    client = open_client(api.home)
    experiment = client.create_experiment(name, (api.home / "artifacts").as_uri())
    run = client.create_run(experiment, tags={"tunefleet.run": f"{sweep_id}/1"})
    for step, value in curve([1, 2])["loss"]:
        client.log_metric(run.info.run_id, "loss", value, step=step)
    return experiment


def test_mlflow_goes_on_with_an_earlier_releases_experiment(api, model):
    run = Tracked(api, model, "mlflow", "upgraded")
    earlier_releases_experiment(api, "upgraded", run.sweep["id"])
    run.train(range(3, 5))
    assert run.end()[1] == curve(range(1, 5))


@pytest.mark.parametrize("stage", ["active", "deleted"])
def test_an_earlier_releases_experiment_gives_its_name_to_a_new_sweep_and_keeps_its_runs(api, model, stage):
    client, old = open_client(api.home), earlier_releases_experiment(api, stage, f"{stage}-0ld")
    if stage == "deleted":
        client.delete_experiment(old)
    run = Tracked(api, model, "mlflow", stage)
    run.train(range(1, 2))
    assert mlflow_runs(api, stage) == [f"{run.sweep['id']}/1"]
    assert mlflow_runs(api, f"{stage}-0ld") == [f"{stage}-0ld/1"]
    assert client.get_experiment(old).lifecycle_stage == stage


def test_a_replaced_sweep_keeps_its_mlflow_experiment(api, model):
    old = Tracked(api, model, "mlflow", "replaced")
    old.train(range(1, 3))
    api.controller.apply([m.Left(worker=WORKER.id), Renamed(old.sweep["id"], "replaced.1"), Stop(old.sweep["id"])])
    new = Tracked(api, model, "mlflow", "replaced")
    new.train(range(1, 2))
    new.end()
    api.controller.apply([m.Left(worker=WORKER.id)])
    api.http.post("/sweeps/replaced.1/runs/1/clone", json={"set": {"args.seed": 1}}).raise_for_status()
    old.report(m.Progress, step=1, total_steps=9)
    old.feed(old.sweep["id"], {2})
    assert mlflow_runs(api, old.sweep["id"]) == [f"{old.sweep['id']}/1", f"{old.sweep['id']}/2"]
    assert mlflow_runs(api, "replaced") == [f"{new.sweep['id']}/1"]


def test_tensorboard_goes_on_after_a_record_that_a_crash_cut_short(api, model):
    run = Tracked(api, model, "tensorboard", "cut short")
    run.train(range(1, 4))
    (file,) = (api.home / "tensorboard" / run.sweep["id"]).glob("*/*")
    file.write_bytes(file.read_bytes() + file.read_bytes()[:20])
    run.restart()
    run.train(range(4, 6))
    assert run.end()[1] == curve(range(1, 6))


def test_a_run_that_a_tracker_refuses_keeps_no_other_waiting():
    fed = []
    with pytest.raises(ZeroDivisionError):
        for_each(range(3), lambda run: fed.append(run // run * run))
    assert fed == [1, 2]


def test_a_tracker_that_is_unknown_or_not_installed_is_refused(api, model, monkeypatch):
    assert "'mlflow', 'tensorboard' or 'wandb'" in submit_rows(api, model, "a", trackers="comet").json()["detail"]
    monkeypatch.setattr("tunefleet_controller.trackers.find_spec", lambda _: None)
    assert "its extra `wandb`" in submit_rows(api, model, "a", trackers="wandb").json()["detail"]
