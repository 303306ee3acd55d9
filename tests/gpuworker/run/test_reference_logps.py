"""Which runs share a reference's precomputed log-probabilities, and that each still equals plain TRL."""

import pytest
from trl import DPOTrainer, KTOTrainer

from support import cases
from support.inprocess import train_rebuilding
from support.plain import assert_same, plain_trl
from tunefleet_gpuworker.trainers import compat

OTHER_SHAPE = {"r": 2, "target_modules": ["q_proj"]}


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or original(*arguments))
    return calls


@pytest.mark.parametrize(
    ("trainer", "common", "variations"),
    [
        (
            "dpo",
            {},
            [
                ({"learning_rate": 0.01, "beta": 0.5, "loss_type": "ipo", "seed": 7, "lora": OTHER_SHAPE}, True),
                ({"per_device_train_batch_size": 3}, False),
                ({"ld_alpha": 0.5}, False),
            ],
        ),
        ("dpo", {"lora": None, "has_dropout": True}, [({"beta": 0.5}, True), ({"seed": 7}, False)]),
        (
            "kto",
            {"precompute_ref_batch_size": 2},
            [({"desirable_weight": 2.0}, True), ({"per_device_train_batch_size": 2}, False)],
        ),
    ],
    ids=["dpo", "with dropout", "kto"],
)
def test_runs_share_the_values_where_those_are_equal(
    tmp_path, model, catalog, monkeypatch, trainer, common, variations
):
    make_case, trl_class = {"dpo": (cases.dpo_case, DPOTrainer), "kto": (cases.kto_case, KTOTrainer)}[trainer]
    common = common | {"precompute_ref_log_probs": True, "max_steps": 2}
    if common.pop("has_dropout", False):
        compute = trl_class.compute_ref_log_probs
        monkeypatch.setattr(trl_class, "compute_ref_log_probs", lambda own, net, rows: compute(own, net.train(), rows))
        common["disable_dropout"] = False
    batches = counting(monkeypatch, trl_class, "compute_ref_log_probs")
    hashes = counting(monkeypatch, compat, "hash_weights")
    for changes, is_shared in [({}, False), *variations]:
        spec = {"trainer": trainer, "model": model} | make_case(**common | changes)
        expected = plain_trl(spec)
        batches.clear()
        hashes.clear()
        assert_same(*train_rebuilding(tmp_path, spec, catalog), expected)
        assert (not batches, len(hashes)) == (is_shared, 1), changes
