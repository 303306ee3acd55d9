"""Differences and ties on made-up rows, beside SciPy's tests and beside the truth."""

import numpy
import pytest
from scipy import stats

from support.judged_sweeps import predictions_of
from support.simulated_scores import Task, users_estimate
from tunefleet_common.protocol.predictions import Resampled
from tunefleet_common.statistics.differences import difference, differences_to
from tunefleet_common.statistics.pairs import PairedRows
from tunefleet_common.statistics.resampling import Prompts
from tunefleet_common.statistics.student import t_quantile

TASKS = {
    "few rows": Task(prompts=12),
    "rows that share prompts": Task(prompts=20, rows_per_prompt=5),
    "accuracies": Task(prompts=40, is_accuracy=True),
    "seeds": Task(prompts=20, seeds=4, seed_spread=1),
}


def estimate(values, rows_per_prompt=1):
    prompts = Prompts([f"prompt {row // rows_per_prompt}" for row in range(len(values))])
    return prompts.estimate("ratio", numpy.stack([values, numpy.ones(len(values))], axis=1))


def noise(seed, rows=100):
    """Its mean is exactly 0, and its standard deviation 1."""
    return stats.zscore(numpy.random.default_rng(seed).normal(size=rows), ddof=1)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_an_equal_configuration_is_seldom_left_out_and_a_real_lead_is_found(task):
    assert task.share_left_out(2, trials=150) <= 0.07
    assert task.share_left_out(64, trials=5) <= 0.07
    assert task.share_found(trials=150, evaluations=150) > 0.9


@pytest.mark.parametrize("rows", [6, 200, 5000])
def test_the_interval_of_a_mean_is_that_of_the_paired_t_test(rows):
    first = 10 * noise(1, rows)
    second = first + noise(2, rows) + 0.1
    expected = stats.ttest_rel(first, second).confidence_interval()
    found = difference(estimate(first), estimate(second))
    assert found.value == pytest.approx(-0.1)
    assert found.margin == pytest.approx((expected.high - expected.low) / 2, rel=0.08)


def test_repeating_each_prompts_row_does_not_narrow_the_interval():
    once = difference(estimate(noise(1)), estimate(noise(2)))
    often = difference(estimate(noise(1).repeat(9), 9), estimate(noise(2).repeat(9), 9))
    assert often.margin == pytest.approx(once.margin)


def test_rows_without_a_prompt_stand_alone():
    assert Prompts(["", "a", "", "a"]).of_row.tolist() == [0, 1, 2, 1]


def test_resampling_rows_gives_the_scores_that_resampling_sums_does():
    values, prompts = noise(1, 30), Prompts([f"prompt {row // 3}" for row in range(30)])
    means = numpy.array([values[rows].mean() for rows in prompts.halves()])
    from_sums = prompts.estimate("ratio", numpy.stack([values, numpy.ones(30)], axis=1), by_halves=True)
    assert prompts.deviations_of_halves(means, 0).tolist() == pytest.approx(from_sums.deviations.tolist(), abs=1e-6)


@pytest.mark.parametrize("combine", [numpy.mean, numpy.sum], ids=["a mean", "a total"])
@pytest.mark.parametrize("count", [2, 3, 5, 8, 31, 200, 1501])
def test_a_function_that_groups_rows_by_prompt_has_the_paired_t_tests_interval(count, combine):
    first, second = 5 + noise(1, count), 5.01 + noise(1, count) - noise(2, count) / 2
    low, high = stats.ttest_rel(first, second).confidence_interval()
    found = difference(*(users_estimate(values, combine, rows_per_prompt=2) for values in (first, second)))
    assert found.margin == pytest.approx((high - low) / 2 * combine(numpy.ones(count)), rel=0.08)


def test_a_users_metric_on_one_prompt_has_no_interval():
    assert difference(users_estimate(numpy.ones(1)), users_estimate(numpy.zeros(1))).interval is None


def test_a_users_metric_is_paired_with_a_built_in_one_of_the_same_name():
    values = noise(1).tolist()
    builtin = predictions_of(values, metric="eval_own")
    halves = [numpy.mean(noise(1)[rows]) for rows in Prompts(builtin.prompts).halves()]
    stored = Resampled(scores={"eval_own": 0}, resamples={"eval_own": halves})
    users = predictions_of(values, statistics={}, resampled=stored)
    assert difference(*PairedRows(builtin, users).estimates("eval_own")).margin == pytest.approx(0, abs=1e-6)


def test_identical_runs_tie_exactly():
    found = difference(estimate(noise(1)), estimate(noise(1)))
    assert (found.is_tie, found.interval) == (True, (0, 0))


@pytest.mark.parametrize(("rows", "is_tie"), [(1, True), (3, True), (8, False)])
def test_winning_each_of_very_few_rows_is_no_win(rows, is_tie):
    found = difference(estimate(numpy.ones(rows)), estimate(numpy.zeros(rows)))
    assert (found.value, found.is_tie, found.interval is None) == (1, is_tie, rows == 1)


def test_close_rivals_widen_the_intervals_and_hopeless_ones_do_not():
    best, runner_up = [estimate(numpy.zeros(100))], [estimate(noise(1) - 0.25)]
    (alone,) = differences_to(best, [runner_up])
    among_hopeless = differences_to(best, [runner_up, *([estimate(noise(n) - 5)] for n in range(20))])[0]
    among_close = differences_to(best, [runner_up, *([estimate(noise(n) - 0.01)] for n in range(20))])[0]
    assert (alone.is_tie, among_hopeless, among_close.is_tie) == (False, alone, True)
    widening = stats.t.isf(0.025 / 21, 99) / stats.t.isf(0.025, 99)
    assert among_close.margin == pytest.approx(alone.margin * widening, rel=0.01)


def seeds(*scores):
    return [estimate(noise(1, 1000) + score) for score in scores]


def test_where_only_seeds_differ_the_interval_is_that_of_the_t_test_on_their_scores():
    first, second = (1.0, 1.2, 1.5), (1.4, 1.5, 1.9)
    (found,) = differences_to(seeds(*second), [seeds(*first)])
    assert found.interval == pytest.approx(tuple(stats.ttest_ind(first, second).confidence_interval()), abs=1e-3)


def test_an_erratic_configuration_widens_only_its_own_interval():
    steady = [seeds(score, score + 0.01, score + 0.02) for score in (1, 1.2, 1.4, 1.6)]
    *others, erratic = differences_to(steady[0], [*steady[1:], seeds(1, 2, 9)])
    assert [each.margin < 0.03 for each in others] == [True] * 3
    assert erratic.is_tie


def test_a_configuration_with_one_seed_borrows_the_spread_of_the_others():
    (found,) = differences_to(seeds(1.0, 1.2, 1.4), [seeds(1.5)])
    assert found.margin == pytest.approx(stats.t.isf(0.025, 2) * 0.2 * (1 / 3 + 1) ** 0.5, rel=1e-3)


@pytest.mark.parametrize("chance", [0.5, 0.975, 0.999])
def test_the_quantile_of_t_is_scipys(chance):
    for freedom in numpy.geomspace(0.5, 1e5, 30):
        assert t_quantile(freedom, chance) == pytest.approx(stats.t.ppf(chance, freedom), rel=1e-6, abs=1e-12)


def test_two_runs_get_the_interval_that_a_ranking_of_two_gives_them():
    first, second = estimate(noise(1, rows=7) + 1), estimate(noise(2, rows=7))
    (ranked,) = differences_to([second], [[first]])
    assert difference(first, second).interval == pytest.approx(ranked.interval, rel=1e-9)
