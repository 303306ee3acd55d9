"""Halving, plateau, divergence and fail_fast: in the scheduler, and on real fleets."""

import pytest

from support import cases
from support.plain import assert_same, read_weights
from support.simulation import Simulation
from tunefleet import InputError, choice
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.objectives import known_metrics
from tunefleet_common.spec.policies import Halving, Plateau
from tunefleet_controller.scheduler.events import Resume, Stop


def finish(sim, turns=lambda workers: workers[0]):
    while sim.tasks:
        sim.finish_chunk(turns(sorted(sim.tasks)))
    return {run.key.run: (run.state, run.step) for run in sim.fleet.runs["s"].values()}


def test_halving_judges_each_cohort_alike_whatever_the_order_of_arrival():
    outcomes = []
    for workers, turns in [(1, min), (3, min), (3, max)]:
        sim = Simulation(loss=lambda run, step: (run * 7) % 11).submit("s", [40] * 12, prune=Halving(), concurrent=8)
        for number in range(workers):
            sim.join(f"a{number}")
        outcomes.append(finish(sim, turns))
    ends = {8: ("completed", 40), 5: ("pruned", 10), 11: ("completed", 40)}
    assert outcomes == [{run: ends.get(run, ("pruned", 5)) for run in range(1, 13)}] * 3


def test_a_stopped_run_holds_nobody_up_and_must_match_the_bar_later():
    sim = Simulation(loss=lambda run, step: run).submit("s", [8] * 3, prune=Halving(at=[0.5], keep=0.5))
    sim.apply(Stop("s", [3]))
    assert finish(sim.join("a0")) == {1: ("completed", 8), 2: ("pruned", 4), 3: ("stopped", 0)}
    sim.apply(Resume("s", [2, 3]))
    assert finish(sim) == {1: ("completed", 8), 2: ("completed", 8), 3: ("pruned", 4)}


def test_a_new_rung_behind_a_waiting_run_holds_nothing_up():
    sim = Simulation(loss=lambda run, step: run).join("a0").submit("s", [16] * 4, prune=Halving(at=[0.25]))
    sim.finish_chunk("a0")
    sim.resubmit("s", prune=Halving())
    assert [state for state, _ in finish(sim).values()] == ["completed", "pruned", "pruned", "pruned"]


def test_a_run_that_has_lost_its_state_trains_to_a_rung_that_was_added_before_its_own():
    sim = Simulation(loss=lambda run, step: run).join("a0").submit("s", [16, 16], prune=Halving(at=[0.25]))
    sim.finish_chunk("a0")
    sim.lose_redis()
    first = sim.fleet.runs["s"][1]
    assert (first.step, first.pruning.rung_scores) == (0, {0.25: 1})
    sim.resubmit("s", prune=Halving(at=[0.125, 0.25]))
    assert finish(sim.join("a0")) == {1: ("completed", 16), 2: ("pruned", 2)}


def test_a_run_that_is_resumed_alone_sets_no_bar_for_its_stopped_sweep():
    sim = Simulation(loss=lambda run, step: run).submit("s", [16] * 5, prune=Halving())
    sim.apply(Stop("s"))
    sim.apply(Resume("s", [5]))
    finish(sim.join("a0"))
    sim.apply(Resume("s"))
    assert [state for state, _ in finish(sim).values()] == ["completed", "pruned", "pruned", "pruned", "completed"]


def test_a_failed_run_that_is_no_longer_listed_is_not_resumed():
    sim = Simulation().join("a0").submit("s", [8, 8])
    sim.fail("a0", "exception")
    sim.resubmit("s", unlisted={1})
    sim.apply(Resume("s"))
    assert finish(sim) == {1: ("stopped", 0), 2: ("completed", 8)}


def test_one_run_shows_a_misnamed_objective_for_all_that_start_alike():
    sim = Simulation().submit("s", [8, 8])
    sim.fleet.sweeps["s"].objective = {"eval_los": "min"}
    sim.join("a0").join("a1").finish_chunk("a0")
    assert [run.state for run in sim.fleet.runs["s"].values()] == ["failed", "failed"]


def test_a_chunk_within_one_generation_batch_keeps_the_reward_and_is_no_try_for_a_plateau(fleet, spec):
    spec |= cases.grpo_case(steps_per_generation=3, per_device_train_batch_size=2, max_steps=4, logging_steps=10)
    spec |= {"trainer": "grpo", "data": {"train": cases.TRAIN}, "prune": {"method": "plateau", "patience": 2}}
    (run,) = fleet.train(spec)["runs"]
    assert (run["state"], len(run["chunks"]), run["score"] > 0) == ("completed", 4, True)


def test_plateau_prunes_at_the_very_evaluation_within_a_chunk(fleet, spec):
    spec["args"] |= {"learning_rate": 0.0, "save_steps": 2, "save_total_limit": -1}
    (run,) = fleet.train(spec | {"chunks": 1, "prune": "plateau", "cadence": {"evaluate": {"steps": 3}}})["runs"]
    assert (run["state"], run["step"], sorted(map(int, run["models"]))) == ("pruned", 9, [2, 4, 6, 8, 9])


@pytest.mark.parametrize(("min_delta", "end"), [(0, ("completed", 10)), (0.5, ("pruned", 4))])
def test_plateau_wants_an_improvement_of_more_than_min_delta(min_delta, end):
    sim = Simulation(loss=lambda run, step: 5 - min(step, 2) - step / 100)
    sim.submit("s", [10], chunks=10, prune=Plateau(patience=2, min_delta=min_delta))
    assert finish(sim.join("a0")) == {1: end}


def test_halving_finds_the_winner_of_sixteen_for_under_a_quarter_of_the_steps(shared_fleet, spec, expected, tmp_path):
    spec["args"] |= {"max_steps": 32, "learning_rate": 1e-2}
    rates = [1e-5 * 1.4**n for n in range(15)]
    grid = spec | {"args": spec["args"] | {"learning_rate": choice(*rates[:6], 1e-2, *rates[6:])}, "prune": "halving"}
    one, two = (shared_fleet(workers).train(grid) for workers in (1, 2))
    assert [(run["state"], run["step"]) for run in one["runs"]] == [(run["state"], run["step"]) for run in two["runs"]]
    assert sorted(run["step"] for run in one["runs"]) == [4] * 12 + [8] * 3 + [32]
    trained = sum(chunk["to_step"] - chunk["from_step"] for run in two["runs"] for chunk in run["chunks"])
    assert trained == 512 - two["steps_saved"] < 512 / 4
    for sweep in (one, two):
        assert sweep["best"] == 7
        assert_same(sweep["runs"][6]["model"], sweep["runs"][6]["history"], expected(spec))

    fleet = shared_fleet(2)
    ranking = fleet.cli("status", spec["name"]).stdout
    assert "Run 1 was pruned: at 12.5% of its steps its eval_loss was" in ranking
    assert "saved 408 of 512 steps (80%)" in ranking
    sweep = fleet.client().sweep(spec["name"])
    assert read_weights(sweep.runs[1].export(tmp_path))
    sweep.runs[1].resume()
    revived = fleet.sweep(sweep.wait().name)["runs"][0]
    assert_same(
        revived["model"], revived["history"], expected(spec | {"args": spec["args"] | {"learning_rate": rates[0]}})
    )


def test_plateau_and_divergence_end_runs_early(fleet, spec):
    spec["args"] |= {"learning_rate": choice(0.0, 1e-2, 1e38), "logging_steps": 100}
    sweep = fleet.submit(spec | {"lora": None, "chunks": 6, "prune": {"method": "plateau", "patience": 2}}).wait()
    flat, learning, exploding = sweep.runs.values()
    assert (flat.state, flat.step, learning.state, sweep.best().id) == ("pruned", 4, "completed", 2)
    assert "did not improve" in flat.reason
    assert (exploding.state, exploding.step <= 2) == ("diverged", True)
    assert f"not finite at step {exploding.step}" in exploding.reason
    with pytest.raises(InputError, match="diverged, and would again"):
        exploding.resume()


def test_fail_fast_stops_the_others(shared_fleet, spec):
    spec["lora"] = cases.LORA | {"target_modules": choice(["q_proj"], ["absent"], ["v_proj"])}
    sweep = shared_fleet(1).train(spec | {"fail_fast": True})
    assert (sweep["state"], [run["state"] for run in sweep["runs"]]) == ("stopped", ["stopped", "failed", "stopped"])
    assert "run 2 failed" in sweep["runs"][0]["reason"]


@pytest.mark.parametrize("trainer", ["sft", "dpo", "kto", "reward", "distillation"])
def test_all_that_trl_logs_is_known_as_an_objective(model, folders, expected, trainer):
    case = next(iter(cases.FAMILIES[trainer][1](folders).values()))
    outcome = expected({"trainer": trainer, "model": model, **case})
    logged = {name for values in (*outcome.logs.values(), outcome.final_evaluation) for name in values}
    config = {"trainer": trainer, "model": {"name": model}, "data": {"train": {"hub": "rows"}, "eval": 0.1}}
    assert logged <= known_metrics(RunConfig.model_validate(config))
