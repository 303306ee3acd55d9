"""Whatever dies, hangs or is damaged, runs end as under plain TRL, with nothing left over."""

import random

import pytest

from support import chaos, faults
from support.fleets import wait_until, write_spec
from support.gates import gated, wait_at
from support.plain import assert_same
from tunefleet import choice

SEEDS = (1, 2)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, fields):
    fleet = faults.FaultyFleet(tmp_path_factory.mktemp("home"), fields)
    try:
        yield fleet.start()
    finally:
        fleet.close()


def two_runs(spec):
    """Their chunks end at the steps 3, 6, 9 and 12, and they have checkpoints from the steps 4 and 8."""
    return spec | {
        "args": spec["args"] | {"seed": choice(*SEEDS)},
        "chunks": 4,
        "trackers": ["mlflow"],
        "cadence": {"checkpoint": {"steps": 4}},
    }


def assert_nothing_lost(fleet, spec, expected):
    sweep = fleet.sweep(fleet.client().sweep(spec["name"]).wait(timeout=300).name)
    for run, seed in zip(sweep["runs"], SEEDS, strict=True):
        assert (run["state"], run["error"]) == ("completed", None)
        assert_same(run["model"], run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
    fleet.start_tracker()
    fleet.assert_tracked_once(sweep)
    fleet.assert_tidy(sweep)
    return sweep["runs"]


def test_a_tracker_that_is_down_delays_nothing_and_catches_up(fleet, spec, expected):
    fleet.submit(two_runs(spec)).wait(timeout=120)
    wait_until(lambda: any("Cannot update MLflow" in each for each in fleet.sweep(spec["name"])["warnings"]))
    assert_nothing_lost(fleet, spec, expected)
    wait_until(lambda: not any("MLflow" in each for each in fleet.sweep(spec["name"])["warnings"]))


GOES_ON_FROM = {
    faults.rebooted: [0, 3, 4, 6, 9],
    faults.shared_memory_wiped_and_children_killed: [0, 3, 4, 6, 9],
    faults.snapshots_damaged: [0, 3, 4, 6, 9],
    faults.checkpoints_damaged: [0, 3, 0, 3, 6, 9],
}
"""The steps from which the committed chunks began, where that is not 0, 3, 6 and 9."""


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.__name__)
def test_survives(fleet, spec, expected, tmp_path, fault):
    gate, early = tmp_path / "gate", tmp_path / "early"
    fleet.wait_until_whole()
    sweep = fleet.sweep(fleet.submit(gated(two_runs(spec), gate, step=7, others={5: early})).name)
    # A janitor that came after the snapshots of step 6 would copy those.
    wait_until(lambda: len(list(fleet.home.glob(f"store/sweeps/{sweep['id']}/runs/*/checkpoints/*-step4.*"))) == 2)
    early.unlink()
    wait_at(gate, runs=2)
    fault(fleet, lambda: gate.unlink(missing_ok=True))
    gate.unlink(missing_ok=True)
    for run in assert_nothing_lost(fleet, spec, expected):
        assert [chunk["from_step"] for chunk in run["chunks"]] == GOES_ON_FROM.get(fault, [0, 3, 6, 9])
        assert run["retries"] == 0 or fault is not faults.controller_frozen


def test_a_sweep_outlives_its_client(fleet, spec, expected, tmp_path):
    client = fleet.spawn("run", write_spec(tmp_path, two_runs(spec)))
    wait_until(lambda: "Submitted" in client.stderr.readline())
    client.kill()
    client.communicate()
    assert_nothing_lost(fleet, spec, expected)


def test_random_faults_change_no_run(fleet, model, expected):
    fleet.start_tracker()
    quick = [fault for fault, weight in faults.FAULTS.items() if weight > 2]
    drawn = random.Random(1).sample(quick, len(quick))
    outcome = chaos.run(fleet, chaos.three_trainers(model), expected, drawn, seed=1)
    assert outcome.runs == 2 * outcome.runs_freed >= 6
    assert (outcome.steps_repeated > 0, outcome.runs_given_up) == (True, 0)
