"""TRL's and PEFT's configuration objects, and their dumps, as a spec's `args` and `lora`."""

import dataclasses
import io
import json

import pytest
import torch
import trl
from peft import LoraConfig
from ruamel.yaml import YAML
from transformers import BitsAndBytesConfig, TrainingArguments
from trl import DPOConfig, GRPOConfig, SFTConfig

from support import cases
from support.inprocess import train_rebuilding
from support.plain import assert_same
from tunefleet import InputError, choice
from tunefleet.operations.steering import _without_objects
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec.cloning import clone_values
from tunefleet_common.spec.pasted_settings import translate_run
from tunefleet_common.spec.plan import make_plan
from tunefleet_common.spec.trainers import TRAINERS

NO_BF16 = {"bf16": False}


def spec_of(trainer, **more):
    info = TRAINERS[trainer]
    needs = {"rewards": ["json:dumps"]} if info.takes_rewards else {}
    needs |= {"teacher": "c/d"} if info.takes_teacher else {}
    return (
        {"name": "sweep", "trainer": trainer, "model": "a/b", "data": {"train": {"hub": "a/rows"}, "eval": 0.1}}
        | needs
        | more
    )


@pytest.fixture
def plan(catalog):
    def make(trainer="sft", **more):
        with stage(load_spec(spec_of(trainer, **more)), catalog) as staged:
            return make_plan(json.loads(json.dumps(staged.spec)), catalog)

    return make


def through_yaml(values):
    text = io.StringIO()
    YAML(typ="safe").dump(values, text)
    return text.getvalue()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_config_is_reduced_to_what_was_set(plan, catalog, trainer):
    chosen = NO_BF16 | {"learning_rate": 0.5, "max_steps": 3}
    config = getattr(trl, f"{TRAINERS[trainer].trl_name}Config")(output_dir="out", use_cpu=True, **chosen)
    made = plan(trainer, args=config)
    assert (made.runs[0].args, made.warnings) == (chosen, [])
    over_http = make_plan(
        json.loads(json.dumps(spec_of(trainer, args=config.to_dict()) | {"rewards": made.values[0].get("rewards")})),
        catalog,
    )
    assert over_http.values == made.values
    assert [each for each in over_http.warnings if not each.startswith("to_dict() hides")] == []


@pytest.mark.parametrize(
    ("trainer", "chosen"),
    [
        ("sft", {"eval_strategy": "steps", "logging_steps": 2, "gradient_checkpointing": False, "eos_token": "<e>"}),
        ("sft", {"save_steps": 7, "accelerator_config": {"even_batches": False}, "pad_to_multiple_of": 8}),
        (
            "sft",
            {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "torch_compile_mode": "default"},
        ),
        ("sft", {"fp16": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}, "warmup_steps": 0.1}),
        ("dpo", {"loss_type": "ipo", "bf16": True}),
        ("grpo", {"gradient_accumulation_steps": 2, "loss_type": "cispo", "scale_rewards": False}),
        ("grpo", {"generation_batch_size": 32}),
        ("rloo", {"steps_per_generation": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_worker_builds_the_same_config_again(plan, trainer, chosen):
    config_class = getattr(trl, f"{TRAINERS[trainer].trl_name}Config")
    config = config_class(use_cpu=True, **chosen)
    made = plan(trainer, args=config)
    assert config_class(use_cpu=True, **made.runs[0].args) == config
    assert made.warnings == []


def test_plain_training_arguments_keep_their_own_defaults(plan):
    (run,) = plan(args=TrainingArguments()).runs
    assert run.args == NO_BF16 | {"learning_rate": 5e-5, "logging_steps": 500, "activation_checkpointing": False}


def test_an_object_trains_the_weights_of_its_arguments(tmp_path, spec, catalog, expected):
    given = SFTConfig(use_cpu=True, **NO_BF16 | spec["args"])
    assert_same(*train_rebuilding(tmp_path, spec | {"args": given}, catalog, at=()), expected(spec))


def test_a_dump_in_a_file_can_be_changed_with_set(tmp_path, catalog):
    dump = GRPOConfig(seed=1, **NO_BF16).to_dict()
    (tmp_path / "a.yaml").write_text(
        through_yaml(spec_of("grpo", args=dump, configs=[{}, {"args": dump | {"seed": 2}}]))
    )
    source = load_spec(tmp_path / "a.yaml", ["args.gradient_accumulation_steps=4", "args.save_steps=500"])
    with stage(source, catalog) as staged:
        runs = make_plan(staged.spec, catalog).runs
    changed = NO_BF16 | {"gradient_accumulation_steps": 4, "save_steps": 500}
    assert [run.args for run in runs] == [changed | {"seed": 1}, changed | {"seed": 2}]


def test_an_object_replaces_the_shared_args_and_a_mapping_merges_with_it(plan):
    shared = SFTConfig(learning_rate=0.5, **NO_BF16)
    made = plan(args=shared, configs=[{"args": SFTConfig(seed=1, **NO_BF16)}, {"args": {"seed": 2}}])
    assert [run.args for run in made.runs] == [NO_BF16 | {"seed": 1}, NO_BF16 | {"seed": 2, "learning_rate": 0.5}]


def test_model_init_kwargs_go_to_the_model_of_their_own_run(plan):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loading = {"dtype": torch.bfloat16, "device_map": "auto", "quantization_config": quantization}
    made = plan(args=choice(SFTConfig(model_init_kwargs=loading, **NO_BF16), SFTConfig(**NO_BF16)), lora={})
    assert [run.model.dtype for run in made.runs] == ["bfloat16", None]
    assert [run.model.kwargs for run in made.runs] == [{"quantization_config": quantization.to_dict()}, {}]
    assert [run.args for run in made.runs] == [NO_BF16, NO_BF16]
    assert loading["quantization_config"] is quantization


def test_what_describes_the_clients_process_is_not_sent(catalog):
    config = SFTConfig(output_dir="mine", hub_token="secret", report_to="tensorboard", **NO_BF16)
    with stage(load_spec(spec_of("sft", args=config)), catalog) as staged:
        made = make_plan(staged.spec, catalog)
    assert "secret" not in json.dumps(staged.spec)
    assert (made.runs[0].args, made.settings.trackers) == (NO_BF16, ["mlflow", "tensorboard"])


def test_a_dump_says_that_it_hides_tokens(plan):
    made = plan(args=SFTConfig(eos_token="<e>", **NO_BF16).to_dict())
    assert made.runs[0].args == NO_BF16
    assert [each.startswith("to_dict() hides args.eos_token and args.pad_token") for each in made.warnings] == [True]


def test_a_generation_batch_is_derived_for_the_runs_devices(plan):
    assert plan("grpo", args=GRPOConfig(**NO_BF16), devices_per_run=2).runs[0].args == NO_BF16
    made = plan("grpo", args=GRPOConfig(generation_batch_size=32, **NO_BF16), devices_per_run=2)
    assert made.runs[0].args == NO_BF16 | {"steps_per_generation": 4}
    assert "the generation batch grows with devices_per_run" in made.warnings[0]


def test_a_dump_of_an_older_release_works(plan):
    older = {"warmup_ratio": 0.1, "evaluation_strategy": None, "no_cuda": False, "past_index": -1, "fsdp": []}
    older |= {"fsdp_config": {"min_num_params": 0, "xla": False}, "push_to_hub_token": "<PUSH_TO_HUB_TOKEN>"}
    (run,) = plan(args=SFTConfig(**NO_BF16).to_dict() | older).runs
    assert run.args == NO_BF16 | {"warmup_steps": 0.1}


@pytest.mark.parametrize(
    ("trainer", "args", "message"),
    [
        ("sft", lambda: DPOConfig(**NO_BF16), "args: this is TRL's DPOConfig, but trainer is sft"),
        ("kto", lambda: DPOConfig(**NO_BF16).to_dict(), "Give TRL's KTOConfig, or set trainer to dpo."),
        ("rloo", lambda: GRPOConfig(**NO_BF16).to_dict(), "this is TRL's GRPOConfig"),
        ("sft", lambda: SFTConfig(**NO_BF16).to_dict() | {"sed": 1}, "Did you mean 'seed'?"),
        ("sft", lambda: SFTConfig(**NO_BF16).to_dict() | {"gradient_checkpointing": False}, "is its newer name"),
        ("grpo", lambda: GRPOConfig(**NO_BF16).to_dict() | {"per_device_train_batch_size": 16}, "has changed since"),
    ],
)
def test_a_config_that_cannot_be_meant_gets_one_fault(plan, trainer, args, message):
    with pytest.raises(InputError) as raised:
        plan(trainer, args=args())
    assert [message in str(fault) for fault in raised.value.faults] == [True]


@dataclasses.dataclass
class ScriptConfig(SFTConfig):
    learning_rate: float = 0.5
    alpha: float = 1.0


def test_a_subclasss_own_fields_are_left_out_under_a_stock_trainer(plan, capsys):
    (run,) = plan(args=ScriptConfig(**NO_BF16)).runs
    assert run.args == NO_BF16 | {"learning_rate": 0.5}
    assert capsys.readouterr().err.count("does not read them: alpha") == 1


def test_a_users_class_gets_its_fields_even_where_they_have_trls_defaults(plan):
    config = ScriptConfig(use_cpu=True, learning_rate=SFTConfig.learning_rate, alpha=2.0)
    made = plan(args=config, trainer_class="json:JSONDecoder")
    assert ScriptConfig(use_cpu=True, **made.runs[0].args) == config
    assert made.warnings == []


def test_a_clone_takes_all_that_its_objects_say(plan, catalog):
    (parent,) = plan(args={"learning_rate": 0.5}, lora={"r": 2}).runs
    changes = {"args": SFTConfig(seed=1, **NO_BF16), "args.max_steps": 3, "lora": LoraConfig(r=8)}
    spec = clone_values(parent, _without_objects(changes, parent)) | {"trainer": "sft"}
    with stage(load_spec(spec), catalog) as staged:
        sent = json.loads(json.dumps({key: staged.spec[key] for key in ("args", "lora")}))
    values = translate_run("sft", clone_values(parent, sent), catalog).spec
    assert (values["args"], values["lora"]) == (NO_BF16 | {"seed": 1, "max_steps": 3}, {"r": 8})


def test_a_lora_configs_dump_and_its_saved_file_give_the_same_adapter(plan, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", **cases.LORA)
    made = plan(lora=config.to_dict())
    assert (LoraConfig(**made.runs[0].lora), made.warnings) == (config, [])
    dataclasses.replace(config, inference_mode=True, base_model_name_or_path="c/d").save_pretrained(tmp_path)
    made = plan(lora=json.loads((tmp_path / "adapter_config.json").read_text()))
    assert LoraConfig(**made.runs[0].lora) == config
    assert ["a new adapter of that shape" in each for each in made.warnings] == [True]


def test_a_lora_config_whose_default_the_shared_lora_overrules_gets_a_warning(plan, capsys):
    made = plan(lora={"r": 2, "target_modules": ["q_proj"]}, configs=[{"lora": LoraConfig(r=8, lora_alpha=4)}])
    assert made.runs[0].lora == {"r": 2, "target_modules": ["q_proj"], "lora_alpha": 4}
    assert "has PEFT's default for r, so the value of the shared lora counts" in capsys.readouterr().err
