"""Random and TPE search."""

import itertools
import math
import statistics
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from support import cases
from support.fleets import wait_until
from support.played import PlayedSweep
from tunefleet import choice, loguniform, randint, uniform
from tunefleet_common.protocol import messages as m
from tunefleet_common.spec.policies import Search
from tunefleet_controller.scheduler.events import RoundPlanned
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.sweeps.search import Trial, locate, propose

MINIMIZE = {"loss": "min"}
SPACE = {
    "args": {"rate": loguniform(1e-6, 1), "warmup": uniform(0, 1)},
    "lora": choice(None, {"r": randint(1, 64)}),
}


def loss(values):
    """0 at a rate of 1e-4, a warm-up of 0.3 and a rank of 40."""
    rank = 2 if values["lora"] is None else ((values["lora"]["r"] - 40) / 20) ** 2
    return (math.log10(values["args"]["rate"]) + 4) ** 2 + 10 * (values["args"]["warmup"] - 0.3) ** 2 + rank


def search(method, seed, trials, outcome=lambda values: Trial(values, "completed", [loss(values)])):
    """Draws two at a time, each time from nothing but the past trials, as the controller does."""
    past = []
    while len(past) < trials:
        drawn = propose(choice(SPACE), Search(method=method, seed=seed), MINIMIZE, past)
        past += map(outcome, list(itertools.islice(drawn, 2)))
    return [loss(trial.values) for trial in past]


def test_tpe_beats_random_search():
    tpe, random = ([min(search(method, seed, 40)) for seed in range(20)] for method in ("tpe", "random"))
    assert statistics.median(tpe) < statistics.median(random) / 2
    assert sum(ours < theirs for ours, theirs in zip(tpe, random, strict=True)) >= 15


def test_tpe_learns_from_pruned_and_diverged_runs():
    def outcome(values):
        return Trial(values, "diverged" if values["args"]["rate"] > 1e-2 else "pruned", [loss(values)], 0.125)

    tpe, random = (
        [value for seed in range(5) for value in search(method, seed, 40, outcome)[20:]] for method in ("tpe", "random")
    )
    assert statistics.median(tpe) < statistics.median(random) / 2


def test_under_auto_a_search_learns_from_the_runs_that_wait_at_a_look(api, model):
    search = {"method": "tpe", "trials": 9, "concurrent": 2}
    sweep = PlayedSweep(api, model, search=search, prune="auto", args={"learning_rate": loguniform(1e-5, 1)})
    api.controller.apply([RoundPlanned(sweep.id, 1 / 32, going_on=[1, 2], set_aside={})])
    sweep.log(1, loss={4: 2.5})
    state = m.Saved(id="state", step=4, host="h", location="state", bytes=1, checksum="")
    sweep.report(1, m.ChunkDone, state=state, means={"loss": 2.5})
    with (
        mock.patch("tunefleet_controller.sweeps.search.propose", wraps=propose) as spy,
        api.controller.reading() as fleet,
    ):
        RunCreator(api.controller, api.redis, api.home).draw(
            fleet.sweeps[sweep.id], api.controller.definitions.sweeps[sweep.id], 1
        )
    assert [(trial.outcome, trial.scores) for trial in spy.call_args.args[3]] == [("pruned", [2.5]), ("open", [None])]


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), split=st.integers(0, 6))
def test_random_draws_lie_in_the_space_and_do_not_depend_on_restarts(seed, split):
    def draws(past, count):
        trials = [Trial(values, "open") for values in past]
        return list(
            itertools.islice(propose(choice(SPACE), Search(method="random", seed=seed), MINIMIZE, trials), count)
        )

    whole = draws([], 6)
    assert whole[:split] + draws(whole[:split], 6 - split) == whole
    assert all(locate(SPACE, values) is not None for values in whole)
    assert locate(SPACE, whole[0] | {"lora": {"r": 65}}) is None


def test_tpe_takes_pruned_runs_and_whole_numbers_under_several_objectives():
    both, past = {"loss": "min", "tokens": "max"}, []
    for number in range(14):
        values = next(propose(choice(SPACE), Search(method="tpe"), both, past))
        past.append(Trial(values, "pruned" if number % 2 else "completed", [round(loss(values)), number], 0.5))
    assert len({trial.values["args"]["rate"] for trial in past}) == 14


def test_fewer_random_trials_stop_the_last_ones(fleet, spec):
    spec["args"] |= {"learning_rate": loguniform(1e-4, 1e-2), "max_steps": 100_000}
    fleet.submit(spec | {"search": {"method": "random", "trials": 4}})
    sweep = fleet.submit(spec | {"search": {"method": "random", "trials": 2}})
    assert [run.id for run in sweep.runs.values() if run.state == "stopped"] == [3, 4]
    sweep.delete()


def test_a_small_space_is_drawn_once_with_both_ends():
    drawn = propose(choice({"args": {"seed": randint(1, 3)}}), Search(method="tpe"), MINIMIZE, [])
    assert sorted(values["args"]["seed"] for values in drawn) == [1, 2, 3]


def test_a_controller_restart_neither_repeats_nor_loses_a_trial(fleet, spec):
    spec["args"] |= {"learning_rate": loguniform(1e-4, 1e-1), "max_steps": 4}
    spec |= {
        "search": {"method": "tpe", "trials": 12, "concurrent": 3},
        "chunks": 2,
        "prune": {"method": "halving", "at": [0.5]},
    }
    sweep = fleet.submit(spec)
    before = wait_until(lambda: (runs := fleet.sweep(sweep.name)["runs"])[3:] and runs)
    (controller,) = [process for process in fleet.processes() if "tunefleet_controller" in process.cmdline()]
    controller.kill()
    runs = fleet.sweep(sweep.wait().name)["runs"]
    assert len(before) < 12
    assert [run["params"] for run in runs[: len(before)]] == [run["params"] for run in before]
    assert len({run["params"]["args.learning_rate"] for run in runs}) == len(runs) == 12
    assert [sorted(run["state"] for run in runs[at : at + 3]) for at in (0, 3, 6, 9)] == [
        ["completed", "pruned", "pruned"]
    ] * 4

    more = fleet.train(spec | {"search": spec["search"] | {"trials": 14}})["runs"]
    assert len(more) == 14
    relative = dict.fromkeys(("rank", "tied", "difference", "interval"))  # These depend on the other runs.
    assert [run | relative for run in more[:12]] == [run | relative for run in runs]


def test_several_objectives_mark_the_pareto_front(fleet, spec):
    spec |= {
        "search": {"method": "random", "trials": 9},
        "chunks": 1,
        "objective": {"eval_loss": "min", "num_tokens": "min"},
    }
    spec |= {
        "lora": cases.LORA,
        "args": spec["args"] | {"learning_rate": choice(1e-4, 1e-2), "max_steps": choice(2, 8)},
    }
    sweep = fleet.submit(spec).wait()
    results = sweep.results()
    front = results[results["pareto"]]
    assert len(results) == 4
    assert list(zip(front["args.learning_rate"], front["args.max_steps"], strict=True)) == [(1e-2, 8), (1e-2, 2)]
    assert fleet.cli("status", sweep.name).stdout.count("*") == 2
