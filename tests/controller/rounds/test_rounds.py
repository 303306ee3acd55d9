"""`prune: auto` in the real scheduler, on made-up curves."""

import dataclasses
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.replays import NAME, Replay, by_rate, config, rates
from tunefleet_common.protocol import messages as m
from tunefleet_common.spec.budgets import Budget
from tunefleet_common.spec.policies import Auto, Halving
from tunefleet_controller.rounds.planner import Draw
from tunefleet_controller.scheduler import events as e


def auto(count=64, steps=64, **more):
    return Replay(rates(count), steps, by_rate(count), prune=Auto(), **more)


@pytest.mark.parametrize(
    ("count", "reached"),
    [
        (1, [1, 1, 1, 1, 1]),
        (2, [2, 2, 2, 2, 1]),
        (5, [5, 5, 4, 2, 1]),
        (64, [64, 20, 8, 3, 1]),
        (256, [256, 40, 16, 6, 2]),
    ],
)
def test_every_run_gets_a_first_look_and_the_best_completes(count, reached):
    replay = auto(count, workers=3).go()
    assert replay.counts() == reached
    assert min(range(count), key=lambda index: replay.score(index, 64, None)) in replay.completed()
    assert replay.fleet.sweep_state(NAME) == "finished"
    replay.assert_every_change_is_stored()


def test_64_runs_take_less_than_a_tenth_of_the_steps_and_less_time_on_8_workers_than_under_halving():
    replay, halving = auto(workers=8).go(), Replay(rates(64), 64, by_rate(64), 8, prune=Halving()).go()
    assert replay.steps_trained == 392 < 64 * 64 / 10
    assert (replay.now, halving.now) == (90, 128)
    assert [len(each.going_on) for each in replay.rounds] == [64, 8, 8, 4, 8, 3, 1, 0]


@pytest.mark.parametrize("limit", [{"prune": Auto()}, {"budget": Budget(steps=150)}])
def test_the_choices_depend_neither_on_timing_nor_on_workers_nor_on_restarts(limit):
    def noisy(index, step, rows):
        return by_rate(24)(index, step, rows) + random.Random(f"{index} {step} {rows}").gauss(0, 0.05)

    def rounds(workers, seed):
        chance = random.Random(seed)
        replay = Replay(rates(24), [32, 64, 40] * 8, noisy, workers, jitter=0.9, seed=seed, **limit)
        while replay.fleet.is_active(NAME):
            replay.go(until=lambda: chance.random() < 0.1)
            if replay.tasks and seed:
                replay.fail(chance.choice(sorted(replay.tasks)), "crash")
                replay.restart()
        return replay.rounds

    first = rounds(workers=1, seed=0)
    assert len(first) > 4
    assert rounds(workers=3, seed=1) == rounds(workers=9, seed=2) == first


def test_a_run_that_warms_up_is_not_lost_for_its_slow_start():
    configs = [config({"learning_rate": rate, "warmup_steps": share}) for rate in range(1, 33) for share in (0, 0.1)]

    def score(index, step, rows):
        rate, warms_up = configs[index].args["learning_rate"], index % 2
        return 1 / (1 + rate * step * (0.02 if warms_up and step < 4 else 1)) - 0.01 * warms_up * (step > 4)

    assert sorted(range(64), key=lambda index: score(index, 2, 16)).index(63) > 30
    assert Replay(configs, 64, score, prune=Auto()).go().completed() == [63]


def test_once_the_quickest_starters_have_fallen_back_their_like_are_passed_over():
    def score(index, step, rows):
        return -index / 100 + (index - 40 if index > 40 and step > 2 else 0)

    replay = Replay(rates(64), 64, score, prune=Auto()).go()
    assert replay.rounds[1].going_on == [64, 63, 61, 59, 56, 50, 43, 33]
    assert replay.completed()[0] <= 40


def test_a_run_that_is_set_aside_says_why_can_come_back_and_gets_its_model_only_on_request():
    replay = auto().go()
    was_set_aside = replay.rounds[1].set_aside.keys()
    assert set(replay.rounds[2].going_on) <= was_set_aside
    assert all(replay.runs[number].step >= 8 for number in replay.rounds[2].going_on)
    loser = replay.runs[1]
    assert (loser.state, loser.step, loser.model, loser.ranked_score("eval_loss")) == ("pruned", 2, None, None)
    assert loser.reason == (
        "at 3.1% of its steps its eval_loss on 16 eval rows was 1.997, in place 64 of 64, and other runs were more "
        "likely to win"
    )
    assert replay.models_written == []
    replay.apply(e.Score(NAME, [1]))
    assert replay.go().models_written == [1]
    assert (loser.model, loser.ranked_score("eval_loss")) == (f"model of {loser.key}", replay.score(0, 2, None))


def test_another_run_comes_back_if_the_last_diverges_or_is_stopped_or_deleted():
    replay = auto(16)
    (best,) = auto(16).go().completed()
    replay.diverges_at[best] = 60
    for order in (None, e.Stop, e.Delete):
        count = len(replay.rounds)
        replay.go(until=lambda count=count: len(replay.rounds) > count and replay.rounds[-1].share == 1)
        if order:
            replay.apply(order(NAME, replay.rounds[-1].going_on))
    assert len(replay.go().completed()) == 1
    assert {"diverged", "stopped", "deleted"} < {run.state for run in replay.runs.values()}


def test_a_stop_of_the_sweep_holds_between_two_rounds_and_changes_no_choice():
    replay = auto(16, workers=2)
    while replay.fleet.is_active(NAME):
        replay.plan()
        replay.go(until=lambda: not replay.tasks)
        replay.apply(e.Stop(NAME))
        rounds = len(replay.rounds)
        assert len(replay.go().rounds) == rounds
        replay.apply(e.Resume(NAME))
    assert replay.rounds == auto(16).go().rounds


def test_a_run_that_a_user_resumes_goes_to_its_end_and_one_that_a_user_stops_stays_out():
    (best,) = auto().go().completed()
    replay = auto()
    replay.go(until=lambda: len(replay.rounds) == 2)
    due = auto().go().rounds[2].going_on[0]
    replay.apply(e.Resume(NAME, [1]))
    replay.apply(e.Stop(NAME, [due]))
    assert replay.go().completed() == [0, best]
    assert (replay.runs[due].state, replay.runs[due].step) == ("stopped", 2)


def test_seeds_go_on_together_by_their_mean():
    class Lucky(Replay):
        def _report(self, task, step, values):
            luck = {1: -5, 2: 6}.get(task.run.run, 0)
            super()._report(task, step, {name: value + luck for name, value in values.items()})

    replay = Lucky(rates(12), 64, by_rate(12), 2, prune=Auto(), seeds=[1, 2]).go()
    assert replay.counts() == [24, 20, 8, 4, 2]
    assert replay.completed() == auto(12).go().completed()
    assert "the mean eval_loss of its seeds" in replay.runs[1].reason


def test_a_seed_that_diverges_takes_its_configuration_out():
    (best,) = auto(4).go().completed()
    replay = auto(4, seeds=[1, 2])
    replay.go(until=lambda: any(task.run.run == 2 * best + 1 and task.state for task in replay.tasks.values()))
    replay.fail("a0", "diverged")
    assert len(completed := replay.go().completed()) == 1 and completed != [best]
    assert replay.runs[2 * best + 2].reason == "another seed of its configuration has diverged"


def test_no_more_configurations_are_in_progress_than_concurrent_allows():
    replay, most = auto(40, workers=8, concurrent=6), 0
    while replay.fleet.is_active(NAME):
        replay.plan() or replay.finish_next_task()
        most = max(most, sum(run.active and run.pruning.granted > 0 for run in replay.runs.values()))
    assert (most, replay.counts()) == (6, [40, 16, 7, 3, 1])


def test_a_search_draws_between_second_looks_so_that_it_learns_from_them():
    replay = auto(workers=4, concurrent=8, trials_left=56).go()
    kinds = ["draw" if isinstance(each, Draw) else each.share for each in replay.rounds]
    assert kinds.count("draw") == 7
    assert kinds.index(1 / 8) < len(kinds) - kinds[::-1].index("draw")
    assert replay.counts() == [64, 20, 8, 3, 1]


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_runs_with_fewer_steps_than_looks_end(steps):
    replay = auto(6, steps, workers=2).go()
    assert min(range(6), key=lambda index: replay.score(index, steps, None)) in replay.completed()


def test_scores_that_are_not_finite_come_last():
    replay = Replay(rates(12), 64, lambda index, *_: None if index != 3 else 1.0, prune=Auto()).go()
    assert replay.completed() == [3]


def test_a_configuration_that_is_added_after_the_end_can_still_win():
    replay = Replay(rates(16), 64, lambda index, *_: -index, prune=Auto()).go()
    replay.configs, replay.steps = rates(17), [64] * 17
    replay.resubmit(NAME, [64])
    assert replay.go().completed() == [15, 16]
    steps = replay.steps_trained
    replay.resubmit(NAME)
    assert replay.go().steps_trained == steps


def test_a_run_that_the_spec_no_longer_lists_does_not_come_back_until_it_is_listed_again():
    replay = Replay(rates(4), 64, by_rate(4), budget=Budget(steps=90)).go()
    losers = [number for number, run in replay.runs.items() if run.is_set_aside]
    replay.resubmit(NAME, unlisted=losers[:1], budget=Budget(steps=256))
    assert len(replay.go().completed()) == 3 and replay.models_written == []
    replay.resubmit(NAME)
    assert len(replay.go().completed()) == 4


def test_a_spec_that_drops_the_winner_completes_another():
    replay = auto(8).go()
    (best,) = replay.completed()
    replay.resubmit(NAME, unlisted=[best + 1])
    assert len(replay.go().completed()) == 2


def test_resuming_the_last_run_by_its_id_after_a_stop_of_the_sweep_trains_nothing_more():
    replay = auto(16)
    replay.go(until=lambda: replay.rounds and replay.rounds[-1].share == 1)
    replay.apply(e.Stop(NAME))
    replay.apply(e.Resume(NAME, replay.rounds[-1].going_on))
    assert replay.go().steps_trained == auto(16).go().steps_trained


def test_a_run_that_was_set_aside_and_then_stopped_is_resumed_to_its_end():
    replay = auto(16).go()
    replay.apply(e.Stop(NAME, [1]))
    replay.apply(e.Resume(NAME, [1]))
    assert 0 in replay.go().completed()


def test_halving_that_takes_over_judges_no_run_by_a_score_that_it_lacks():
    replay = Replay(rates(8), 64, lambda index, *_: -index, prune=Auto())
    replay.go(until=lambda: replay.rounds and replay.rounds[-1].share == 1 / 4)
    replay.resubmit(NAME, prune=Halving())
    assert 7 in replay.go().completed()


def test_a_run_that_loses_its_state_loses_its_partial_score():
    replay = auto(2)
    replay.go(until=lambda: replay.runs[1].step)
    assert replay.runs[1].progress.partial
    replay.apply(m.SnapshotLost(run=replay.runs[1].key, id=replay.runs[1].saves.snapshot.id))
    assert replay.runs[1].progress.partial is None


def test_a_sweep_that_is_under_way_can_take_up_rounds_and_then_judges_on_all_rows():
    replay = Replay(rates(16), 64, by_rate(16))
    replay.go(until=lambda: replay.steps_trained > 40)
    replay.apply(e.Resubmitted(NAME, replay.settings(dataclasses.replace(replay.sweep, prune=Auto())), [], set()))
    assert replay.go().completed() == auto(16).go().completed()
    assert replay.sweep.partial_rows == {} and replay.sweep.warnings == []


def test_without_its_rounds_a_sweep_completes_all_the_runs_that_had_not_been_set_aside():
    replay = auto(16)
    replay.go(until=lambda: replay.steps_trained > 8)
    replay.resubmit(NAME, prune=None)
    assert replay.go().completed() == list(range(16))


def test_a_run_that_no_host_can_hold_keeps_no_round_waiting():
    replay = Replay(rates(4), 64, by_rate(4), prune=Auto(), devices=[1, 1, 2, 1])
    replay.pass_time(60)
    assert replay.fleet.is_oversized(replay.runs[3])
    replay.go(until=lambda: replay.sweep.rounds_are_over)
    assert len(replay.completed()) == 1
    assert (replay.runs[3].state, replay.fleet.sweep_state(NAME)) == ("waiting", "waiting")


@settings(max_examples=40)
@given(st.randoms(use_true_random=True), st.sampled_from([None, Budget(steps=90), Budget(hours=0.03)]))
def test_whatever_users_and_faults_do_the_sweep_ends_and_every_change_is_stored(chance, budget):
    count, seeds = chance.randint(1, 9), chance.choice([[], [1, 2]])
    replay = auto(count, 16, workers=2, budget=budget, seeds=seeds, concurrent=chance.randint(1, 9))
    for _ in range(12):
        replay.go(until=lambda: chance.random() < 0.3)
        run, act = replay.runs[chance.choice(list(replay.runs))], chance.randrange(7)
        if act < 4:
            replay.apply([e.Stop, e.Resume, e.Score, e.Delete][act](NAME, [run.key.run]))
        elif act == 4 and replay.tasks:
            replay.fail(min(replay.tasks), chance.choice(["crash", "exception", "diverged", "state"]))
        elif act == 5 and run.saves.snapshot:
            replay.apply(m.SnapshotLost(run=run.key, id=run.saves.snapshot.id))
        else:
            replay.restart()
        replay.assert_every_change_is_stored()
    assert replay.go().fleet.sweep_state(NAME) == "finished"
    could_win = [run for run in replay.runs.values() if run.is_set_aside and "diverged" not in run.reason]
    assert budget or replay.completed() or not could_win
    assert all(math.isfinite(run.score("eval_loss")) for run in replay.runs.values() if run.state == "completed")
