"""Budgets of steps and of time in the real scheduler, on a simulated clock."""

import dataclasses
import random

import pytest

from support.replays import NAME, Replay, by_rate, rates
from tunefleet_common.protocol import messages as m
from tunefleet_common.spec.budgets import Budget
from tunefleet_common.spec.policies import Auto
from tunefleet_controller.scheduler import events as e


def within(budget, count=32, steps=64, **more):
    return Replay(rates(count), steps, by_rate(count), budget=budget, **more)


def seconds(count):
    return Budget(hours=count / 3600)


@pytest.mark.parametrize("steps", [64, 66, 90, 200, 500, 1500])
def test_a_budget_of_steps_is_kept_and_mostly_used_and_a_run_completes(steps):
    replay = within(Budget(steps=steps), workers=3).go()
    assert 0.8 * steps <= replay.steps_trained <= steps
    assert replay.completed() and replay.sweep.budget_warning is None


@pytest.mark.parametrize("seed", range(12))
def test_a_budget_of_time_is_kept_and_a_run_completes_whatever_the_speeds_and_the_workers(seed):
    chance = random.Random(seed)
    speeds, budget = [chance.uniform(1, 2) for _ in range(32)], chance.choice([170, 250, 600])
    workers, seeds = chance.choice([(1, []), (2, []), (8, []), (4, [1, 2])])
    replay = within(seconds(budget), workers=workers, seeds=seeds, step_seconds=speeds.__getitem__, jitter=0.2).go()
    assert 0.5 * budget < replay.now <= 1.05 * budget
    assert replay.completed() and replay.sweep.budget_warning is None


@pytest.mark.parametrize("budget", [Budget(steps=8 * 64), seconds(1000)])
def test_a_budget_that_has_room_for_all_trains_all_unless_auto_is_asked_for(budget):
    assert within(budget, 8).go().completed() == list(range(8))
    assert within(budget, 8, prune=Auto()).go().counts() == [8, 8, 4, 2, 1]


def test_first_looks_that_a_budget_cuts_short_are_spread_over_the_grid():
    replay = within(Budget(steps=128), 64).go()
    seen = [number for number, run in replay.runs.items() if run.step]
    assert len(seen) < 32 and min(seen) < 16 and max(seen) > 48
    unseen = next(run for run in replay.runs.values() if not run.step)
    assert (unseen.state, unseen.reason) == ("pruned", "the budget had no room for a first look at it")


def test_a_search_draws_no_more_than_the_budget_can_look_at():
    replay = within(Budget(steps=128), 64, concurrent=4, trials_left=60).go()
    assert len(replay.runs) == replay.counts()[0] < 20
    assert replay.sweep.trials_left == 0 and replay.completed()


def test_a_configuration_that_cannot_complete_in_time_makes_way_for_one_that_can():
    def step_seconds(index):
        return 10 if index > 1 else 1

    replay = Replay(rates(4), 64, lambda index, *_: -index, 4, step_seconds, budget=seconds(150)).go()
    assert 1 in replay.completed() and replay.now <= 150


def test_a_round_is_cut_short_when_the_fleet_slows_down():
    speed = [1]
    replay = within(seconds(400), step_seconds=lambda _: speed[0])
    replay.go(until=lambda: replay.now > 100)
    speed[0] = 3.5
    assert replay.go().completed() and replay.now <= 420


def test_time_counts_while_the_fleet_is_down():
    replay = within(seconds(600))
    replay.go(until=lambda: replay.now > 80)
    replay.now += 430
    replay.restart()
    assert len(replay.go().completed()) == 1 and replay.now <= 600


def test_once_the_time_is_up_the_furthest_run_gets_its_model_and_more_time_completes_it():
    replay = within(seconds(200))
    replay.go(until=lambda: replay.rounds and replay.rounds[-1].share == 1 / 2)
    replay.now += 1000
    replay.restart()
    steps = replay.steps_trained
    assert (replay.go().steps_trained, replay.completed()) == (steps, [])
    (furthest,) = replay.models_written
    assert replay.runs[furthest].step == max(run.step for run in replay.runs.values())
    assert replay.sweep.budget_warning.startswith("The budget's time ran out before any run had completed.")
    replay.apply(e.Resubmitted(NAME, replay.settings(dataclasses.replace(replay.sweep)), [], set()))
    assert replay.go().completed()


def test_a_time_in_which_no_run_fits_is_told_after_the_first_steps_and_goes_to_one_run():
    replay = within(seconds(40))
    replay.go(until=lambda: replay.sweep.budget_warning)
    assert replay.now == 2
    assert "completing one takes about 0:01:02, and 0:00:38 is left" in replay.sweep.budget_warning
    assert replay.go().now <= 42
    assert [run.step for run in replay.runs.values() if run.step] == [40]
    assert len(replay.models_written) == 1


def test_steps_in_which_no_run_fits_are_told_before_any_is_taken_and_until_there_are_more():
    replay = within(Budget(steps=40), workers=4).go()
    assert replay.steps_trained == 0
    assert replay.sweep.budget_warning.startswith(
        "Not even one run fits the budget: completing one takes 64 more steps"
    )
    replay.resubmit(NAME, budget=Budget(steps=100))
    assert replay.go().completed() and replay.sweep.budget_warning is None


@pytest.mark.parametrize("lengths", [[100, 1600], [1600, 100]])
def test_a_budget_of_steps_is_kept_when_the_runs_differ_in_length(lengths):
    replay = within(Budget(steps=500), steps=lengths * 16, workers=2).go()
    assert len(replay.rounds[0].going_on) == 2
    assert 400 < replay.steps_trained <= 500 and replay.completed()


def test_the_steps_that_a_diverged_leader_did_not_take_go_to_the_next():
    (best,) = within(Budget(steps=200)).go().completed()
    replay = within(Budget(steps=200))
    replay.diverges_at[best] = 33
    assert replay.go().completed() and replay.steps_trained <= 200


def test_a_smaller_budget_cuts_the_round_that_is_under_way():
    replay = within(Budget(steps=768), 12)
    replay.go(until=lambda: replay.steps_trained > 420)
    replay.resubmit(NAME, budget=Budget(steps=552))
    assert replay.go().completed() and replay.steps_trained <= 552


def test_a_larger_budget_with_room_for_just_one_more_run_completes_one_more():
    replay = within(Budget(steps=40), 12, steps=32).go()
    replay.resubmit(NAME, budget=Budget(steps=100))
    assert len(replay.go().completed()) > 1 and replay.steps_trained <= 100


def test_the_time_for_loading_the_model_is_not_expected_of_every_task():
    replay = within(seconds(400))
    replay.plan()
    lease = replay.tasks["a0"].lease
    replay.now += 100
    replay.apply(m.Progress(lease=lease, step=0, total_steps=64, evaluation_seconds=10))
    assert replay.go().counts()[0] > 16 and replay.now <= 400


def test_a_run_is_not_cut_off_in_its_last_evaluation():
    replay = within(seconds(100), 1)
    replay.go(until=lambda: replay.runs[1].step == 56)
    replay.apply(m.Progress(lease=replay.tasks["a0"].lease, step=63, total_steps=64, evaluation_seconds=30))
    replay.now = 90
    assert not replay.plan()
