"""What happens between the processes of a running fleet."""

import pytest
import torch
from filelock import FileLock
from mlflow import MlflowClient

from support import cases, tiny
from support.fleets import wait_until
from support.plain import assert_same
from tunefleet import choice


def test_runs_take_turns_on_one_worker(shared_fleet, spec):
    spec["args"]["seed"] = choice(1, 2, 3)
    runs = shared_fleet(1).train(spec | {"chunks": 3})["runs"]
    turns = sorted((chunk["first_step_at"], run["id"], chunk["to_step"]) for run in runs for chunk in run["chunks"])
    assert [turn[1:] for turn in turns] == [(run, step) for step in (4, 8, 12) for run in (1, 2, 3)]
    for run in runs:
        assert [row["step"] for row in run["history"] if "eval_loss" in row] == [0, 4, 8, 12]
    assert all(chunk["first_step_at"] < chunk["last_step_at"] for run in runs for chunk in run["chunks"])


def test_a_run_moves_between_workers_through_shared_memory(fleet, spec, expected):
    spec["args"]["num_train_epochs"] = 6
    sweep = fleet.submit(spec | {"chunks": 12, "configs": [{"args": {"seed": seed}} for seed in (1, 2, 3)]})
    checkpoints = fleet.home / "store" / "sweeps" / fleet.sweep(sweep.name)["id"]
    wait_until(fleet.snapshots)
    runs = fleet.sweep(sweep.wait().name)["runs"]
    moved = [run for run in runs if len({chunk["worker"] for chunk in run["chunks"]}) == 2]
    assert moved
    assert len({worker["pid"] for worker in fleet.status()["workers"]}) == 2
    for run in moved:
        alone = spec | {"args": spec["args"] | {"seed": run["params"]["args.seed"]}}
        assert_same(run["model"], run["history"], expected(alone))
    wait_until(lambda: fleet.snapshots() == [])
    # The store got each run's last state and no other, so the moves did not go through it.
    assert [path.stem.rpartition("-")[2] for path in checkpoints.glob("runs/*/checkpoints/*")] == ["step36"] * 3


def test_lora_runs_share_one_base_and_data_is_tokenized_once(shared_fleet, spec, tmp_path):
    spec |= {"model": tiny.make_model(tmp_path, seed=1), "data": {"train": tiny.rows(9, seed=5)}}
    spec["lora"] = cases.LORA | {"r": choice(2, 4, 8)}
    log = shared_fleet(1).submit(spec).wait().logs()
    assert (log.count("Loading weights"), log.count("Tokenizing train dataset")) == (1, 1)


def test_workers_share_the_tokenized_data(fleet, spec):
    spec["data"] = {"train": tiny.rows(9, seed=6)}
    spec["args"]["seed"] = choice(1, 2)
    sweep = fleet.submit(spec).wait()
    assert len({chunk["worker"] for run in fleet.sweep(sweep.name)["runs"] for chunk in run["chunks"]}) == 2
    assert sweep.logs().count("Tokenizing train dataset") == 1


def test_without_eval_data_runs_rank_by_their_last_chunks_mean_loss(fleet, spec, expected):
    del spec["data"]["eval"]
    losses = [values["loss"] for values in expected(spec).logs.values()]
    spec["args"]["logging_steps"] = 100
    sweep = fleet.train(spec | {"chunks": 3})
    assert sweep["objective"] == {"loss": "min"}
    assert sweep["runs"][0]["score"] == pytest.approx(sum(losses[8:]) / 4)


def test_the_objective_decides_the_ranking(fleet, spec):
    spec["args"]["learning_rate"] = choice(1e-2, 1e-5)
    assert fleet.train(spec | {"name": "lowest"})["best"] == 1
    assert fleet.train(spec | {"name": "highest", "objective": {"eval_loss": "max"}})["best"] == 2


def test_mlflow_gets_each_run_with_its_parameters_and_curves(fleet, spec):
    spec["args"]["learning_rate"] = choice(1e-2, 1e-3)
    del spec["trackers"]
    sweep = fleet.train(spec)
    wait_until((fleet.home / "mlflow" / "mlflow.db").exists)
    with FileLock(fleet.home / "mlflow" / "schema.lock"):
        mlflow = MlflowClient(f"sqlite:///{fleet.home}/mlflow/mlflow.db")
    experiment = wait_until(lambda: mlflow.get_experiment_by_name(sweep["name"])).experiment_id
    wait_until(lambda: len(mlflow.search_runs([experiment], "status = 'FINISHED'")) == 2)
    tracked = mlflow.search_runs([experiment], order_by=["run_name"])
    assert [each.info.run_name for each in tracked] == ["1 learning_rate=0.01", "2 learning_rate=0.001"]
    for each, run in zip(tracked, sweep["runs"], strict=True):
        assert each.data.params["args.learning_rate"] == str(run["params"]["args.learning_rate"])
        assert each.data.params["lora.r"] == "4"
        for metric in ("loss", "eval_loss"):
            curve = sorted((point.step, point.value) for point in mlflow.get_metric_history(each.info.run_id, metric))
            assert curve == [(row["step"], row[metric]) for row in run["history"] if metric in row]
        for name in ("tokens_per_second", "tflops_per_second", "peak_memory"):
            assert each.data.metrics[f"throughput/{name}"] > 0
        assert each.data.metrics["throughput/seconds_left"] == 0


def test_only_its_owner_can_read_the_token(fleet):
    assert (fleet.home / "token").stat().st_mode & 0o777 == 0o600


def test_warnings_from_the_workers_reach_the_user(fleet, spec):
    spec["args"]["max_length"] = 8
    warnings = fleet.train(spec)["warnings"]
    assert any("Set data.chat to true" in warning for warning in warnings)
    tokenizer = tiny.make_tokenizer()
    lost = sum(len(tokenizer(row["prompt"]).input_ids) >= 8 for row in cases.TRAIN)
    assert any(f"leaves {lost} of the 22 train rows with nothing to learn from" in warning for warning in warnings)


def test_a_run_says_which_torch_and_device_have_trained_it(fleet, spec):
    (run,) = fleet.train(spec)["runs"]
    assert run["platforms"] == [{"torch": torch.__version__, "device": "CPU"}]
