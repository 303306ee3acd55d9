"""The record of a run's best model, through lost states, stops and later evaluations."""

import pytest

from support.simulation import Simulation
from tunefleet_common.protocol import messages as m
from tunefleet_controller.scheduler.events import Delete, RemoveFromStore, Resume, Stop


def started(later_loss):
    """Each chunk ends with an evaluation that gives `later_loss`."""
    sim = Simulation(loss=lambda run, step: later_loss).join("a0").submit("s", [8], chunks=2, select="best")
    return sim, sim.fleet.runs["s"][1]


def report_best(sim, step, loss):
    """Returns the locations that the scheduler then has removed."""
    sim.start("a0")
    rows = [m.Row(step=step, at=0, values={"eval_loss": loss})]
    files = {"best_model": f"model {step}", "predictions": f"rows {step}"}
    commands = sim.apply(m.Progress(lease=sim.tasks["a0"].lease, step=step, total_steps=8, rows=rows, **files))
    return {command.location for command in commands if isinstance(command, RemoveFromStore)}


def finish(sim):
    while sim.tasks:
        sim.finish_chunk("a0")


def test_only_the_best_and_the_last_model_are_kept():
    sim, run = started(later_loss=5)
    report_best(sim, 1, 3)
    assert report_best(sim, 2, 1) == {"model 1", "rows 1"}
    finish(sim)
    assert (run.model, run.ranked_score("eval_loss"), run.score("eval_loss")) == ("model 2", 1, 5)
    assert run.locations == {"model 2", "rows 2", "model of s/1"}
    sim.apply(Delete("s", [1]))
    assert run.locations == set()


def test_the_best_model_outlives_the_state_that_it_came_from():
    sim, run = started(later_loss=5)
    report_best(sim, 2, 1)
    sim.lose_redis()
    finish(sim.join("a0"))
    run = sim.fleet.runs["s"][1]
    assert (run.state, run.model, run.ranked_score("eval_loss")) == ("completed", "model 2", 1)


@pytest.mark.parametrize(("at_the_stop", "while_stopped"), [(0.5, ("model of s/1", 0.5)), (2, ("model 2", 1))])
def test_the_evaluation_that_a_stop_adds_counts_only_until_the_run_is_resumed(at_the_stop, while_stopped):
    sim, run = started(later_loss=at_the_stop)
    report_best(sim, 2, 1)
    sim.apply(Stop("s"))
    state = m.Saved(id="3", step=3, host="a", location="3", bytes=1, checksum="")
    sim.apply(m.ChunkDone(lease=sim.tasks["a0"].lease, state=state))
    finish(sim)
    assert (run.model, run.ranked_score("eval_loss")) == while_stopped
    sim.loss = lambda run, step: 5
    sim.apply(Resume("s"))
    finish(sim)
    assert (run.model, run.ranked_score("eval_loss")) == ("model 2", 1)


def test_a_run_that_diverges_later_has_no_model():
    sim, run = started(later_loss=5)
    report_best(sim, 2, 1)
    sim.fail("a0", "diverged")
    assert (run.model, run.selected) == (None, None)
