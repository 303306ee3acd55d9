"""Settings that are pasted from scripts and tutorials, under older names or in another place than a spec has."""

import json
import math

import pytest
from transformers import BitsAndBytesConfig, TrainingArguments
from transformers.quantizers import AutoQuantizationConfig

from tunefleet import InputError
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet.submit.submission import explaining
from tunefleet_common.spec.cloning import clone_values, pasted_warnings, warm_faults
from tunefleet_common.spec.pasted_settings import translate_run
from tunefleet_common.spec.plan import make_plan
from tunefleet_controller.sweeps import submissions

HEAD = {"trainer": "sft", "model": "a/b", "lora": "{}", "data": "{train: {hub: a/rows}}"}
GRPO = "trainer: grpo\nrewards: [json:dumps]\n"
RANDOM = "search: {method: random, trials: 2}\n"


@pytest.fixture
def plan(tmp_path, catalog, monkeypatch):
    """Plans `text`, with those keys of `HEAD` after it that it lacks, as the client and then the controller do."""
    monkeypatch.chdir(tmp_path)

    def make(text, *overrides):
        rest = [f"{key}: {value}" for key, value in HEAD.items() if f"\n{key}:" not in f"\n{text}"]
        (tmp_path / "spec.yaml").write_text("\n".join([text, *rest]))
        source = load_spec("spec.yaml", overrides)
        with explaining(source), stage(source, catalog) as staged:
            return make_plan(json.loads(json.dumps(staged.spec)), catalog)

    return make


def model(text):
    return f"model: {{name: a/b, {text}}}\n"


def quantized(text):
    return model(f"kwargs: {{quantization_config: {{{text}}}}}")


@pytest.mark.parametrize(
    ("pasted", "native"),
    [
        ("args: {warmup_ratio: 0.1}", "args: {warmup_steps: 0.1}"),
        ("args: {warmup_ratio: 0.1, warmup_steps: 0}", "args: {warmup_steps: 0.1}"),
        ("args: {warmup_ratio: 0.0, warmup_steps: 5}", "args: {warmup_steps: 5}"),
        ("args: {warmup_ratio: {choice: [0, 0.1]}}", "args: {warmup_steps: {choice: [0, 0.1]}}"),
        (RANDOM + "args: {warmup_ratio: {uniform: [0, 0.2]}}", RANDOM + "args: {warmup_steps: {uniform: [0, 0.2]}}"),
        ("args: {evaluation_strategy: 'no', max_seq_length: 64}", "args: {eval_strategy: 'no', max_length: 64}"),
        ("args: {choice: [{max_seq_length: 8}, {seed: 1}]}", "args: {choice: [{max_length: 8}, {seed: 1}]}"),
        ("args: {group_by_length: true}", "args: {train_sampling_strategy: group_by_length}"),
        ("args: {logging_dir: logs, seed: 1}", "args: {seed: 1}"),
        ("args: {torch_dtype: bfloat16}", model("dtype: bfloat16")),
        (model("torch_dtype: torch.float16, dtype: float16"), model("dtype: float16")),
        (model("kwargs: {torch_dtype: {choice: [auto, bf16]}}"), model("dtype: {choice: [auto, bfloat16]}")),
        (model("kwargs: {device_map: auto, revision: v1}"), model("revision: v1")),
        ("model: {model_name_or_path: a/b, model_revision: v1}", model("revision: v1")),
        (model("use_flash_attention_2: true"), model("kwargs: {attn_implementation: flash_attention_2}")),
        (
            "args: {model_init_kwargs: {dtype: auto, use_cache: false}}",
            model("dtype: auto, kwargs: {use_cache: false}"),
        ),
        (model("load_in_4bit: true"), quantized("load_in_4bit: true")),
        (model("load_in_8bit: true, load_in_4bit: false"), quantized("load_in_8bit: true")),
        (model("load_in_4bit: true, quantization: nf4"), model("quantization: nf4")),
        (model("load_in_4bit: false, bnb_4bit_quant_type: nf4"), ""),
        (
            "args: {load_in_4bit: true, bnb_4bit_quant_type: {choice: [nf4, fp4]}}",
            quantized("load_in_4bit: true, bnb_4bit_quant_type: {choice: [nf4, fp4]}"),
        ),
        (
            model("load_in_4bit: {choice: [true, false]}"),
            "model: {choice: [{name: a/b, kwargs: {quantization_config: {load_in_4bit: true}}}, a/b]}",
        ),
        (
            "lora: {lora_r: 4, use_gradient_checkpointing: unsloth, random_state: 3407}",
            "lora: {r: 4}\nargs: {activation_checkpointing: true}",
        ),
        (
            "trainer: dpo\nreference: {name: c/d, torch_dtype: auto}\nargs: {rpo_alpha: null, reference_free: false}",
            "trainer: dpo\nreference: {name: c/d, dtype: auto}",
        ),
        (
            "trainer: grpo\nrewards: [{model: {name: c/d, kwargs: {torch_dtype: auto}}}]",
            "trainer: grpo\nrewards: [{model: {name: c/d, dtype: auto}}]",
        ),
        (
            "trainer: rloo\nrewards: [json:dumps]\nargs: {rloo_k: 4, kl_coef: 0.1}",
            "trainer: rloo\nrewards: [json:dumps]\nargs: {num_generations: 4, beta: 0.1}",
        ),
        (
            "trainer: distillation\nargs: {teacher_model_name_or_path: c/d, teacher_model_revision: v1, "
            "teacher_model_init_kwargs: {torch_dtype: auto}}",
            "trainer: distillation\nteacher: {name: c/d, revision: v1, dtype: auto}",
        ),
        (
            "args: {max_length: 8}\nconfigs: [{args: {max_seq_length: 16}}, {}]",
            "args: {max_length: 8}\nconfigs: [{args: {max_length: 16}}, {}]",
        ),
    ],
)
def test_a_pasted_setting_makes_the_same_sweep_as_its_translation(plan, pasted, native):
    given, wanted = plan(pasted), plan(native)
    assert (given.runs, given.values, given.template) == (wanted.runs, wanted.values, wanted.template)
    assert given.pasted_warnings
    assert not wanted.pasted_warnings


def test_a_choice_of_args_keeps_each_option_with_its_own_model(plan):
    made = plan("args: {choice: [{seed: 1, torch_dtype: float16}, {seed: 2}]}\nlora: {r: {choice: [2, 4]}}")
    found = [(run.args["seed"], run.model.dtype, run.lora["r"]) for run in made.runs]
    assert found == [(1, "float16", 2), (1, "float16", 4), (2, None, 2), (2, None, 4)]


def test_an_option_that_asks_for_nothing_is_a_run_too(plan):
    made = plan(model("use_flash_attention_2: {choice: [false, true]}"))
    assert [run.model.kwargs for run in made.runs] == [{}, {"attn_implementation": "flash_attention_2"}]


def test_an_entry_adds_its_options_to_the_shared_load_in_4bit(plan):
    entries = "configs: [{model: {bnb_4bit_quant_type: nf4}}, {model: {quantization: int8}}]"
    first, second = (run.model for run in plan(model("load_in_4bit: true") + entries).runs)
    assert first.kwargs == {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    assert (second.quantization, second.kwargs) == ("int8", {})


@pytest.mark.parametrize("ratio", [0, 0.03, 0.5, 1, 1.0])
def test_a_warmup_ratio_gives_the_steps_that_it_used_to(plan, ratio):
    (run,) = plan(f"args: {{warmup_ratio: {ratio}}}").runs
    args = TrainingArguments(use_cpu=True, **run.args)
    for steps in (1, 7, 1000, 10**7):
        assert args.get_warmup_steps(steps) == math.ceil(steps * ratio)


def test_load_in_4bit_has_the_defaults_of_bitsandbytes(plan):
    made = plan(model("kwargs: {load_in_4bit: true}"))
    loaded = AutoQuantizationConfig.from_dict(made.runs[0].model.kwargs["quantization_config"])
    assert loaded.to_dict() == BitsAndBytesConfig(load_in_4bit=True).to_dict()
    assert (loaded.bnb_4bit_quant_type, loaded.bnb_4bit_use_double_quant) == ("fp4", False)
    assert "fp4, no double quantization" in made.warnings[0]


def test_a_warning_comes_once_however_many_runs_have_the_setting(plan):
    made = plan("args: {max_seq_length: {choice: [8, 8]}}\nconfigs: [{lora: {r: 2}}, {lora: {r: 4}}]")
    assert made.pasted_warnings == ["args.max_seq_length is read as args.max_length."]
    assert made.warnings.count(made.pasted_warnings[0]) == 1


def test_what_worked_before_keeps_its_keys(plan):
    factory = "model: {factory: json:dumps, kwargs: {torch_dtype: x, load_in_4bit: true, max_seq_length: 1}}\n"
    (run,) = plan(factory + "args: {gradient_checkpointing: false, report_to: wandb}").runs
    assert run.model.kwargs == {"torch_dtype": "x", "load_in_4bit": True, "max_seq_length": 1}
    assert run.args == {"gradient_checkpointing": False, "report_to": "wandb"}


def test_a_users_class_may_have_a_field_by_an_old_name(plan):
    trainer = "trainer: {class: json:JSONDecoder, base: sft}\n"
    (run,) = plan(trainer + "args: {max_seq_length: 8, max_length: 4, teacher_model_name_or_path: c/d}").runs
    assert (run.args, run.teacher.name) == ({"max_seq_length": 8, "max_length": 4}, "c/d")


@pytest.mark.parametrize(
    ("text", "trackers", "warning"),
    [
        ("args: {report_to: [tensorboard]}", ["mlflow", "tensorboard"], "is read as trackers: [mlflow, tensorboard]"),
        ("args: {report_to: wandb}\ntrackers: []", [], "args.report_to is not used"),
        ("args: {report_to: none}", ["mlflow"], "args.report_to is not used"),
        ("args: {report_to: comet_ml}", ["mlflow"], "comet_ml is not used"),
    ],
)
def test_report_to_adds_trackers_unless_the_spec_names_its_own(plan, text, trackers, warning):
    made = plan(text)
    assert made.settings.trackers == trackers
    assert [warning in each for each in made.warnings] == [True]


def test_a_tracker_that_only_report_to_names_need_not_be_installed(plan, monkeypatch):
    monkeypatch.setattr(submissions, "find_spec", lambda name: None if name == "wandb" else name)
    made = submissions._with_installed_trackers(plan("args: {report_to: [wandb, tensorboard]}"))
    assert made.settings.trackers == ["mlflow", "tensorboard"]
    assert made.warnings[-1].startswith("wandb gets no logs")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("args:\n  warmup_steps: 5\n  warmup_ratio: 0.1", "line 3: args.warmup_ratio: this is the same setting as"),
        ("args: {warmup_ratio: 10}", "args.warmup_ratio: expected a share of the run from 0 to 1"),
        (RANDOM + "args: {warmup_ratio: {randint: [0, 1]}}", "args.warmup_ratio: expected a share"),
        ("args: {warmup_ratio: {uniform: [0, 0.1]}}", "and args.warmup_ratio is a range"),
        ("args:\n  seed: 1\n  max_seq_length: 0", "line 3: args.max_seq_length: 0 is too small"),
        ("configs:\n- {}\n- args:\n    torch_dtype: int3", "line 4: args.torch_dtype: expected 'auto'"),
        ("configs:\n- args: {choice: [{dtype: auto}, {}]}\n- args:\n    sed: 1", "line 4: args.sed: unknown key"),
        ("configs:\n- args: {choice: [{dtype: auto}, {}]}\n- chunks: 2", "line 3: configs.1.chunks: this holds"),
        (model("dtype: auto") + "args: {torch_dtype: float16}", "the same setting as model.dtype, which is 'auto'"),
        (model("load_in_4bit: true, load_in_8bit: true"), "cannot both be true"),
        (model("load_in_8bit: true, quantization: nf4"), "model.load_in_8bit: model.quantization is nf4"),
        (model("load_in_4bit: false, quantization: nf4"), "model.load_in_4bit: model.quantization is nf4"),
        (model("load_in_4bit: yes"), "expected true or false, but got 'yes'"),
        (model("load_in_4bit: true") + "lora: null", "line 1: model.load_in_4bit: quantized weights cannot be trained"),
        (model("token: secret"), "model.token: a spec is stored and shown"),
        (model("kwargs: 3, load_in_4bit: true"), "which is not a mapping"),
        ("args: {model_init_kwargs: [1]}", "use model.dtype, model.revision and model.kwargs"),
        ("args: {model_init_kwargs: '{}'}", "use model.dtype, model.revision and model.kwargs"),
        (GRPO + "args: {max_seq_length: 8}", "args.max_seq_length: this version of TRL has removed it. Set args.max_c"),
    ],
)
def test_a_fault_names_the_key_and_the_line_that_the_user_wrote(plan, text, message):
    with pytest.raises(InputError) as raised:
        plan(text)
    assert message in str(raised.value)


def test_set_wins_under_either_name(plan):
    entries = "configs: [{args: {max_seq_length: 4}}, {args: {max_length: 2, seed: 1}}]"
    for key in ("max_length", "max_seq_length"):
        made = plan(f"args: {{max_seq_length: 8}}\n{entries}", f"args.{key}=16")
        assert [run.args["max_length"] for run in made.runs] == [16, 16]
    assert plan(model("dtype: auto"), "args.torch_dtype=float16").runs[0].model.dtype == "float16"
    with pytest.raises(InputError, match=r"^--set args\.max_seq_length: 0 is too small"):
        plan("", "args.max_seq_length=0")


@pytest.mark.parametrize(("before", "after"), [("flash_attention_2", None), ("eager", "eager")])
def test_a_switch_that_is_set_off_turns_off_only_its_own_value(plan, before, after):
    (run,) = plan(model(f"kwargs: {{attn_implementation: {before}}}"), "model.use_flash_attention_2=false").runs
    assert run.model.kwargs.get("attn_implementation") == after


def test_a_pasted_path_is_relative_to_the_spec(plan, tmp_path):
    (run,) = plan("trainer: distillation\nargs: {teacher_model_name_or_path: ./teacher}").runs
    assert run.teacher.name == str(tmp_path / "teacher")


def test_a_clones_change_wins_over_the_parent_under_either_name(plan, catalog):
    (parent,) = plan(model("dtype: auto, quantization: nf4") + "args: {warmup_steps: 5, report_to: none}").runs
    changes = {"args.warmup_ratio": 0.1, "model.torch_dtype": "float16", "model.load_in_8bit": True}
    values = translate_run("sft", clone_values(parent, changes), catalog).spec
    assert values["args"] == {"warmup_steps": 0.1, "report_to": "none"}
    assert (values["model"]["dtype"], values["model"].get("quantization")) == ("float16", None)
    assert values["model"]["kwargs"] == {"quantization_config": {"load_in_8bit": True}}
    assert len(pasted_warnings(parent, changes, catalog)) == 3
    assert pasted_warnings(parent, {"args.seed": 1}, catalog) == []


@pytest.mark.parametrize(
    ("trainer", "key", "is_refused"),
    [("kto", "seed", True), ("kto", "beta", False), ("reward", "max_length", True), ("dpo", "max_length", False)],
)
def test_a_state_clone_keeps_what_decides_its_trainers_rows(plan, trainer, key, is_refused):
    parent, clone = plan(f"trainer: {trainer}\nargs: {{{key}: {{choice: [8, 9]}}}}").runs
    assert [fault.path for fault in warm_faults(parent, clone, "state")] == [("args", key)] * is_refused


def test_a_state_clone_may_change_the_kwargs_of_its_class_but_not_the_class(plan):
    options = "[json:JSONDecoder, {call: json:JSONDecoder, kwargs: {a: 1}}, json:JSONEncoder]"
    parent, with_kwargs, other = plan(f"trainer_class: {{choice: {options}}}").runs
    assert list(warm_faults(parent, with_kwargs, "state")) == []
    assert [fault.path for fault in warm_faults(parent, other, "state")] == [("trainer_class",)]


def test_a_choice_that_is_lifted_cannot_outgrow_the_limit_of_runs(plan):
    many = f"{{choice: [{', '.join(['true, false'] * 100)}]}}"
    with pytest.raises(InputError, match="the limit is 20,000"):
        plan(RANDOM + f"args: {{group_by_length: {many}, use_liger: {many}}}")


UNSLOTH = """\
model: {model_name: unsloth/Llama-3.2-3B-Instruct, max_seq_length: 2048, dtype: null, load_in_4bit: true,
        load_in_8bit: false, full_finetuning: false, token: null}
lora: {r: 16, target_modules: [q_proj, v_proj], lora_alpha: 16, lora_dropout: 0, bias: none,
       use_gradient_checkpointing: unsloth, random_state: 3407, use_rslora: false, loftq_config: null}
args: {dataset_text_field: text, max_seq_length: 2048, dataset_num_proc: 2, packing: false, warmup_steps: 5,
       max_steps: 60, learning_rate: 2e-4, fp16: false, bf16: true, optim: adamw_8bit, seed: 3407,
       output_dir: outputs, report_to: none}
"""
QLORA = """\
model:
  name: a/b
  kwargs:
    device_map: auto
    attn_implementation: flash_attention_2
    torch_dtype: torch.bfloat16
    quantization_config: {load_in_4bit: true, bnb_4bit_quant_type: nf4, bnb_4bit_compute_dtype: bfloat16}
args: {gradient_checkpointing: true, optim: adamw_torch_fused, save_strategy: epoch, tf32: true, warmup_ratio: 0.03,
       push_to_hub: false, report_to: tensorboard, max_seq_length: 2048, packing: true,
       dataset_kwargs: {add_special_tokens: false, append_concat_token: false}}
"""
HANDBOOK = """\
model: {model_name_or_path: a/b, model_revision: main, torch_dtype: bfloat16, use_flash_attention_2: true}
data: {train: {hub: a/rows}, eval: 0.1}
args: {do_eval: true, evaluation_strategy: epoch, gradient_checkpointing_kwargs: {use_reentrant: false},
       log_level: info, max_seq_length: 2048, max_steps: -1, overwrite_output_dir: true, report_to: [tensorboard],
       save_strategy: "no", warmup_ratio: 0.1}
"""


@pytest.mark.parametrize("text", [UNSLOTH, QLORA, HANDBOOK], ids=["unsloth", "qlora", "handbook"])
def test_the_settings_of_a_tutorial_work_as_pasted(plan, catalog, text):
    (run,) = plan(text).runs
    assert run.args["max_length"] == 2048
    assert run.args.keys() <= catalog["sft"].keys()
    assert run.model.kwargs.keys() <= {"attn_implementation", "quantization_config"}
