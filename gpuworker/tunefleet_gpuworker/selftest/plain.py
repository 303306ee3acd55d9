"""Trains a run's configuration under plain, uninterrupted TRL. Nothing here imports the rest of tunefleet.

A spec here has no choices, its data are lists of rows in TRL's own shapes, and its functions are callables.
"""

import copy
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import trl
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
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

_NAMES = ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Reward", "Distillation")
TRAINERS = {name.lower(): (getattr(trl, f"{name}Config"), getattr(trl, f"{name}Trainer")) for name in _NAMES}

Log = dict[str, Any]


def _loading_options(spec: dict[str, Any], device: str, sharded: bool, mixed_precision: str) -> dict[str, Any]:
    loads_onto_gpu = device == "cuda" and (not sharded or "quantization" in spec)
    options = {
        "dtype": getattr(torch, spec.get("dtype", "float32")),
        "device_map": {"": torch.cuda.current_device()} if loads_onto_gpu else None,
    }
    if spec.get("quantization") == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif "quantization" in spec:
        storage = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(mixed_precision, options["dtype"])
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=spec["quantization"],
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
            bnb_4bit_quant_storage=storage if sharded else None,
        )
    return options


def load_model(
    spec: Any, training: bool, device: str, sharded: bool = False, mixed_precision: str = "no"
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and tokenizer, or only the model's name if TRL can load it itself."""
    if isinstance(spec, str):
        return spec, None
    if "factory" in spec:
        set_seed(42)
        return spec["factory"](**spec.get("kwargs", {}))
    options = _loading_options(spec, device, sharded, mixed_precision)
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


_initialize_accelerator = AcceleratorState.__init__


def _with_fsdp_on_a_cpu(state: AcceleratorState, *arguments: Any, **keywords: Any) -> None:
    """The one change to plain TRL: without it, Accelerate would train with DDP on a CPU, whatever `fsdp` says."""
    _initialize_accelerator(state, *arguments, **keywords)
    if keywords.get("fsdp_plugin") and state.distributed_type == "MULTI_CPU":
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, keywords["fsdp_plugin"]
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        PartialState().distributed_type = DistributedType.FSDP


def _dataset(rows: list[dict[str, Any]], folder: str) -> Dataset:
    """Under torchrun the rows are in a file, since DPO's ranks share their reference values through its folder."""
    if "WORLD_SIZE" not in os.environ:
        return Dataset.from_list(rows)
    return Dataset.from_generator(lambda: iter(rows), cache_dir=folder)


def make_trainer(spec: dict[str, Any], folder: str, device: str) -> Any:
    config_class, trainer_class = TRAINERS[spec["trainer"]]
    config_class, trainer_class = spec.get("config_class", config_class), spec.get("trainer_class", trainer_class)
    defaults = {"use_cpu": True, "bf16": False} if device == "cpu" else {}
    args = config_class(output_dir=folder, disable_tqdm=True, **defaults | spec.get("args", {}))
    place = {"device": device, "sharded": bool(args.fsdp), "mixed_precision": args.mixed_precision}
    is_scorer = issubclass(trainer_class, trl.RewardTrainer)
    if is_scorer and not isinstance(spec["model"], str):  # TRL draws the new head as it loads the model.
        model, tokenizer, args.model_init_kwargs = spec["model"]["name"], None, _loading_options(spec["model"], **place)
    else:
        model, tokenizer = load_model(spec["model"], training=spec.get("lora") is None, **place)
    task = "SEQ_CLS" if is_scorer else "CAUSAL_LM"
    more = {}
    if "teacher" in spec:
        more["teacher_model"] = AutoModelForCausalLM.from_pretrained(spec["teacher"])
    if "teacher" in spec and "trainer_class" in spec:  # GKD loads no tokenizer itself.
        tokenizer = AutoTokenizer.from_pretrained(spec["model"])
    if "reference" in spec:
        more["ref_model"] = AutoModelForCausalLM.from_pretrained(spec["reference"], dtype=torch.float32)
    if "rewards" in spec:
        more["reward_funcs"] = [each["model"] if isinstance(each, dict) else each for each in spec["rewards"]]
    if "trainer_kwargs" in spec:
        name = spec["model"] if isinstance(spec["model"], str) else spec["model"]["name"]
        more |= spec["trainer_kwargs"](model, AutoTokenizer.from_pretrained(name))
    if spec.get("lora") is not None:
        more["peft_config"] = LoraConfig(task_type=task, **spec["lora"])
    return trainer_class(
        model=model,
        args=args,
        processing_class=tokenizer,
        train_dataset=_dataset(spec["data"]["train"], folder),
        eval_dataset=_dataset(spec["data"]["eval"], folder) if "eval" in spec["data"] else None,
        **more,
    )


def reset_libraries() -> None:
    """Resets the libraries' global state to that of a new process."""
    GradientState._reset_state()
    GlobalOptimManager.get_instance().initialize()
    torch.use_deterministic_algorithms(False)


def _save_model(trainer: Any, folder: Path) -> None:
    """Under FSDP2, `save_model` has PEFT gather an adapter once more on all ranks but the first, which then fail."""
    if not trainer.is_fsdp_enabled:
        trainer.save_model(str(folder))
    elif weights := trainer.accelerator.get_state_dict(trainer.model):  # Empty on all ranks but the first.
        for tied, source in trainer.model.all_tied_weights_keys.items():
            if tied in weights:  # Gathering has made a copy, which an ordinary model folder leaves out.
                weights[tied] = weights[source]
        trainer.model.save_pretrained(folder, state_dict=weights)


def train(spec: dict[str, Any], device: str, model_folder: Path) -> tuple[list[Log], Log | None]:
    """Trains and saves the model. Returns the logs, and a final evaluation unless the logs end with an evaluation.

    Under torchrun, call this on every rank. Rank 0 saves the model, and its logs count.
    """
    reset_libraries()
    with mock.patch.object(AcceleratorState, "__init__", _with_fsdp_on_a_cpu):
        trainer = make_trainer(copy.deepcopy(spec), str(model_folder / "output"), device)
        if trainer.is_fsdp_enabled:  # Its own checkpoints, which nothing here reads, would fail as `save_model` does.
            trainer.args.save_strategy = "no"
        trainer.train()
        trainer.optimizer.eval()  # A schedule-free optimizer must be told to put its result into the model.
        _save_model(trainer, model_folder)
        history = list(trainer.state.log_history)
        last_logs = [log for log in history if log["step"] == trainer.state.global_step]
        if trainer.eval_dataset is None or any("eval_loss" in log for log in last_logs):
            return history, None
        trainer.callback_handler.callbacks = []
        for module in trainer.model.modules():  # Evaluate as in training, also where bitsandbytes could repack.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return history, trainer.evaluate()
