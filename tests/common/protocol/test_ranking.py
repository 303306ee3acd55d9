"""Configurations are ranked by the mean of their seeds, and the notices say what that mean leaves out."""

import pytest

from tunefleet_common.protocol.views import RunView, SweepView


def run(id, configuration, score, state="completed", **more):
    absent = dict.fromkeys(["baseline", "seconds_left", "worker", "reason", "error"])
    usual = {"params": {}, "step": 8, "total_steps": 8, "metrics": {}, "curve": [], "retries": 0, "bad_input": False}
    usual |= {"model": "somewhere", "models": {}, "saving": False, "scores": {"eval_loss": score}}
    return RunView(id=id, configuration=configuration, score=score, state=state, **absent | usual | more)


def ranked(*runs, **objective):
    settings = {"id": "s", "name": "s", "state": "finished", "owner": "o", "warnings": [], "trials_left": 0}
    sweep = SweepView(**settings, objective={"eval_loss": "min"} | objective, runs=list(runs))
    sweep.mark_leaders()
    return sweep


def test_the_best_is_the_best_seed_of_the_best_mean():
    sweep = ranked(run(1, 1, 0.0), run(2, 1, 8.0), run(3, 3, 4.0), run(4, 3, 2.0))
    assert (sweep.best, sweep.leader, sweep.notices) == (4, 4, [])
    assert [(each.id, each.rank, each.mean) for each in sweep.ranking()] == [(4, 1, 3), (3, 2, 3), (1, 3, 4), (2, 4, 4)]
    assert (sweep.run(3).spread, sweep.run(3).seeds) == (pytest.approx(2**0.5), 2)


@pytest.mark.parametrize("state", ["diverged", "completed"])
def test_a_seed_without_a_finite_score_leaves_its_configuration_no_mean(state):
    sweep = ranked(run(1, 1, 0.0), run(2, 1, 0.0 if state == "diverged" else None, state), run(3, 3, 9.0))
    assert (sweep.best, sweep.leader, sweep.run(1).mean, sweep.run(1).spread) == (3, 3, None, None)


def test_a_best_run_whose_other_seed_diverged_says_so():
    sweep = ranked(run(1, 1, None, "diverged"), run(2, 1, 1.0))
    assert sweep.notices == ["Run 2 is named best, but run 1, which differs only in its seed, has diverged."]


@pytest.mark.parametrize("state", ["stopped", "failed", "pruned"])
def test_a_seed_that_has_not_completed_stays_out_of_the_mean_and_a_notice_counts_the_rest(state):
    sweep = ranked(run(1, 1, 0.0, state, step=2), run(2, 1, 2.0), run(3, 3, 3.0), run(4, 3, 4.0))
    assert (sweep.best, sweep.leader, sweep.run(2).mean, sweep.run(2).seeds) == (2, 2, 2, 1)
    (notice,) = sweep.notices
    assert notice.startswith("Run 2 is named best on 1 seed, which may be luck. The best configuration with 2 seeds")
    assert "that of run 3, with a mean of 3.5" in notice


def test_the_leader_goes_by_the_mean_too():
    pruned = [run(3, 3, 1.0, "pruned", step=2), run(4, 3, 2.0, "pruned", step=2)]
    sweep = ranked(run(1, 1, 0.0), run(2, 1, 4.0), *pruned)
    assert (sweep.best, sweep.leader) == (1, 3)
    assert sweep.notices[0].startswith("Run 3 leads with a mean eval_loss of 1.5, but is pruned at step 2 of 8.")


def test_the_pareto_front_is_of_the_means():
    points = [(1, 0, 0), (1, 8, 8), (3, 3, 3), (3, 3, 3), (5, 9, 1), (5, 9, 1)]
    runs = [
        run(id, configuration, loss, scores={"eval_loss": loss, "tokens": tokens})
        for id, (configuration, loss, tokens) in enumerate(points, 1)
    ]
    assert [each.id for each in ranked(*runs, tokens="min").runs if each.pareto] == [3, 4, 5, 6]


def test_without_seeds_no_run_has_a_mean():
    (only,) = ranked(run(1, None, 1.0)).runs
    assert (only.configuration, only.mean, only.spread, only.seeds) == (None, None, None, None)


@pytest.mark.parametrize(
    ("score", "more", "is_told"),
    [(1.1, {}, True), (1.01, {}, False), (1.1, {"baseline": 3.0}, False), (1.1, {"selected_step": 6}, False)],
)
def test_a_notice_names_an_earlier_step_only_if_it_was_clearly_better(score, more, is_told):
    notices = ranked(run(1, None, score, best_evaluation=(4, 1.0), **more)).notices
    assert [notice.partition(",")[0] for notice in notices] == ["Run 1 was better at step 4"] * is_told
