"""The settings of older releases and of tutorials that have one clear meaning, and where each goes in a spec."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tunefleet_common.errors import KeyPath, excerpt
from tunefleet_common.spec import space
from tunefleet_common.spec.config import NAMED_MODELS

QUANTIZATION_CONFIG = ("kwargs", "quantization_config")
_WHOLE_RUN = 0.999999999
"""`warmup_steps` reads 1.0 as one step. Transformers rounds this share of any run up to all of its steps."""
_DTYPES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32",
}  # fmt: skip


class UntranslatableError(Exception):
    """A value has no clear meaning. The text says what to write."""


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Move:
    to: KeyPath | None
    """Where the value goes. None for a setting that is left out."""
    convert: Callable[[Any], Any] = _same
    """Gives the new value, or None if the value asks for nothing. It gets ranges, but no choice and no None."""
    note: str = ""
    """A sentence for the warning. For a setting that is left out, the reason."""
    unset: tuple[object, ...] = ()
    """Values that yield to any other value, where both names are given."""
    when_on: object = None
    """For a switch that has become one value among several, that value."""


def _left_out(reason: str) -> Move:
    return Move(None, lambda value: value or None, reason)


def _switch(to: KeyPath, when_on: object) -> Move:
    return Move(to, lambda value: when_on if _flag(value) else None, when_on=when_on)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UntranslatableError(f"expected true or false, but got {excerpt(value)}.")
    return value


def _dtype(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.removeprefix("torch.")
    return _DTYPES.get(name, name)


def _warmup_share(value: Any) -> Any:
    if (kind := space.range_kind(value)) in ("uniform", "loguniform"):
        return {kind: [_warmup_share(end) for end in value[kind]]}
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise UntranslatableError(
            f"expected a share of the run from 0 to 1, but got {excerpt(value)}. For steps, set args.warmup_steps."
        )
    return min(value, _WHOLE_RUN)


def _checkpointing(value: Any) -> bool:
    return value == "unsloth" or _flag(value)


def _one_teacher(value: Any) -> Any:
    if isinstance(value, dict):
        raise UntranslatableError("a run has one teacher. Name it in teacher, or give teacher a choice.")
    return value


def _full_fine_tuning(value: Any) -> None:
    if value:
        raise UntranslatableError("a run without lora is a full fine-tune. Remove this, and leave lora out.")


_NO_VLLM = _left_out("the fleet generates with Transformers, not vLLM")
_FLEETS_DEVICE = _left_out("the fleet sets the device")
_CHECKPOINTING = Move(("args", "activation_checkpointing"), _checkpointing)
_BITSANDBYTES_KEYS = (
    "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_threshold", "llm_int8_skip_modules",
    "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight",
)  # fmt: skip

LOADING: dict[str, Move] = {
    "torch_dtype": Move(("dtype",), _dtype),
    "dtype": Move(("dtype",), _dtype),
    "revision": Move(("revision",)),
    "device_map": _left_out(
        "the fleet sets the device. To divide a model among several, set devices_per_run and args.fsdp"
    ),
    "use_flash_attention_2": _switch(("kwargs", "attn_implementation"), "flash_attention_2"),
    "use_auth_token": Move(("kwargs", "token"), lambda value: value or None),
    "load_in_4bit": Move(
        (*QUANTIZATION_CONFIG, "load_in_4bit"),
        _flag,
        "What you do not set has bitsandbytes' defaults: fp4, no double quantization, and float32 to compute in. "
        "Unsloth and TRL's scripts default to nf4. For the usual QLoRA, write quantization: nf4 in its place.",
    ),
    "load_in_8bit": Move((*QUANTIZATION_CONFIG, "load_in_8bit"), _flag),
    "use_bnb_nested_quant": Move((*QUANTIZATION_CONFIG, "bnb_4bit_use_double_quant"), _flag),
    "bnb_4bit_compute_dtype": Move((*QUANTIZATION_CONFIG, "bnb_4bit_compute_dtype"), _dtype),
    "bnb_4bit_quant_storage": Move((*QUANTIZATION_CONFIG, "bnb_4bit_quant_storage"), _dtype),
    **{key: Move((*QUANTIZATION_CONFIG, key)) for key in _BITSANDBYTES_KEYS},
    # Of Unsloth's `from_pretrained`.
    "full_finetuning": Move(None, _full_fine_tuning),
    **dict.fromkeys(("fast_inference", "gpu_memory_utilization", "max_lora_rank"), _NO_VLLM),
}
"""Arguments of `from_pretrained` that do not stay in a model's `kwargs`. Their targets lie within the model."""

BESIDE_THE_NAME: dict[str, Move] = {
    **dict.fromkeys(("model_name", "model_name_or_path", "pretrained_model_name_or_path"), Move(("name",))),
    "model_revision": Move(("revision",)),
    "tokenizer_name_or_path": Move(("tokenizer",)),
    **{
        key: Move(("kwargs", key))
        for key in ("attn_implementation", "quantization_config", "low_cpu_mem_usage", "use_kernels")
    },
}
"""Further keys of a model, which are also taken from `args`, where TRL's scripts have them."""

_IN_A_MODEL = (
    {key: move for key, move in LOADING.items() if move.to != (key,)}
    | BESIDE_THE_NAME
    | {key: Move(("kwargs", key)) for key in ("trust_remote_code", "use_cache", "token")}
)
_BY_PLACE_IN_MODEL: dict[KeyPath, dict[str, Move]] = {(): _IN_A_MODEL, ("kwargs",): LOADING}

TRAINING: dict[str, Move] = {
    "max_seq_length": Move(("args", "max_length")),
    "gradient_checkpointing": _CHECKPOINTING,
    "use_gradient_checkpointing": _CHECKPOINTING,
}
"""What Unsloth takes with a model or an adapter, and TRL in `args`."""

ARGS: dict[str, Move] = {
    "warmup_ratio": Move(("args", "warmup_steps"), _warmup_share, "Below 1, that is a share of the run.", unset=(0,)),
    "evaluation_strategy": Move(("args", "eval_strategy")),
    "max_seq_length": Move(("args", "max_length")),
    "group_by_length": _switch(("args", "train_sampling_strategy"), "group_by_length"),
    "per_gpu_train_batch_size": Move(("args", "per_device_train_batch_size")),
    "per_gpu_eval_batch_size": Move(("args", "per_device_eval_batch_size")),
    "use_liger": _switch(("args", "use_liger_kernel"), True),
    "use_gradient_checkpointing": _CHECKPOINTING,
    "wandb_log_unique_prompts": _switch(("args", "log_unique_prompts"), True),
    "dispatch_batches": Move(("args", "accelerator_config", "dispatch_batches")),
    "split_batches": Move(("args", "accelerator_config", "split_batches")),
    "fsdp_min_num_params": Move(("args", "fsdp_config", "min_num_params"), lambda value: value or None),
    "fsdp_transformer_layer_cls_to_wrap": Move(("args", "fsdp_config", "transformer_layer_cls_to_wrap")),
    **dict.fromkeys(("overwrite_output_dir", "logging_dir"), _left_out("the fleet keeps each run's files itself")),
    "save_safetensors": _left_out("models are always safetensors"),
    "ray_scope": _left_out("the fleet does not search with Ray"),
    "no_cuda": _FLEETS_DEVICE,
    "use_mps_device": _FLEETS_DEVICE,
    "dataset_batch_size": _left_out("TRL now chooses how many rows it tokenizes at once"),
    **dict.fromkeys(("num_of_sequences", "chars_per_token"), _left_out("TRL now packs rows without a buffer of text")),
    **dict.fromkeys(("use_logits_to_keep", "use_num_logits_to_keep"), _left_out("it only saved memory")),
    **dict.fromkeys(
        ("vllm_device", "vllm_dtype", "vllm_max_model_len", "vllm_guided_decoding_regex", "vllm_sync_frequency"),
        _NO_VLLM,
    ),
}

ARGS_OF_RLOO: dict[str, Move] = {
    "rloo_k": Move(("args", "num_generations")),
    "cliprange": Move(("args", "epsilon")),
    "kl_coef": Move(("args", "beta")),
    "exp_name": Move(("args", "run_name")),
    "normalize_reward": Move(("args", "normalize_advantages")),
    "normalize_advantage": Move(("args", "normalize_advantages")),
    "num_ppo_epochs": Move(("args", "num_iterations")),
    "response_length": Move(("args", "max_completion_length")),
    "dataset_num_proc": _left_out("RLOO prepares no rows"),
}
ARGS_OF_ONE_TRAINER = {"rloo": ARGS_OF_RLOO}

TEACHER: dict[str, Move] = {
    "teacher_model_name_or_path": Move(("teacher", "name"), _one_teacher),
    "teacher_model_revision": Move(("teacher", "revision")),
}

LORA: dict[str, Move] = {
    **{f"lora_{key}": Move(("lora", key)) for key in ("r", "target_modules", "target_parameters", "modules_to_save")},
    "lora_task_type": Move(("lora", "task_type")),
    "random_state": _left_out("args.seed seeds the adapter with the rest of the run"),
}

_INIT_KWARGS = {"model_init_kwargs": "model", "teacher_model_init_kwargs": "teacher"}


def model_path(path: KeyPath) -> KeyPath | None:
    """The beginning of `path` that names a model, if there is one."""
    if path[0] in NAMED_MODELS:
        return path[:1]
    return path[:3] if path[0] == "rewards" and path[2:3] == ("model",) else None


def _within(model: KeyPath, move: Move | None) -> Move | None:
    return replace(move, to=(*model, *move.to)) if move and move.to else move


def move_for(path: KeyPath) -> Move | None:
    """What becomes of the key at `path`, under a trainer that has the key's target and not the key itself."""
    if not isinstance(key := path[-1], str):
        return None
    if model := model_path(path):
        table = _BY_PLACE_IN_MODEL.get(path[len(model) : -1]) if path != model else None
        if table is not None and key in TRAINING:
            return TRAINING[key] if model == ("model",) else _left_out("this model is not trained")
        return _within(model, (table or {}).get(key))
    if path[:-1] == ("lora",):
        return LORA.get(key) or TRAINING.get(key)
    if path[:-1] == ("args",):
        of_model = _within(("model",), LOADING.get(key) or BESIDE_THE_NAME.get(key))
        return ARGS.get(key) or ARGS_OF_RLOO.get(key) or TEACHER.get(key) or of_model
    if len(path) == 3 and path[0] == "args" and path[1] in _INIT_KWARGS:
        return _within((_INIT_KWARGS[str(path[1])],), LOADING.get(key) or Move(("kwargs", key)))
    return None
