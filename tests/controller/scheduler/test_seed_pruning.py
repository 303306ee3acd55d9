"""A configuration's seeds are pruned together, by their mean, whatever the order in which they train."""

import random

import pytest

from support.simulation import Simulation
from tunefleet_common.spec.policies import Halving, Plateau
from tunefleet_controller.scheduler.events import Delete, Resume, Stop

HALF = Halving(at=[0.5], keep=0.5)
COMPLETED, PRUNED = ("completed", 8), ("pruned", 4)


def finish(sim, seed=0, diverging=()):
    """Each run's state and step. The runs in `diverging` do so in their second chunk."""
    chance = random.Random(seed)
    while sim.tasks or sim.writing or sim.sample():
        if not sim.tasks:
            for worker in list(sim.writing):
                sim.finish_writing(worker)
            continue
        task = sim.tasks[worker := chance.choice(sorted(sim.tasks))]
        if task.run.run in diverging and (task.state or task.unsaved_state):
            sim.fail(worker, "diverged")
        else:
            sim.finish_chunk(worker, in_background=chance.random() < 0.5)
    assert sim.fleet.sweep_state("s") == "finished"
    sim.assert_every_change_is_stored()
    return [(run.state, run.step) for run in sim.fleet.runs["s"].values()]


def with_losses(*losses, **settings):
    sim = Simulation(loss=lambda run, step: losses[run - 1])
    return sim.submit("s", settings.pop("steps", [8, 8]), **{"seeds": [1, 2], "prune": HALF} | settings)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_halving_keeps_the_best_means_of_each_cohort_and_not_the_luckiest_seeds(workers):
    for seed in range(3):
        sim = with_losses(0, 9, 4, 4, 3, 3, 1, 6, steps=[8] * 4, concurrent=2).join_host("a", workers)
        assert finish(sim, seed) == [PRUNED] * 2 + [COMPLETED] * 4 + [PRUNED] * 2
    assert sim.fleet.runs["s"][1].reason == (
        "at 50.0% of its steps the mean eval_loss of its seeds was 4.5, and the last configuration to be kept had 4"
    )


def test_concurrent_counts_configurations_and_admits_their_seeds_together():
    sim = Simulation().submit("s", [8] * 3, seeds=[1, 2, 3], concurrent=1).join_host("a", 5)
    assert sorted(task.run.run for task in sim.tasks.values()) == [1, 2, 3]
    sim.add_seed("s", 1)
    assert sorted(task.run.run for task in sim.tasks.values()) == [1, 2, 3, 10]


def test_a_search_fills_its_cohorts_with_configurations():
    sim = Simulation(loss=lambda run, step: run).submit("s", [], seeds=[1, 2], prune=HALF, concurrent=2, trials_left=4)
    assert finish(sim.join("a0")) == ([COMPLETED] * 2 + [PRUNED] * 2) * 2


def test_a_diverged_seed_takes_its_configuration_out_at_the_next_rung():
    sim = with_losses(0, 0, 5, 5).join_host("a", 2)
    assert finish(sim, diverging={2}) == [PRUNED, ("diverged", 2), COMPLETED, COMPLETED]


@pytest.mark.parametrize("prune", [HALF, Plateau(patience=1)])
@pytest.mark.parametrize("how", ["stopped", "deleted", "failed"])
def test_a_seed_that_has_ended_holds_nobody_up(prune, how):
    sim = with_losses(1, 9, 2, 2, prune=prune).join_host("a", 4)
    (straggler,) = [worker for worker, task in sim.tasks.items() if task.run.run == 2]
    while others := sorted(sim.tasks.keys() - {straggler}):
        sim.finish_chunk(others[0])
    assert sim.fleet.runs["s"][1].pruning.is_held
    if how != "failed":
        sim.apply({"stopped": Stop, "deleted": Delete}[how]("s", [2]))
    sim.fail(straggler, "exception")
    first, second, *_ = finish(sim)
    assert (first, second) == (COMPLETED if prune is HALF else PRUNED, (how, 0))


def test_a_late_seed_gets_its_configurations_verdict_whatever_its_own_score():
    sim = with_losses(1, 99, 2, 0, 99, 0)
    sim.apply(Stop("s", [2, 4]))
    assert finish(sim.join("a0")) == [COMPLETED, ("stopped", 0), PRUNED, ("stopped", 0)]
    sim.apply(Resume("s", [2, 4]))
    sim.add_seed("s", 1)
    sim.add_seed("s", 3)
    assert finish(sim) == [COMPLETED, COMPLETED, PRUNED, PRUNED, COMPLETED, PRUNED]


def test_seeds_on_several_devices_take_turns_on_the_only_group():
    sim = with_losses(3, 3, 1, 1, devices=[2]).join_host("a", 2)
    assert finish(sim) == [PRUNED, PRUNED, COMPLETED, COMPLETED]


CURVES = {1: [5, 6, 1, 1, 9, 9], 2: [5, 2, 5, 7, 0, 0], 3: [6, 5, 4, 3, 2, 1], 4: [6, 6, 6, 6, 6, 6], 5: [9] * 6}
"""Run 1 alone would be pruned at step 2, and run 2 at step 3. Their mean rises at step 4."""


def on_a_plateau():
    sim = Simulation(loss=lambda run, step: CURVES[run][step - 1])
    return sim.submit("s", [6, 6], chunks=6, seeds=[1, 2], prune=Plateau(patience=1))


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_plateau_ends_all_seeds_where_their_mean_stops_improving(workers):
    for seed in range(3):
        sim = on_a_plateau().join_host("a", workers)
        assert finish(sim, seed) == [("pruned", 4)] * 2 + [("completed", 6)] * 2
    assert sim.fleet.runs["s"][2].reason == "the mean eval_loss of its seeds did not improve on 3 in 1 tries"
    sim.restart()
    sim.add_seed("s", 1)
    assert finish(sim)[4] == ("pruned", 4)


def test_a_diverged_seed_ends_the_improvement_of_its_configurations_mean():
    assert finish(on_a_plateau().join("a0"), diverging={4})[2:] == [("pruned", 2), ("diverged", 1)]
