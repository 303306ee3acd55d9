"""Trains a run's configuration under plain, uninterrupted TRL. Nothing here imports the rest of tunefleet.

A spec here has no choices, its data are lists of rows in TRL's own shapes, and its functions are callables.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate.state import GradientState
from bitsandbytes.optim import GlobalOptimManager
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    set_seed,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

TRAINERS = {"sft": (SFTConfig, SFTTrainer), "dpo": (DPOConfig, DPOTrainer), "grpo": (GRPOConfig, GRPOTrainer)}

Log = dict[str, Any]


def load_model(spec: Any, training: bool, device: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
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
        if added := spec["tokenizer_kwargs"].get("additional_special_tokens"):  # Loading may have dropped them.
            tokenizer.add_special_tokens({"extra_special_tokens": added}, replace_extra_special_tokens=False)
        set_seed(42)
        model.resize_token_embeddings(len(tokenizer))
    if "adapter" in spec:
        model = PeftModel.from_pretrained(model, spec["adapter"], is_trainable=training)
        if not training:
            model = model.merge_and_unload()
    return model, tokenizer


def make_trainer(spec: dict[str, Any], folder: str, device: str) -> Any:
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
        name = spec["model"] if isinstance(spec["model"], str) else spec["model"]["name"]
        more |= spec["trainer_kwargs"](model, AutoTokenizer.from_pretrained(name))
    return trainer_class(
        model=model,
        args=args,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(spec["data"]["train"]),
        eval_dataset=Dataset.from_list(spec["data"]["eval"]) if "eval" in spec["data"] else None,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **spec["lora"]) if spec.get("lora") is not None else None,
        **more,
    )


def reset_libraries() -> None:
    """Resets the libraries' global state to that of a new process."""
    GradientState._reset_state()
    GlobalOptimManager.get_instance().initialize()
    torch.use_deterministic_algorithms(False)


def train(spec: dict[str, Any], device: str, model_folder: Path) -> tuple[list[Log], Log | None]:
    """Trains and saves the model. Returns the logs, and a final evaluation unless the logs end with an evaluation."""
    reset_libraries()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(copy.deepcopy(spec), folder, device)
        trainer.train()
        trainer.optimizer.eval()  # A schedule-free optimizer must be told to put its result into the model.
        trainer.save_model(str(model_folder))
        history = list(trainer.state.log_history)
        last_logs = [log for log in history if log["step"] == trainer.state.global_step]
        if trainer.eval_dataset is None or any("eval_loss" in log for log in last_logs):
            return history, None
        trainer.callback_handler.callbacks = []
        for module in trainer.model.modules():  # Evaluate as in training, also where bitsandbytes could repack.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return history, trainer.evaluate()
