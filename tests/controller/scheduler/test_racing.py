"""With `trainer: none`, a run is dropped once it has clearly lost, and only then."""

import numpy
import pytest

from support.races import Race, right_answers
from tunefleet_common.protocol.messages import ChunkFailed
from tunefleet_controller.scheduler.events import Resume, Stop


def scores(*accuracies, seed=0):
    return right_answers(accuracies, 400, numpy.random.default_rng(seed))


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_clear_loser_is_dropped_at_its_first_look_and_close_runs_answer_all_prompts(workers):
    race = Race(scores(0.1, 0.8, 0.79), workers)
    (state, step), *others = race.finish()
    assert (state, others) == ("pruned", [("completed", 400)] * 2)
    assert step == 50 or (workers > 1 and step == 100)  # It may have begun its next chunk.
    assert race.runs[0].reason.startswith("on 50 prompts it trailed run")
    assert not any(run.needs_model for run in race.runs)


def test_one_of_equal_runs_is_hardly_ever_dropped():
    outcomes = [Race(scores(0.5, 0.5, 0.5, seed=seed)).finish() for seed in range(100)]
    assert sum(state == "pruned" for each in outcomes for state, _ in each) <= 0.025 * 300


def test_a_dropped_run_that_is_resumed_answers_the_rest():
    race = Race(scores(0.1, 0.8), workers=1)
    assert race.finish()[0] == ("pruned", 50)
    race.apply(Resume("s", [1]))
    assert race.finish() == [("completed", 400)] * 2


def test_no_run_is_dropped_for_a_baseline_or_a_stopped_run():
    assert Race(scores(0.9, 0.1), is_baseline=True).finish() == [("completed", 400)] * 2
    race = Race(scores(0.9, 0.1), workers=1)
    race.answer(race.tasks.pop())
    race.apply(Stop("s", [1]))
    assert race.finish() == [("stopped", 50), ("completed", 400)]


def test_a_crash_costs_no_answer_that_was_reported():
    race = Race(scores(0.5), workers=1)
    for chunk in range(1, 9):
        race.answer(task := race.tasks.pop(), is_done=False)
        race.apply(ChunkFailed(lease=task.lease, cause="device", message=""))
        assert (race.runs[0].step, race.runs[0].progress.predictions) == (50 * chunk, task.lease)
    assert race.finish() == [("completed", 400)]
