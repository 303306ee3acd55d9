"""What is said about a key that a spec does not have: removed keys, other trainers' keys, and other tools' files."""

import re

import pytest

from tunefleet_common.errors import SpecError, dotted, suggest
from tunefleet_common.spec import renamed_settings
from tunefleet_common.spec.config import Metrics, ModelSpec
from tunefleet_common.spec.data_spec import DataSpec, HubData
from tunefleet_common.spec.plan import RUN_KEYS, make_plan
from tunefleet_common.spec.policies import Cadence
from tunefleet_common.spec.removed_keys import removed_keys
from tunefleet_common.spec.sweep_settings import SweepSettings
from tunefleet_common.spec.trainers import TRAINERS
from tunefleet_common.spec.unknown_keys import OTHER_NAMES, explain_field, explain_top_level

AXOLOTL = {
    "base_model": "NousResearch/Llama-3.2-1B", "load_in_4bit": True, "strict": False, "val_set_size": 0.1,
    "datasets": [{"path": "teknium/GPT4-LLM-Cleaned", "type": "alpaca"}], "dataset_prepared_path": "last_run_prepared",
    "adapter": "qlora", "sequence_len": 2048, "sample_packing": True, "lora_r": 32, "lora_alpha": 16,
    "micro_batch_size": 2, "num_epochs": 1, "optimizer": "adamw_bnb_8bit", "learning_rate": 0.0002,
    "flash_attention": True, "warmup_ratio": 0.1, "evals_per_epoch": 4, "loss_watchdog_patience": 3,
}  # fmt: skip
LLAMA_FACTORY = {
    "model_name_or_path": "a/b", "stage": "dpo", "do_train": True, "finetuning_type": "lora", "lora_rank": 8,
    "lora_target": "all", "pref_beta": 0.1, "dataset": "dpo_en_demo", "template": "llama3", "cutoff_len": 2048,
    "overwrite_cache": True, "plot_loss": True, "output_dir": "saves/lora",
}  # fmt: skip
TRL_SCRIPT = {"model_name_or_path": "a/b", "dataset_name": "trl-lib/Capybara", "torch_dtype": "auto", "packing": True}


@pytest.fixture
def faults(catalog):
    def of(trainer="sft", whole=None, **change):
        spec = {"trainer": trainer, "model": "a/b", "data": {"train": {"hub": "a/rows"}}}
        needs = {"rewards": [{"call": "json:dumps"}]} if trainer in ("grpo", "rloo") else {}
        with pytest.raises(SpecError) as raised:
            make_plan({"name": "sweep"} | (whole or spec | needs | change), catalog)
        return [str(fault) for fault in raised.value.faults]

    return of


@pytest.mark.parametrize(
    ("trainer", "args", "message"),
    [
        ("dpo", {"force_use_ref_model": True}, "has removed it. A model in reference is always used"),
        ("dpo", {"rpo_alpha": 1.0}, "args.loss_type to [sigmoid, sft]"),
        ("dpo", {"max_prompt_length": 512}, "Set args.max_length"),
        ("dpo", {"loss_type": "kto_pair"}, "Set trainer to kto"),
        ("grpo", {"max_prompt_length": 512}, "has removed it. Prompts are no longer cut"),
        ("grpo", {"max_length": 512}, "but not of GRPOConfig. Set args.max_completion_length."),
        ("rloo", {"total_episodes": 512}, "Set args.max_steps"),
        ("kto", {"desirable_weight": -1}, "is negative"),
        (
            "sft",
            {"desirable_weight": 1},
            "a field of KTOConfig, but not of SFTConfig. Remove it, or set trainer to kto",
        ),
        ("sft", {"teacher_model_name_or_path": "c/d"}, "a field of DistillationConfig"),
        ("sft", {"warmup": 5}, "Did you mean 'warmup_steps'?"),
        ("sft", {"model": "a/b"}, "Move it to the top of the spec."),
        ("sft", {"lora_r": 8}, "In a spec, this is lora.r."),
        ("sft", {"peft_config": {}}, "In a spec, this is lora."),
        ("sft", {"max_new_tokens": 8}, "SFTConfig has no field by that name, or by one like it."),
        ("sft", {"force_use_ref_model": True}, "SFTConfig has no field by that name"),
        ("sft", {"loss_watchdog_patience": 3}, "SFTConfig has no field by that name"),
    ],
)
def test_a_wrong_argument_gets_one_precise_message(faults, trainer, args, message):
    (fault,) = faults(trainer, args=args)
    assert message in fault


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sequence_len": 8}, "sequence_len: unknown key. In a spec, this is args.max_length."),
        ({"warmup_ratio": 0.1}, "In a spec, this is args.warmup_steps."),
        ({"torch_dtype": "auto"}, "In a spec, this is model.dtype."),
        ({"trainer": "orpo"}, "there is no trainer 'orpo'. The nearest is trainer: dpo with args.loss_type"),
        ({"strict": False}, "strict: unknown key. The keys are: args, baselines, budget, cadence,"),
        ({"data": {"train": {"hub": "a/b"}, "val_size": 0.1}}, "In a spec, this is data.eval."),
        ({"model": {"name": "a/b", "rope_scaling": {}}}, "Further arguments of from_pretrained go under kwargs."),
    ],
)
def test_a_misplaced_key_is_shown_its_place(faults, change, message):
    (fault,) = faults(**change)
    assert message in fault


@pytest.mark.parametrize(
    ("file", "parts"),
    [
        (AXOLOTL, ["for Axolotl", "sequence_len -> args.max_length", "Under lora, by the same names: lora_alpha\n"]),
        (AXOLOTL, ["Without a counterpart: strict, dataset_prepared_path, loss_watchdog_patience"]),
        (LLAMA_FACTORY, ["for LLaMA-Factory", "pref_beta -> args.beta", "model_name_or_path -> model.name"]),
        (TRL_SCRIPT, ["for one of TRL's scripts", "dataset_name -> data.train.hub", "same names: packing"]),
    ],
)
def test_another_tools_file_gets_one_message_with_the_place_of_each_key(faults, catalog, file, parts):
    (fault,) = faults(whole=file)
    assert [part for part in parts if part not in fault] == []
    assert list(missing_keys(fault, file.get("stage", "sft"), catalog)) == []


def missing_keys(message, trainer, catalog):
    """The keys that `message` names, and that a spec for `trainer` does not have."""
    models = dict.fromkeys(("model", "reference", "teacher"), ModelSpec)
    classes = models | {"data": DataSpec, "metrics": Metrics, "cadence": Cadence}
    blocks = {"args": catalog[trainer], "lora": catalog["lora"]} | {key: classes[key].model_fields for key in classes}
    for block, key, inner in re.findall(r"(?<![\w.])([a-z_]+)\.(\w+)(?:\.(\w+))?", message):
        if key not in blocks.get(block, ()) or (block == "data" and inner and inner not in HubData.model_fields):
            yield f"{block}.{key}"


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_key_that_a_message_suggests_exists(catalog, trainer):
    tables = [
        getattr(renamed_settings, name) for name in ("ARGS", "ARGS_OF_RLOO", "LOADING", "BESIDE_THE_NAME", "LORA")
    ]
    keys = {key for table in (*tables, OTHER_NAMES, *map(removed_keys, TRAINERS), *catalog.values()) for key in table}
    top = [*RUN_KEYS, *SweepSettings.model_fields]
    for key in keys:
        messages = {} if key in top else {"": explain_top_level(key, top, trainer, catalog)}
        for block, fields in (("args", catalog[trainer]), ("lora", catalog["lora"])):
            if key not in fields:
                messages[block] = explain_field(block, key, fields, trainer, catalog)
        for block, message in messages.items():
            assert list(missing_keys(message, trainer, catalog)) == [], message
            known = {"": top, "args": catalog[trainer], "lora": catalog["lora"]}[block]
            assert {name.split(".")[0] for name in re.findall(r"Did you mean '(.*)'", message)} <= set(known), message
            assert set(re.findall(r"this is (\w+)\.(?: |$)", message)) <= set(top), message


def test_each_translation_leads_to_a_key_that_exists(catalog):
    for table in (renamed_settings.ARGS, renamed_settings.ARGS_OF_RLOO, renamed_settings.LORA):
        for key, move in table.items():
            assert key not in catalog["rloo"]
            target = dotted(move.to or ())
            assert any(not list(missing_keys(target, trainer, catalog)) for trainer in ("sft", "rloo")), key


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_key_that_is_said_to_be_removed_is_gone(catalog, trainer):
    assert removed_keys(trainer).keys() & catalog[trainer].keys() == set()


def test_nothing_far_fetched_is_suggested_among_many_names(catalog):
    assert "Did you mean" not in suggest("force_use_ref_model", catalog["dpo"])
    assert suggest("lerning_rate", catalog["dpo"]) == "Did you mean 'learning_rate'?"
