"""Specs whose runs take several devices: what is accepted, refused and warned of, and what a clone may change."""

import pytest

from support import functions, tiny
from tunefleet import InputError, choice
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec import optimizers
from tunefleet_common.spec.cloning import clone_values, warm_faults
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.plan import make_plan

ONE = {"trainer": "sft", "model": "some/model", "data": {"train": tiny.rows(4), "eval": tiny.rows(2, seed=1)}}
TWO = ONE | {"devices_per_run": 2}
GRPO = {"trainer": "grpo", "rewards": [functions.distinct_letters]}
INT8 = {"model": {"name": "some/model", "quantization": "int8"}, "lora": {}}


def ddp(**args):
    return TWO | {"args": args}


def fsdp(config=None, **args):
    return ddp(**{"fsdp": True} | args | ({} if config is None else {"fsdp_config": config}))


@pytest.fixture
def plan(catalog):
    def make(spec):
        with stage(load_spec(spec), catalog) as staged:
            return make_plan(staged.spec, catalog)

    return make


def test_the_devices_can_be_chosen_and_label_each_run(plan):
    made = plan(ONE | {"devices_per_run": choice(1, 2), "configs": [{}, {"devices_per_run": 4}]})
    assert params_of(made.runs) == [{"devices_per_run": count} for count in (1, 2, 4)]
    assert params_of(plan(TWO).runs) == [{}]


def test_writing_one_device_out_changes_nothing(plan):
    written, left_out = plan(ONE | {"devices_per_run": 1}), plan(ONE)
    assert (written.template, written.runs) == (left_out.template, left_out.runs)


@pytest.mark.parametrize(
    "spec",
    [
        ddp(ddp_backend="gloo", ddp_bucket_cap_mb=5, ddp_find_unused_parameters=True, optim="adamw_8bit"),
        ddp(fsdp=False) | INT8,
        fsdp(ddp_timeout=60, optim="sgd"),
        fsdp(fsdp="full_shard auto_wrap"),
        fsdp(fsdp=["shard_grad_op"]),
        fsdp({"fsdp_version": 2, "fsdp_reshard_after_forward": "false", "xla": False}),
        fsdp({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}),
        fsdp({"transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}),
        fsdp({"activation_checkpointing": True}, activation_checkpointing=False),
        fsdp({"activation_checkpointing": True}, gradient_checkpointing=False),
        ddp(per_device_train_batch_size=4, per_device_eval_batch_size=4) | GRPO,
        ddp(per_device_train_batch_size=2, gradient_accumulation_steps=2) | GRPO,
        ddp(per_device_train_batch_size=1, steps_per_generation=4) | GRPO,
        ddp(per_device_train_batch_size=3, generation_batch_size=24) | GRPO,
        ONE | {"args": {"optim": "lomo"}},
    ],
)
def test_what_plain_trl_can_do_is_accepted_without_a_warning(plan, spec):
    assert plan(spec).warnings == []


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ONE | {"devices_per_run": 0}, "devices_per_run: expected greater than 0"),
        (ONE | {"devices_per_run": 65}, "devices_per_run: expected less than or equal to 64"),
        (ONE | {"devices_per_run": True}, "devices_per_run: expected a valid integer"),
        (fsdp() | {"devices_per_run": choice(1, 2)}, "Set devices_per_run to 2 or more"),
        (fsdp(fsdp="hybrid_shard"), "args.fsdp: only FSDP1 has hybrid_shard"),
        (fsdp(fsdp="true"), "args.fsdp: unknown value 'true'"),
        (fsdp(fsdp=[{}]), "args.fsdp: unknown value"),
        (fsdp(fsdp=2), "args.fsdp: expected true or false"),
        (fsdp("fsdp.json"), "Write its content here"),
        (fsdp({"fsdp_version": 1}), "args.fsdp_config.fsdp_version: the fleet shards only with FSDP2"),
        (fsdp({"xla": True}), "args.fsdp_config.xla: this is for XLA"),
        (fsdp({"reshard_after_foward": True}), "Did you mean 'reshard_after_forward'?"),
        (fsdp({"fsdp_offload_params": True}), "Did you mean 'cpu_offload'?"),
        (fsdp({"reshard_after_forward": "full_shard"}), "expected true or false"),
        (fsdp({"cpu_offload": "false"}), "expected true or false, but got text"),
        (fsdp({"auto_wrap_policy": "no_wrap"}), "Did you mean 'NO_WRAP'?"),
        (fsdp({"min_num_params": "many"}), "expected a number"),
        (fsdp({"transformer_layer_cls_to_wrap": [1]}), "expected the names of classes"),
        (fsdp({"state_dict_type": "LOCAL_STATE_DICT"}), "FSDP2 takes only"),
        (fsdp({"state_dict_type": "SHARDED_STATE_DICT"}, save_only_model=True), "args.save_only_model"),
        (fsdp({"activation_checkpointing": True}), "which TRL turns on by default. Set that to false."),
        (fsdp() | INT8, "model.quantization: FSDP2 cannot shard int8 weights"),
        (fsdp(precompute_ref_log_probs=True) | {"trainer": "dpo", "lora": {}}, "or name a reference"),
        (fsdp(optim="paged_adamw_8bit"), "paged_adamw_8bit cannot train with args.fsdp"),
        (fsdp(optim="adafactor"), "Use adamw_torch_fused"),
        (ddp(optim="galore_adamw_layerwise", optim_target_modules=["mlp"]), "only on one device. Use galore_adamw."),
        (ddp(optim="lomo"), "models drift apart"),
        (ddp(ddp_backend="mpi"), "args.ddp_backend: the fleet's workers talk over nccl or gloo"),
        (ddp(deepspeed="ds.json"), "which devices_per_run and args.fsdp turn on"),
        (ddp(per_device_train_batch_size=3, accelerator_config={"split_batches": True}), "among 2 devices"),
        (ddp(per_device_eval_batch_size=2) | GRPO, "whole groups of 8 generations. Use a multiple of 4."),
        (ddp(per_device_train_batch_size=2) | GRPO, "2 devices x 2 completions = 4 at once"),
        (ddp(generation_batch_size=8) | GRPO, "Use a multiple of 16."),
        (ddp(generation_batch_size=16, steps_per_generation=1) | GRPO, "Keep one of them"),
        (ddp(per_device_train_batch_size="4", num_generations=0) | GRPO, "Use a value above 0"),
    ],
)
def test_the_rest_is_refused_with_its_cause_and_its_fix(plan, spec, message):
    with pytest.raises(InputError) as raised:
        plan(spec)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (ONE | {"args": {"ddp_backend": "mpi"}}, "args.ddp_backend does nothing without a devices_per_run of 2"),
        (ddp(fsdp_config={"version": 2}), "args.fsdp_config does nothing without fsdp: true."),
        (ddp(local_rank=1), "the fleet gives each device its rank"),
        (fsdp(ddp_bucket_cap_mb=5), "args.fsdp replaces DDP"),
        (fsdp({"fsdp_use_orig_params": True}), "only FSDP1 reads it"),
        (fsdp({"min_num_params": 10}), "without auto_wrap_policy: SIZE_BASED_WRAP"),
        (fsdp({"cpu_ram_efficient_loading": True}), "saves no memory"),
        (fsdp({"state_dict_type": "SHARDED_STATE_DICT"}), "the fleet writes checkpoints and models itself"),
    ],
)
def test_a_setting_that_does_nothing_is_warned_of(plan, spec, message):
    (warning,) = plan(spec).warnings
    assert message in warning


def test_each_optimizer_that_groups_refuse_is_one_that_a_single_device_takes():
    assert {*optimizers.REFUSED_UNDER_DDP, *optimizers.REFUSED_UNDER_FSDP} <= optimizers.EXACT.keys()


@pytest.mark.parametrize(
    ("parent", "changes"),
    [
        (ONE, {"devices_per_run": 2}),
        (TWO, {"devices_per_run": 1}),
        (TWO, {"args.fsdp": True}),
        (TWO, {"args.accelerator_config.split_batches": True}),
        (fsdp(), {"args.fsdp_config.auto_wrap_policy": "NO_WRAP"}),
    ],
)
def test_a_weights_clone_may_be_divided_in_another_way_and_a_state_clone_may_not(plan, parent, changes):
    (before,) = plan(parent).runs
    after = RunConfig.model_validate(clone_values(before, changes) | {"trainer": "sft"})
    assert list(warm_faults(before, after, "weights")) == []
    assert [".".join(fault.path) for fault in warm_faults(before, after, "state")] == list(changes)
