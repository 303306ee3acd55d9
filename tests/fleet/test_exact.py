"""Runs on real fleets end with plain TRL's weights and logs."""

import functools
from collections import defaultdict

import pytest

from support import cases, functions
from support.plain import assert_same, plain_trl
from tunefleet_common.system.devices import find_gpus

CHUNKS = 4
# Every family trains with the live tier on and off, and on one worker and two.
FLEETS = defaultdict(lambda: [(1, True), (2, False)], sft=[(1, True), (2, True), (2, False)])


def each_case():
    for family, (_, configs) in cases.FAMILIES.items():
        for workers, live in FLEETS[family]:
            for name in configs(defaultdict(str)):
                yield pytest.param(family, name, workers, live, id=f"{family}: {name}; {workers} workers, live {live}")


def sweep_of(family, folders, **args):
    """All of a family's cases as one sweep, so that unlike runs take turns in one process. Also each on its own."""
    trainer, configs = cases.FAMILIES[family]
    alone = {
        name: {"trainer": trainer, "model": folders["model"], **config, "args": config["args"] | args}
        for name, config in configs(folders).items()
    }
    entries = [{key: value for key, value in spec.items() if key != "trainer"} for spec in alone.values()]
    return {"name": f"exact {family}", "trainer": trainer, "chunks": CHUNKS, "trackers": [], "configs": entries}, alone


@pytest.fixture(scope="module")
def trained(shared_fleet, folders):
    @functools.cache
    def train(family, workers, live):
        sweep, alone = sweep_of(family, folders)
        view = shared_fleet(workers, live).train(sweep)
        assert [warning for warning in view["warnings"] if "a snapshot cannot hold" in warning] == []
        runs = view["runs"]
        return {name: (run, spec) for run, (name, spec) in zip(runs, alone.items(), strict=True)}

    return train


@pytest.mark.parametrize(("family", "name", "workers", "live"), list(each_case()))
def test_a_run_equals_plain_trl(trained, expected, family, name, workers, live):
    run, spec = trained(family, workers, live)[name]
    assert (run["state"], run["error"], run["retries"]) == ("completed", None, 0)
    assert len(run["chunks"]) == -(-run["step"] * min(CHUNKS, run["total_steps"]) // run["total_steps"])
    assert_same(run["model"], run["history"], expected(spec))


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("trainer", ["sft", "dpo", "grpo"])
def test_a_callback_hears_what_it_hears_under_plain_trl(shared_fleet, model, tmp_path, trainer, live):
    def recording(name):
        path = tmp_path / name
        config = {"sft": cases.case, "dpo": cases.dpo_case, "grpo": cases.grpo_case}[trainer](eval_strategy="epoch")
        return config | {
            "trainer": trainer,
            "model": model,
            "trainer_kwargs": lambda *_: {"callbacks": [functions.Recorder(path)]},
        }

    plain_trl(recording("plain"))
    shared_fleet(2, live).train(recording("fleet") | {"chunks": 6, "trackers": []})
    heard = (tmp_path / "fleet").read_text()
    assert heard == (tmp_path / "plain").read_text()
    assert (heard.count("on_train_begin"), heard.count("on_train_end")) == (1, 1)
    assert heard.count("on_evaluate") == heard.count("on_epoch_end") > 1


@pytest.fixture(scope="module")
def trained_on_cuda(shared_fleet, folders):
    @functools.cache
    def train(family, live):
        sweep, alone = sweep_of(family, folders, full_determinism=True)
        fleet = shared_fleet(min(2, len(find_gpus())), live, gpu=True)
        assert all(worker["device"].startswith("GPU") for worker in fleet.status()["workers"])
        runs = fleet.train(sweep)["runs"]
        return {name: (run, spec) for run, (name, spec) in zip(runs, alone.items(), strict=True)}

    return train


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "name", "live"),
    [
        pytest.param(family, name, live, id=f"{family}: {name}; live {live}")
        for family, (_, configs) in cases.FAMILIES.items()
        for live in (True, False)
        for name in configs(defaultdict(str))
    ],
)
def test_a_run_equals_plain_trl_on_cuda(trained_on_cuda, expected, family, name, live):
    run, spec = trained_on_cuda(family, live)[name]
    assert (run["state"], run["error"], run["retries"]) == ("completed", None, 0)
    assert_same(run["model"], run["history"], expected(spec, "cuda"))
