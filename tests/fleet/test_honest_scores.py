"""A run that has a model shows that model's score, and whoever is told of the best run is told of the leader."""

import random
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from support import cases, faults
from support.fleets import wait_until
from support.gates import at_each_step, gated, wait_at
from support.scoring import plain_evaluation
from tunefleet import InputError, choice


def stop_at_gate(fleet, sweep, gate, run=1):
    wait_at(gate)
    stopping = fleet.spawn("stop", sweep.name, run)
    wait_until(lambda: sweep.runs[run].state == "stopped")
    gate.unlink()
    stopping.communicate()


def test_a_run_that_is_stopped_between_evaluations_is_scored_where_it_stands(fleet, spec, tmp_path):
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=8) | {"chunks": 2})
    stop_at_gate(fleet, sweep, tmp_path / "gate")
    (run,) = fleet.sweep(sweep.wait().name)["runs"]
    assert (run["step"], run["evaluated_step"]) == (8, 8)
    assert run["score"] == plain_evaluation(run["model"], spec)["eval_loss"]
    assert (run["history"][8]["eval_loss"], run["history"][8]["loss"]) == (run["score"], run["metrics"]["loss"])


def test_a_model_that_was_never_scored_is_shown_without_a_score(fleet, spec):
    def fail(args, step):
        assert step < 5

    cadence = {"evaluate": {"steps": 3}, "model": {"chunks": 1}}
    (run,) = fleet.train(spec | {"trainer_kwargs": at_each_step(fail), "chunks": 3, "cadence": cadence})["runs"]
    assert (run["state"], run["step"], run["evaluated_step"]) == ("failed", 4, 3)
    assert (bool(run["model"]), run["score"], run["metrics"]["eval_loss"]) == (True, None, None)


def test_a_diverged_run_shows_no_loss_of_zero_and_no_model(fleet, spec):
    spec |= cases.case(lora=None, learning_rate=1e30) | {"cadence": {"model": {"steps": 1}}, "chunks": 12}
    (run,) = fleet.train(spec)["runs"]
    assert (run["state"], run["model"], run["metrics"]["loss"]) == ("diverged", None, None)
    assert 0 not in [*run["curve"], *(row.get("loss") for row in run["history"])]


@pytest.mark.parametrize("lora", [cases.LORA, None], ids=["lora", "full"])
def test_evaluate_scores_the_stored_model_and_needs_no_checkpoint(fleet, spec, lora):
    spec |= {"lora": lora, "args": spec["args"] | {"learning_rate": choice(1e-2, 1e-4)}, "chunks": 1}
    sweep = fleet.submit(spec).wait()
    first, second = (run["model"] for run in fleet.sweep(sweep.name)["runs"])
    shutil.copytree(second, first, dirs_exist_ok=True)
    (score,) = sweep.evaluate(cases.TRAIN, runs=[sweep.runs[1]])["eval_loss"]
    assert score == plain_evaluation(second, spec, cases.TRAIN)["eval_loss"]


def test_the_leader_is_named_wherever_the_best_is(fleet, spec, tmp_path, capsys):
    spec |= {"lora": None, "chunks": 1, "configs": [{"args": {"max_steps": 1, "learning_rate": 1e-6}}, {}]}
    sweep = fleet.submit(gated(spec, tmp_path / "gate", step=10))
    stop_at_gate(fleet, sweep, tmp_path / "gate", run=2)
    result = fleet.sweep(sweep.wait().name)
    assert (result["best"], result["leader"], sweep.best().id) == (1, 2, 1)
    exported = fleet.cli("export", sweep.name, "--to", tmp_path / "best").stderr
    for told in (capsys.readouterr().err, exported, fleet.cli("status", sweep.name).stdout, sweep._repr_html_()):
        assert "Run 2 leads with eval_loss" in told
    sweep.evaluate(cases.EVAL)
    assert "run 2 leads, but is left out" in capsys.readouterr().err


def test_a_best_model_that_is_worse_than_its_start_or_than_an_earlier_step_says_so(fleet, spec, tmp_path):
    sweep = fleet.train(spec | {"objective": {"eval_loss": "max"}, "chunks": 3})
    assert "worse than the one that it started from" in fleet.cli("status", sweep["name"]).stdout
    warned = fleet.cli("export", sweep["name"], "--step", "best", "--to", tmp_path / "best").stderr
    assert ("run 1 was best at step 4" in warned, "This is the model of step 12" in warned) == (True, True)
    by_id = fleet.cli("export", sweep["name"], "1", "--step", "best", "--to", tmp_path / "by id").stderr
    assert "this model is worse than the one that run 1 started from" in by_id


class Meddler:
    """Steers a sweep's runs and breaks its fleet, at random."""

    def __init__(self, fleet, sweep, seed):
        self.fleet, self.sweep, self.chance = fleet, sweep, random.Random(seed)

    def any_run(self):
        return self.chance.choice(list(self.sweep.runs.values()))

    def stop(self):
        self.any_run().stop()

    def resume(self):
        self.any_run().resume()

    def clone(self):
        with suppress(InputError):  # The run may have no weights yet, or no steps left.
            self.any_run().clone({"args.weight_decay": 0.1}, start=self.chance.choice(["weights", "state"]))

    def kill_a_process(self):
        with suppress(psutil.NoSuchProcess):
            faults.child_killed(self.fleet, None)

    def lose_the_snapshots(self):
        with suppress(psutil.NoSuchProcess):
            faults.snapshots_damaged(self.fleet, None)

    def stop_all_and_lose_the_snapshots(self):
        stopping = self.fleet.spawn("stop", self.sweep.name)
        wait_until(lambda: stopping.poll() is not None or self.fleet.sweep(self.sweep.name, False)["runs"][0]["saving"])
        self.lose_the_snapshots()
        stopping.communicate()

    def meddle(self):
        actions = [self.stop, self.stop, self.resume, self.clone, self.clone, self.kill_a_process]
        for action in self.chance.sample([*actions, self.lose_the_snapshots], len(actions) + 1):
            time.sleep(self.chance.uniform(0, 0.7))  # Any moment will do.
            action()
        self.chance.choice([self.sweep.stop, self.stop_all_and_lose_the_snapshots])()


@pytest.fixture(scope="module")
def faulty_fleet(tmp_path_factory, fields):
    fleet = faults.FaultyFleet(tmp_path_factory.mktemp("home"), fields)
    yield fleet.start()
    fleet.close()


@pytest.mark.parametrize(("trainer", "seed"), [("sft", 1), ("dpo", 2), ("sft", 3)])
def test_after_any_steering_and_faults_each_model_has_the_score_that_is_shown(faulty_fleet, spec, trainer, seed):
    case = {"sft": cases.case, "dpo": cases.dpo_case}[trainer](choice(cases.LORA, None), max_steps=choice(30, 2000))
    cadence = {"evaluate": {"steps": 17}, "checkpoint": {"steps": 11}, "model": {"steps": 22}}
    spec |= case | {"trainer": trainer, "chunks": 20, "cadence": cadence, "objective": {"eval_loss": "min"}}
    sweep = faulty_fleet.submit(spec)
    wait_until(lambda: all(run.step for run in sweep.runs.values()), pause=0.2)
    Meddler(faulty_fleet, sweep, seed).meddle()

    def settled():
        sweep.wait(timeout=120)
        wait_until(lambda: not faulty_fleet.snapshots())
        return (result := faulty_fleet.sweep(sweep.name))["state"] in ("stopped", "finished") and result

    with_models = [run for run in wait_until(settled)["runs"] if run["model"]]
    assert any(run["state"] == "stopped" for run in with_models)
    for run in with_models:
        assert run["score"] == plain_evaluation(run["model"], spec)["eval_loss"], run
