"""A weight that a run has trained or inherited stays its own, and a clone keeps what it does not change."""

import pytest
from transformers import TrainerCallback

from support import cases
from support.functions import freezing_layer_0
from support.inprocess import train_rebuilding
from support.plain import assert_same, read_weights
from support.scoring import plain_evaluation

LAYER_0 = "model.layers.0."


@pytest.mark.parametrize("start", ["weights", "state"])
def test_a_clone_that_freezes_a_layer_keeps_its_parents_values_there(fleet, spec, start):
    spec |= cases.case(lora=None) | {"chunks": 3}
    sweep = fleet.submit(spec).wait()
    longer = {"trainer_kwargs": freezing_layer_0, "args.max_steps": 18}
    sweep.runs[1].clone(longer, start=start)
    sweep.wait().runs[2].clone({"args.learning_rate": 0.0, "args.max_steps": 2}, start="weights")
    parent, clone, grandchild = fleet.sweep(sweep.wait().name)["runs"]
    assert [run["error"] for run in (clone, grandchild)] == [None, None]
    parents, clones, grandchilds = (read_weights(run["model"]) for run in (parent, clone, grandchild))
    assert {name for name in parents if parents[name].equal(clones[name])} == {n for n in parents if LAYER_0 in n}
    assert all(clones[name].equal(grandchilds[name]) for name in clones)
    assert clone["score"] == plain_evaluation(clone["model"], spec)["eval_loss"]


class Freezing(TrainerCallback):
    """Freezes layer 0 after some training, and later thaws it."""

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step in (3, 8):
            model.model.layers[0].requires_grad_(state.global_step == 8)


class Shrinking(TrainerCallback):
    """Writes to a weight that no optimizer knows."""

    def on_step_end(self, args, state, control, model, **_):
        model.model.norm.weight.data *= 0.9


def shrinking_a_frozen_weight(model, tokenizer):
    model.model.norm.requires_grad_(False)
    return {"callbacks": [Shrinking()]}


@pytest.mark.parametrize("function", [lambda *_: {"callbacks": [Freezing()]}, shrinking_a_frozen_weight])
def test_what_a_callback_freezes_or_writes_survives_a_rebuild(spec, catalog, expected, tmp_path, function):
    spec |= cases.case(lora=None) | {"model": {"name": spec["model"]}, "trainer_kwargs": function}
    assert_same(*train_rebuilding(tmp_path, spec, catalog, at={2, 5, 9}), expected(spec))


def test_an_adapter_whose_base_was_written_to_says_that_its_export_lacks_that(fleet, spec):
    def halving_the_norm(model, tokenizer):
        model.model.norm.weight.data *= 0.5
        return {}

    (warning,) = [
        each for each in fleet.train(spec | {"trainer_kwargs": halving_the_norm})["warnings"] if "base" in each
    ]
    assert "model.norm.weight, and an exported adapter does not hold those" in warning


def test_a_state_clone_that_only_trains_longer_goes_on_with_its_parents_plateau_schedule(fleet, spec, expected):
    spec |= cases.SFT["schedule from evaluations"] | {"chunks": 2}
    spec["args"] = spec["args"] | {"max_steps": 6}
    sweep = fleet.submit(spec).wait()
    sweep.runs[1].clone({"args.max_steps": 12}, start="state")
    sweep.runs[1].clone({"args.max_steps": 7, "args.learning_rate": 0.125}, start="state")
    _, longer, faster = fleet.sweep(sweep.wait().name)["runs"]
    assert longer["history"][7]["learning_rate"] < spec["args"]["learning_rate"] / 50
    assert_same(longer["model"], longer["history"], expected(spec | {"args": spec["args"] | {"max_steps": 12}}))
    assert faster["history"][7]["learning_rate"] == 0.125
