"""A bundle trains the same weights in another home, or says why it does not."""

import shutil
from functools import partial

import pytest
import torch

from support import ALL_CASES, cases, classes, functions, tiny
from support.exports import bundle_spec, card_of
from support.fleets import write_spec
from support.gates import gated, wait_at
from support.plain import read_weights
from tunefleet import InputError, choice

further_case = pytest.mark.skipif(not ALL_CASES, reason="only with ALL_CASES")


@pytest.fixture
def other_fleet(shared_fleet):
    return shared_fleet(2, live=False)


@pytest.fixture
def spec(spec):
    return spec | {"chunks": 1, "args": spec["args"] | {"max_steps": 4}}


def assert_same_weights(folder, other):
    assert read_weights(other)
    torch.testing.assert_close(read_weights(folder), read_weights(other), rtol=0, atol=0)


def assert_trains_again(run, fleet, tmp_path, step=None):
    """Returns the export, which has been moved."""
    folder = run.export(tmp_path / "first", step=step, bundle=True, with_data=True).rename(tmp_path / "handed over")
    step = int(card_of(folder).partition(" --step ")[2].split()[0])
    again = fleet.train(bundle_spec(folder, chunks=2))
    assert [warning for warning in again["warnings"] if "the bundle's" in warning] == []
    assert_same_weights(again["runs"][0]["models"][str(step)], folder)
    assert set(again["runs"][0]["models"]) == {str(step), str(again["runs"][0]["step"])}
    return folder


def test_a_seed_on_a_mixture_with_a_share_and_functions_from_files_and_objects(fleet, other_fleet, spec, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "wording.py").write_text("ENDING = ' now'\n")
    (code / "rows.py").write_text(
        "from wording import ENDING\n"
        "def reword(row, times):\n"
        "    return row | {'completion': row['completion'] + ENDING * times}\n"
    )
    reword = {"call": f"{code}/rows.py:reword", "kwargs": {"times": 2}}
    train = [{"file": tiny.rows(9), "repeat": 2, "format": reword}, {"file": tiny.rows(8, seed=2), "repeat": 0.5}]
    spec |= {"data": {"train": train, "eval": 0.2}, "seeds": [3, 4], "trainer_kwargs": functions.masking_collator}
    run = fleet.submit(spec).wait().runs[2]
    shutil.rmtree(code)
    folder = assert_trains_again(run, other_fleet, tmp_path)
    assert "masking_collator is a pickle" in card_of(folder)
    again = other_fleet.cli("export", f"{spec['name']}-run2", "--to", tmp_path / "again")
    assert "These are the bundle's weights" in again.stderr


def test_the_best_step_of_a_run_on_a_parents_adapter(fleet, other_fleet, spec, tmp_path, capsys):
    parent = fleet.submit(spec | {"name": "a bundle's parent"})
    # The loss falls, so the first evaluation is the best.
    child = {"model": {"sweep": parent.name}, "select": "best", "objective": {"eval_loss": "max"}, "chunks": 4}
    run = fleet.submit(spec | child).wait().best()
    parent.delete()
    assert "at step 1 of 4" in card_of(assert_trains_again(run, other_fleet, tmp_path))
    other_fleet.client().sweep(f"{spec['name']}-run1").best().export(tmp_path / "last")
    assert "Those are of step 1: give --step 1." in capsys.readouterr().err


def test_without_its_data_a_bundle_takes_only_the_same_rows(fleet, other_fleet, spec, tmp_path, capsys):
    folder = fleet.submit(write_spec(tmp_path, spec)).wait().best().export(tmp_path / "out", bundle=True)
    assert "Put it at bundle/data/train.jsonl" in capsys.readouterr().err
    assert sorted(path.name for path in (folder / "bundle").rglob("*")) == ["data", "spec.yaml"]
    shutil.copy(tmp_path / "eval.jsonl", data := folder / "bundle" / "data")
    (data / "train.jsonl").write_text((tmp_path / "train.jsonl").read_text().replace("red", "blue", 1))
    with pytest.raises(InputError, match=r"data\.train: these are not the rows that the bundle's model had"):
        other_fleet.submit(bundle_spec(folder))
    shutil.copy(tmp_path / "train.jsonl", data)
    sweep = other_fleet.submit(bundle_spec(folder)).wait()
    assert_same_weights(sweep.best().export(tmp_path / "again"), folder)
    assert list(sweep.evaluate(tiny.rows(3, seed=5))["run"]) == [1]  # On other rows.


def test_other_weights_and_other_libraries_get_a_warning(fleet, spec, tmp_path):
    folder = fleet.submit(spec).wait().best().export(tmp_path, bundle=True, with_data=True)
    path = bundle_spec(folder, name="an edited bundle", args=spec["args"] | {"seed": 1})
    path.write_text(path.read_text().replace("    trl: ", "    trl: v"))
    warnings = " ".join(fleet.train(path)["warnings"])
    assert "in place of v" in warnings
    assert "The weights at step 4 are not the bundle's" in warnings


def test_a_warm_clone_is_refused_before_anything_is_written(fleet, spec, tmp_path):
    clone = (sweep := fleet.submit(spec).wait()).best().clone(start="weights")
    sweep.wait()
    with pytest.raises(InputError, match="began from the weights that run 1 had"):
        clone.export(tmp_path / "out", bundle=True)
    assert not (tmp_path / "out").exists()
    card = card_of(clone.export(tmp_path / "out"))
    assert "It began from the weights of run 1" in card and "No spec trains these weights again" in card


FURTHER = {
    "full": lambda folders: {"lora": None},
    "a class": lambda folders: {
        "trainer": {"class": classes.CurriculumTrainer, "config": classes.CurriculumConfig, "base": "sft"}
    },
    "a factory": lambda folders: {"model": {"factory": partial(functions.noisy_model, folders["model"])}},
    "quantized": lambda folders: {"model": {"name": folders["model"], "quantization": "nf4", "dtype": "bfloat16"}},
    "rewards": lambda folders: (
        {"trainer": "grpo"}
        | cases.grpo_case(rewards=[lambda completions, **_: list(map(len, completions)), {"model": folders["scorer"]}])
    ),
    "two devices": lambda folders: {"devices_per_run": 2},
    "a reference": lambda folders: {"trainer": "dpo", "reference": folders["other"]} | cases.dpo_case(max_steps=3),
}


@further_case
@pytest.mark.parametrize("kind", FURTHER)
def test_further_kinds_of_run(fleet, other_fleet, spec, folders, tmp_path, kind):
    assert_trains_again(fleet.submit(spec | FURTHER[kind](folders)).wait().best(), other_fleet, tmp_path)


@further_case
def test_a_chain_of_three_with_a_reward_from_a_sweep(fleet, other_fleet, spec, tmp_path):
    pairs = cases.case(data={"train": tiny.pairs(8), "eval": tiny.pairs(3)}, max_steps=2)
    fleet.submit(spec | pairs | {"name": "bundled scorer", "trainer": "reward"})
    fleet.submit(spec | {"name": "bundled first", "lora": None})
    fleet.submit(spec | {"name": "bundled second", "model": {"sweep": "bundled first"}})
    last = cases.grpo_case(lora=None, rewards=[{"model": {"sweep": "bundled scorer"}}], max_steps=2)
    run = fleet.submit(spec | last | {"trainer": "grpo", "model": {"sweep": "bundled second"}}).wait().best()
    assert_trains_again(run, other_fleet, tmp_path)


@further_case
def test_a_run_that_was_set_aside(fleet, other_fleet, spec, tmp_path):
    spec["args"] |= {"max_steps": 12, "learning_rate": choice(1e-5, 1e-4, 5e-3)}
    spec["data"]["eval"] = tiny.rows(40, seed=1)
    run = fleet.submit(spec | {"prune": "auto"}).wait().runs[1]
    assert "The run is set aside" in card_of(assert_trains_again(run, other_fleet, tmp_path))


@further_case
def test_a_stopped_run(fleet, other_fleet, spec, tmp_path):
    sweep = fleet.submit(gated(spec, gate := tmp_path / "gate", step=2))
    wait_at(gate)
    fleet.reader().order("stop", sweep.name, None)
    gate.unlink()
    assert "The run is stopped" in card_of(assert_trains_again(sweep.wait().runs[1], other_fleet, tmp_path))


@further_case
def test_a_new_home_with_other_threads_from_a_fleet_that_is_down(new_fleet, spec, tmp_path):
    first = new_fleet(OMP_NUM_THREADS="2")
    run = first.submit(spec | {"lora": None}).wait().best()
    first.cli("down")
    assert_trains_again(run, second := new_fleet(), tmp_path)
    assert "| threads | 2 |" in card_of(second.client().sweep(f"{spec['name']}-run1").best().export(tmp_path / "again"))
