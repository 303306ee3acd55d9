"""The arguments that TRL and Transformers once had, each with what has taken its place.

An argument that has only been renamed, or whose loss changes nothing, is in `renamed_settings.py`.
"""

from typing import NamedTuple


class Removed(NamedTuple):
    successor: str
    harmless: tuple[object, ...] = ()
    """Values, beside null and false, with which the argument changed nothing."""


_SHORTEN_PROMPTS = "Prompts are no longer cut. Shorten or drop the long ones with a function in data.format."
_WHOLE_LENGTH = "Set args.max_length, which limits the prompt and the answer together."
_LIGER = Removed("Set args.use_liger_kernel.")

_OF_ALL = {
    "adafactor": Removed("Set args.optim to adafactor."),
    "group_by_length": Removed("Set args.train_sampling_strategy to group_by_length."),
    "warmup_ratio": Removed("Set args.warmup_steps, which takes a share of the run when it is below 1."),
    "include_inputs_for_metrics": Removed("Set args.include_for_metrics to [inputs]."),
    "include_tokens_per_second": Removed("Set args.include_num_input_tokens_seen."),
    "torchdynamo": Removed("Set args.torch_compile_backend."),
    "use_liger_loss": _LIGER,
    "past_index": Removed("Nothing has taken its place, so remove it.", (-1,)),
    "fp16_opt_level": Removed("Apex is no longer used. Set only args.fp16.", ("O1",)),
    "fp16_backend": Removed("Apex is no longer used. Set only args.fp16.", ("auto",)),
    "half_precision_backend": Removed("Apex is no longer used. Set only args.fp16 or args.bf16.", ("auto",)),
    **dict.fromkeys(
        ("push_to_hub_model_id", "push_to_hub_organization", "push_to_hub_token"),
        Removed("The fleet pushes nothing to the Hub. Export the model that you want, and push that."),
    ),
    **dict.fromkeys(
        ("jit_mode_eval", "use_ipex", "tpu_num_cores", "tpu_metrics_debug", "use_legacy_prediction_loop"),
        Removed("Nothing has taken its place, so remove it."),
    ),
    "mp_parameters": Removed("Nothing has taken its place, so remove it.", ("",)),
}

_OF_PREFERENCE_TRAINERS = {
    "max_prompt_length": Removed(f"{_WHOLE_LENGTH} {_SHORTEN_PROMPTS}"),
    "max_completion_length": Removed(_WHOLE_LENGTH),
    "max_target_length": Removed(_WHOLE_LENGTH),
    "ref_model_init_kwargs": Removed("Name the model in reference, and set reference.dtype and reference.kwargs."),
    "generate_during_eval": Removed("To see generated text at each evaluation, set metrics.function."),
    "padding_value": Removed("The tokenizer's padding is used. Set pad_token in model.tokenizer_kwargs."),
    "label_pad_token_id": Removed("Masks have taken the place of labels, so remove it.", (-100,)),
    "is_encoder_decoder": Removed("TRL trains only causal language models, so remove it."),
    "base_model_attribute_name": Removed("TRL finds the base model itself, so remove it.", ("model",)),
}

_OF_SAMPLING_TRAINERS = {
    "max_prompt_length": Removed(_SHORTEN_PROMPTS),
    "max_seq_length": Removed(f"Set args.max_completion_length, which limits what is generated. {_SHORTEN_PROMPTS}"),
}

_ADAPTER_NAMES = Removed(
    "Start from the adapter with model.adapter, and TRL keeps a frozen copy of it as the reference. For another "
    "adapter, set reference.name and reference.adapter."
)
_END_PENALTY = Removed("Add a function to rewards that looks for the end token in completion_ids.")
_STOP_TOKEN = Removed("Generation stops at the tokenizer's end token. Set eos_token in model.tokenizer_kwargs.")
_DERIVED_BATCH = Removed("Set args.per_device_train_batch_size and args.gradient_accumulation_steps.")
_ON_POLICY = Removed("The student now generates one completion for each prompt, and learns only from that. Remove it.")
_LOCAL_TEACHER = Removed("The teacher is loaded beside the student. Name it in teacher.")

_BY_TRAINER: dict[str, dict[str, Removed]] = {
    "sft": {"max_prompt_length": Removed(_WHOLE_LENGTH)},
    "dpo": _OF_PREFERENCE_TRAINERS
    | {
        "force_use_ref_model": Removed("A model in reference is always used, also with lora. Name it there."),
        "model_adapter_name": _ADAPTER_NAMES,
        "ref_adapter_name": _ADAPTER_NAMES,
        "rpo_alpha": Removed("Set args.loss_type to [sigmoid, sft], and args.loss_weights to [1, ALPHA]."),
        "reference_free": Removed("DPO now always has a reference, and no value of args.loss_type does without one."),
        "tools": Removed("Give each row a column named tools, as with a function in data.format."),
    },
    "kto": _OF_PREFERENCE_TRAINERS
    | {"truncation_mode": Removed("A row that is longer than args.max_length loses its end. Remove it.")},
    "grpo": _OF_SAMPLING_TRAINERS,
    "rloo": _OF_SAMPLING_TRAINERS
    | {
        "num_mini_batches": Removed("Set args.steps_per_generation."),
        "total_episodes": Removed("Set args.max_steps to the episodes divided by the completions of one step."),
        "reward_model_path": Removed("Write rewards: [{model: NAME}]."),
        "sft_model_path": Removed("Set model.name."),
        "whiten_rewards": Removed("Set args.normalize_advantages."),
        "token_level_kl": Removed("The KL is now always that of the whole sequence, so remove it."),
        "num_sample_generations": Removed("Set args.log_completions and args.logging_steps."),
        "local_rollout_forward_batch_size": Removed("args.per_device_train_batch_size now decides it. Remove it."),
        **dict.fromkeys(("missing_eos_penalty", "non_eos_penalty", "penalty_reward_value"), _END_PENALTY),
        **dict.fromkeys(("stop_token", "stop_token_id"), _STOP_TOKEN),
        **dict.fromkeys(("local_batch_size", "mini_batch_size", "local_mini_batch_size"), _DERIVED_BATCH),
    },
    "reward": {},
    "distillation": _OF_SAMPLING_TRAINERS
    | {
        "max_length": _OF_SAMPLING_TRAINERS["max_seq_length"],
        "lmbda": _ON_POLICY._replace(harmless=(1,)),
        "num_generations": _ON_POLICY._replace(harmless=(1,)),
        "generation_batch_size": _DERIVED_BATCH,
        "log_completions_steps": Removed("Set args.logging_steps."),
        **dict.fromkeys(("use_teacher_server", "teacher_model_server_url"), _LOCAL_TEACHER),
        **dict.fromkeys(
            ("loss_top_k", "loss_add_tail", "reverse_kl_top_1_mode"),
            Removed("The loss now covers the whole vocabulary, and args.beta chooses the divergence. Remove it."),
        ),
    },
}


def removed_keys(trainer: str) -> dict[str, Removed]:
    return _OF_ALL | _BY_TRAINER.get(trainer, {})


def explanation(removed: Removed) -> str:
    return f"this version of TRL has removed it. {removed.successor}"
