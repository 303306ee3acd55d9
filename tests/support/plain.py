"""The same configuration under plain, uninterrupted TRL. Nothing here imports tunefleet."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.state import GradientState
from bitsandbytes.optim import GlobalOptimManager
from datasets import Dataset
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

TRAINERS = {"sft": (SFTConfig, SFTTrainer), "dpo": (DPOConfig, DPOTrainer), "grpo": (GRPOConfig, GRPOTrainer)}
TIMINGS = ("runtime", "per_second", "step_time", "preparation_time")
POSITION = ("epoch", "num_input_tokens_seen")
"""Every log says where in the run it was made, an evaluation's too."""


@dataclass
class Outcome:
    weights: dict
    logs: dict
    """Each step's values, by step."""
    final_evaluation: dict | None = None


def read_weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def by_step(history):
    logs = {}
    for entry in history:
        values = {name: value for name, value in entry.items() if name != "step" and not name.endswith(TIMINGS)}
        logs.setdefault(entry["step"], {}).update(values)
    return logs


def load_model(spec, training, device):
    """The model and tokenizer, or only the model's name if TRL can load it itself."""
    if isinstance(spec, str):
        return spec, None
    if "factory" in spec:
        set_seed(42)
        return spec["factory"](**spec.get("kwargs", {}))
    options = {
        "dtype": getattr(torch, spec.get("dtype", "float32")),
        "device_map": {"": 0} if device == "cuda" else None,
    }
    if spec.get("quantization") == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif "quantization" in spec:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=spec["quantization"],
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
        )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(spec["name"], **options), None
    if "tokenizer_kwargs" in spec:
        tokenizer = AutoTokenizer.from_pretrained(spec["name"], **spec["tokenizer_kwargs"])
        set_seed(42)
        model.resize_token_embeddings(len(tokenizer))
    if "adapter" in spec:
        model = PeftModel.from_pretrained(model, spec["adapter"], is_trainable=training)
        if not training:
            model = model.merge_and_unload()
    return model, tokenizer


def make_trainer(spec, folder, device):
    config_class, trainer_class = TRAINERS[spec["trainer"]]
    defaults = {"use_cpu": True, "bf16": False} if device == "cpu" else {}
    args = config_class(output_dir=folder, disable_tqdm=True, **defaults | spec.get("args", {}))
    model, tokenizer = load_model(spec["model"], training=spec.get("lora") is None, device=device)
    more = {}
    if "reference" in spec:
        more["ref_model"] = AutoModelForCausalLM.from_pretrained(spec["reference"], dtype=torch.float32)
    if "rewards" in spec:
        more["reward_funcs"] = [each["model"] if isinstance(each, dict) else each for each in spec["rewards"]]
    if "trainer_kwargs" in spec:
        more |= spec["trainer_kwargs"](model, AutoTokenizer.from_pretrained(spec["model"]))
    return trainer_class(
        model=model,
        args=args,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(spec["data"]["train"]),
        eval_dataset=Dataset.from_list(spec["data"]["eval"]) if "eval" in spec["data"] else None,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **spec["lora"]) if spec.get("lora") is not None else None,
        **more,
    )


def reset_libraries():
    """As they are in a new process."""
    GradientState._reset_state()
    GlobalOptimManager.get_instance().initialize()
    torch.use_deterministic_algorithms(False)


def plain_trl(spec, device="cpu"):
    """Trains a spec with no choices, whose data are lists of rows in TRL's own shapes."""
    reset_libraries()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(copy.deepcopy(spec), folder, device)
        trainer.train()
        trainer.save_model(f"{folder}/model")
        outcome = Outcome(read_weights(f"{folder}/model"), by_step(trainer.state.log_history))
        if trainer.eval_dataset is not None and "eval_loss" not in outcome.logs[trainer.state.global_step]:
            trainer.callback_handler.callbacks = []
            for module in trainer.model.modules():  # Evaluate as in training, also where bitsandbytes could repack.
                if hasattr(module, "support_avx512bf16_for_cpu"):
                    module.support_avx512bf16_for_cpu = False
            outcome.final_evaluation = by_step([{"step": 0, **trainer.evaluate()}])[0]
    return outcome


def assert_same(model_folder, history, expected):
    """Bit for bit. A run may have evaluations beside TRL's own, and its last must be that of the final model."""
    weights = read_weights(model_folder)
    assert weights.keys() == expected.weights.keys()
    assert weights, "no weights were compared"
    for name, tensor in expected.weights.items():
        assert weights[name].dtype == tensor.dtype, f"the weights' dtypes differ in {name}"
        assert torch.equal(weights[name], tensor), f"the weights differ in {name}"

    logs = by_step(history)
    assert len(logs) == len(history), "a step is in the history twice"
    for step in logs.keys() | expected.logs.keys():
        ours, theirs = logs.get(step, {}), expected.logs.get(step, {})
        if "eval_loss" in ours and "eval_loss" not in theirs:
            added = [name for name in ours if name.startswith("eval_") or (name in POSITION and not theirs)]
            ours = {name: value for name, value in ours.items() if name not in added}
        assert ours == theirs, f"the logs differ at step {step}"
    if expected.final_evaluation:
        last = logs[max(logs)]
        assert {name: last[name] for name in expected.final_evaluation} == expected.final_evaluation
