"""A worker that asks for its next task while it is still taking a chunk's last step."""

import pytest

from support.replays import config
from support.simulation import Simulation
from tunefleet_common.protocol import messages as m
from tunefleet_controller.dispatcher import _may_report_early
from tunefleet_controller.scheduler import events as e


def in_last_step(runs=2):
    """Returns the simulation, and the lease and the run of the chunk that is in its last step."""
    simulation = Simulation().join("a0").submit("sweep", [8] * runs)
    task = simulation.tasks["a0"]
    simulation.start("a0")
    simulation.apply(m.Progress(lease=task.lease, step=1, total_steps=8))
    holdings = simulation.holdings["a0"] = m.Holdings(live=[(task.run, "state-2")])
    simulation.apply(m.StepsDone(lease=task.lease, step=2, state_id="state-2", holdings=holdings, is_early=True))
    return simulation, task.lease, simulation.fleet.run(task.run)


@pytest.mark.parametrize(("runs", "next_run"), [(2, 2), (1, 1)])
def test_the_next_task_is_sent_at_once_and_the_last_step_is_still_recorded(runs, next_run):
    simulation, lease, run = in_last_step(runs)
    assert simulation.tasks["a0"].run.run == next_run
    simulation.restart()
    run = simulation.fleet.run(run.key)
    simulation.start("a0")
    rows = [m.Row(step=2, at=0, values={"eval_loss": 1.5})]
    assert e.RecordRows(run.key, rows) in simulation.apply(m.Progress(lease=lease, step=2, total_steps=8, rows=rows))
    state = m.Saved(id="state-2", step=2, host="a", location="state-2", bytes=1, checksum="")
    simulation.apply(m.ChunkDone(lease=lease, state=state))
    assert (run.step, run.saved.logged.metrics, run.failures.retries) == (2, {"eval_loss": 1.5}, 0)
    simulation.assert_every_change_is_stored()


@pytest.mark.parametrize(("cause", "state"), [("diverged", "diverged"), ("exception", "failed")])
def test_a_failure_in_the_last_step_is_the_runs_own(cause, state):
    simulation, lease, run = in_last_step()
    simulation.apply(m.ChunkFailed(lease=lease, cause=cause, message="it broke"))
    assert (run.state, run.leased, run.failures.retries) == (state, False, 0)
    assert simulation.tasks["a0"].run.run == 2


def test_once_the_step_is_over_a_failure_is_only_that_of_the_write():
    simulation, lease, run = in_last_step()
    simulation.apply(m.StepsDone(lease=lease, step=2, state_id="state-2", holdings=m.Holdings()))
    simulation.apply(m.ChunkFailed(lease=lease, cause="exception", message="it broke"))
    assert (run.state, run.saves.must_write_alone) == ("waiting", True)


def test_a_crash_in_the_last_step_is_not_held_against_the_next_run():
    simulation, _, run = in_last_step()
    simulation.replace_child("a0")
    assert (run.saves.must_write_alone, run.failures.retries) == (True, 1)
    assert simulation.fleet.runs["sweep"][2].failures.retries == 0


@pytest.mark.parametrize(("select", "is_allowed"), [("last", True), ("best", False)])
def test_a_run_whose_next_task_needs_its_last_score_is_not_announced_early(select, is_allowed):
    simulation = Simulation().join("a0").submit("sweep", [8], select=select)
    task = simulation.tasks["a0"]
    assert _may_report_early(simulation.fleet, simulation.fleet.run(task.run), config(), task) == is_allowed
