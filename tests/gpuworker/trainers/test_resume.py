"""Restoring from a snapshot, at every step boundary, and what happens if part of one is dropped."""

from collections import defaultdict

import pytest
import torch

from support import cases, tiny
from support.inprocess import Bench, read_state, train_rebuilding, write_state
from support.plain import assert_same
from tunefleet_gpuworker.process.random_state import get_rng

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="compares on the CPU, and would train on the GPU")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("sft", "accumulation"),
        ("sft", "length grouping"),
        ("sft", "logs and evaluates by epoch"),
        ("sft", "persistent loader processes"),
        ("models", "a random collator"),
        ("grpo", "chunks end within a generation batch"),
        ("grpo", "adaptive entropy"),
    ],
)
def test_any_step_is_a_valid_place_to_hand_over(tmp_path, folders, catalog, expected, family, name):
    trainer, configs = cases.FAMILIES[family]
    spec = {"trainer": trainer, "model": folders["model"], **configs(folders)[name]}
    assert_same(*train_rebuilding(tmp_path, spec, catalog), expected(spec))


def test_a_restored_run_has_the_completions_that_it_has_yet_to_print(tmp_path, model, folders, catalog):
    trainer, configs = cases.FAMILIES["grpo"]
    spec = {"trainer": trainer, "model": model, **configs(folders)["chunks end within a generation batch"]}
    bench = Bench(tmp_path, spec, catalog)
    training = bench.build()
    training.step()
    before = training.trainer.logged_completions()
    write_state(training.capture(), tmp_path / "state")
    training.close()
    training = bench.build(read_state(tmp_path / "state"))
    after = training.trainer.logged_completions()
    training.close()
    assert before["completion"]
    assert after == before


def drop_moments(loop):
    loop.optimizer.moments = {}


def drop_schedule(loop):
    loop.optimizer.schedule["last_epoch"] = 0


def drop_generators(loop):
    loop.rng = get_rng()


def drop_data_position(loop):
    loop.position.batches -= 1


def drop_logged_loss(loop):
    loop.attributes["_tr_loss"].zero_()


def drop_logged_metrics(loop):
    loop.attributes["_metrics"]["train"] = defaultdict(list)


@pytest.mark.parametrize(
    ("drop", "what"),
    [
        (drop_moments, "weights"),
        (drop_schedule, "weights"),
        (drop_generators, "weights"),
        (drop_data_position, "weights"),
        (drop_logged_loss, "logs"),
        (drop_logged_metrics, "logs"),
    ],
)
def test_the_comparison_fails_when_state_is_dropped(tmp_path, model, catalog, expected, drop, what):
    def tamper(state):
        torch.manual_seed(0)
        drop(state.loop)
        return state

    spec = {"trainer": "sft", "model": model, **cases.SFT["logging window"]}
    result = train_rebuilding(tmp_path, spec, catalog, at={3}, tamper=tamper)
    with pytest.raises(AssertionError, match=f"the {what} differ"):
        assert_same(*result, expected(spec))


@pytest.mark.parametrize("chat", [False, True])
def test_columns_that_are_not_read_do_not_decide_whether_a_row_is_a_chat(spec, catalog, expected, tmp_path, chat):
    rows = list(map(tiny.as_chat, cases.TRAIN)) if chat else cases.TRAIN
    other = "plain text" if chat else tiny.as_chat(cases.TRAIN[0])["completion"]
    spec |= {"data": {"train": rows}, "args": spec["args"] | {"max_steps": 2}}
    mixed = {"train": [row | dict.fromkeys(("chosen", "rejected", "messages"), other) for row in rows]}
    assert_same(*train_rebuilding(tmp_path, spec | {"data": mixed}, catalog, at=()), expected(spec))
