"""Restoring from a snapshot, at every step boundary, and what happens if part of one is dropped."""

import inspect
from collections import defaultdict

import pytest
import torch
from transformers import Trainer
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

from support import cases, tiny
from support.inprocess import train_rebuilding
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
    ],
)
def test_any_step_is_a_valid_place_to_hand_over(tmp_path, folders, catalog, expected, family, name):
    trainer, configs = cases.FAMILIES[family]
    spec = {"trainer": trainer, "model": folders["model"], **configs(folders)[name]}
    assert_same(*train_rebuilding(tmp_path, spec, catalog), expected(spec))


def drop_moments(rest):
    rest["learned"]["moments"] = {}


def drop_schedule(rest):
    rest["learned"]["schedule"]["last_epoch"] = 0


def drop_generators(rest):
    rest["rng"] = get_rng()


def drop_data_position(rest):
    rest["position"]["batches"] -= 1


def drop_logged_loss(rest):
    rest["trainer"]["_tr_loss"].zero_()


def drop_logged_metrics(rest):
    rest["trainer"]["_metrics"]["train"] = defaultdict(list)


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
        drop(state.rest)
        return state

    spec = {"trainer": "sft", "model": model, **cases.SFT["logging window"]}
    result = train_rebuilding(tmp_path, spec, catalog, at={3}, tamper=tamper)
    with pytest.raises(AssertionError, match=f"the {what} differ"):
        assert_same(*result, expected(spec))


HOOKS = {
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_train_sampler": "train_dataset",
    "_load_rng_state": "checkpoint",
    "_save_checkpoint": "model trial",
    "get_batch_samples": "epoch_iterator num_batches device",
    "get_resumed_dataloader": "dataloader num_batches",
}


@pytest.mark.parametrize("hook", HOOKS)
def test_the_private_hooks_have_not_moved(hook):
    assert list(inspect.signature(getattr(Trainer, hook)).parameters)[1:] == HOOKS[hook].split()


@pytest.mark.parametrize(
    ("trainer", "names"),
    [
        (SFTTrainer, "self._metrics self._total_train_tokens self._prepare_dataset get_peft_model("),
        (DPOTrainer, "self._precompute_model_hash self._precompute_ref_logps dataset._get_cache_file_path"),
        (GRPOTrainer, "self._step self._buffered_inputs self._last_world_entropy self._logs create_model_from_path"),
    ],
)
def test_trls_private_names_have_not_moved(trainer, names):
    source = inspect.getsource(trainer)
    assert [name for name in names.split() if name not in source] == []


@pytest.mark.parametrize("chat", [False, True])
def test_columns_that_are_not_read_do_not_decide_whether_a_row_is_a_chat(spec, catalog, expected, tmp_path, chat):
    rows = list(map(tiny.as_chat, cases.TRAIN)) if chat else cases.TRAIN
    other = "plain text" if chat else tiny.as_chat(cases.TRAIN[0])["completion"]
    spec |= {"data": {"train": rows}, "args": spec["args"] | {"max_steps": 2}}
    mixed = {"train": [row | dict.fromkeys(("chosen", "rejected", "messages"), other) for row in rows]}
    assert_same(*train_rebuilding(tmp_path, spec | {"data": mixed}, catalog, at=()), expected(spec))
