"""A state is given up only when it is surely gone, and a run that goes back says so and shows that step's values."""

import pytest

from support.fleets import wait_until
from support.gates import gated, wait_at
from support.plain import assert_same
from support.simulation import CHECKPOINT_SECONDS, LEASE_SECONDS, Simulation
from tunefleet_common.protocol.messages import HostAlive, SnapshotLost
from tunefleet_controller.scheduler.events import Stop
from tunefleet_controller.scheduler.failures import LEASES_UNTIL_LOST


def three_runs_with_snapshots():
    sim = Simulation().join("a0").submit("s", steps=[8, 8, 8], chunks=4)
    for _ in range(3):
        sim.finish_chunk("a0")
    return sim


def steps(sim):
    return [run.step for run in sim.fleet.runs["s"].values()]


@pytest.mark.parametrize("restarts", [False, True])
def test_snapshots_wait_for_a_silent_host_while_no_other_could_take_their_runs(restarts):
    sim = three_runs_with_snapshots()
    for _ in range(3):
        sim.pass_time(LEASE_SECONDS + 1, silent={"a0"})
        if restarts:
            sim.restart()
    sim.join("a0").join("b0")
    assert (steps(sim), sim.tasks["a0"].state.step, "b0" in sim.tasks) == ([2, 2, 2], 2, False)
    assert sim.fleet.sweeps["s"].warnings == []


def test_runs_leave_a_host_whose_only_worker_is_silent_through_their_checkpoints():
    sim = three_runs_with_snapshots().join("b0")
    for _ in range(4):
        sim.apply(HostAlive(host="a"))
        sim.pass_time(LEASE_SECONDS / 2, silent={"a0"})
    assert (list(sim.fleet.workers), sim.tasks) == (["b0"], {})
    sim.run_janitors()
    assert (steps(sim), sim.tasks["b0"].state.step) == ([2, 2, 2], 2)


def test_a_silent_hosts_runs_lose_their_snapshots_only_as_another_host_takes_them():
    sim = three_runs_with_snapshots().join("b0")
    sim.pass_time(LEASE_SECONDS + 1, silent={"a0"})
    assert (steps(sim), sim.tasks["b0"].state) == ([0, 2, 2], None)
    assert sim.fleet.sweeps["s"].warnings == ["Run 1 has lost its state at step 2, and has gone back to step 0."]


def with_a_checkpoint_at_step_2():
    sim = Simulation(loss=lambda run, step: 1 / step).join("a0").submit("s", steps=[8], chunks=4)
    sim.finish_chunk("a0", spill=True)
    return sim, sim.fleet.runs["s"][1]


def test_a_missing_checkpoint_is_waited_for_and_then_given_up_with_a_warning():
    sim, run = with_a_checkpoint_at_step_2()
    began = sim.now
    while sim.tasks["a0"].state:
        assert (run.step, len(sim.store_files), sim.fleet.sweeps["s"].warnings) == (2, 1, [])
        sim.fail("a0", "missing")
        while not sim.tasks:
            sim.pass_time(1)
    assert LEASES_UNTIL_LOST * LEASE_SECONDS <= sim.now - began < CHECKPOINT_SECONDS
    assert (run.state, run.score("eval_loss")) == ("running", None)
    assert sim.fleet.sweeps["s"].warnings == ["Run 1 has lost its state at step 2, and has gone back to step 0."]


def test_a_stopped_run_that_falls_back_shows_the_score_of_that_step():
    sim, run = with_a_checkpoint_at_step_2()
    sim.apply(Stop("s", [1]))
    sim.finish_chunk("a0")
    sim.finish_chunk("a0")
    assert (run.step, run.score("eval_loss"), run.has_work) == (4, 1 / 4, False)
    sim.apply(SnapshotLost(run=run.key, id=run.saves.snapshot.id))
    assert (run.step, run.score("eval_loss"), run.progress.evaluated_step, sim.tasks["a0"].only_model) == (
        2,
        1 / 2,
        2,
        True,
    )


def test_a_checkpoint_that_is_missing_for_a_moment_is_gone_on_from(fleet, spec, expected, tmp_path):
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=5) | {"chunks": 1})
    wait_at(gate)
    stopping = fleet.spawn("stop", sweep.name)
    wait_until(lambda: sweep.runs[1].state == "stopped")
    gate.unlink()
    stopping.communicate()
    folder = fleet.home / "store" / "sweeps" / fleet.sweep(sweep.wait().name)["id"] / "runs" / "1" / "checkpoints"
    wait_until(lambda: list(folder.glob("*.safetensors")) and not fleet.snapshots())
    folder.rename(tmp_path / "away")
    sweep.resume()
    assert "The state at step 5 is gone from" in wait_until(lambda: fleet.sweep(sweep.name)["paused"])
    (tmp_path / "away").rename(folder)
    (run,) = fleet.sweep(sweep.wait().name)["runs"]
    assert [chunk["from_step"] for chunk in run["chunks"]] == [0, 5]
    assert_same(run["model"], run["history"], expected(spec))
