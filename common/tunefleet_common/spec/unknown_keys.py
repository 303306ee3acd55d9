"""Says where a key belongs that its block does not have. Only keys that exist for the run's trainer are named."""

from collections.abc import Collection, Mapping

from tunefleet_common.errors import dotted, nearest, shortened, suggest
from tunefleet_common.spec import renamed_settings
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.data_spec import DataSpec
from tunefleet_common.spec.removed_keys import explanation, removed_keys
from tunefleet_common.spec.trainers import DEFAULT_TRAINER, TRAINERS

FieldNames = Mapping[str, Collection[str]]
"""A catalog, of which only the names count here."""

_SHORTEST_BEGINNING = 5
"""A key that begins a field's name stands for that field only if it has this many characters."""

OTHER_NAMES = {
    # Short names. A suggestion by spelling alone would pick the wrong field.
    "lr": "args.learning_rate", "batch_size": "args.per_device_train_batch_size",
    "train_batch_size": "args.per_device_train_batch_size", "eval_batch_size": "args.per_device_eval_batch_size",
    "epochs": "args.num_train_epochs", "steps": "args.max_steps", "optimizer": "args.optim",
    "max_new_tokens": "args.max_completion_length", "scheduler": "args.lr_scheduler_type",
    "rank": "lora.r", "lora_rank": "lora.r", "alpha": "lora.lora_alpha", "dropout": "lora.lora_dropout",
    # The arguments of TRL's trainers.
    "peft_config": "lora", "train_dataset": "data.train", "eval_dataset": "data.eval", "ref_model": "reference",
    "formatting_func": "data.format", "reward_funcs": "rewards", "teacher_model": "teacher",
    "processing_class": "model.tokenizer", "compute_metrics": "metrics.function", "callbacks": "trainer_kwargs",
    "data_collator": "trainer_kwargs", "training_args": "args",
    # TRL's scripts, and the alignment handbook.
    "use_peft": "lora", "dataset_name": "data.train.hub", "dataset_id_or_path": "data.train",
    "dataset_config": "data.train.config", "dataset_train_split": "data.train.split",
    "dataset_test_split": "data.eval.split", "dataset_mixer": "data.train", "dataset_mixture": "data.train",
    "dataset_splits": "data.train.split", "preprocessing_num_workers": "args.dataset_num_proc",
    "chat_template": "args.chat_template_path", "reward_model_name_or_path": "rewards",
    # Axolotl.
    "base_model": "model", "revision_of_model": "model.revision", "tokenizer_config": "model.tokenizer",
    "datasets": "data.train", "test_datasets": "data.eval", "val_set_size": "data.eval", "rl": "trainer",
    "sequence_len": "args.max_length", "micro_batch_size": "args.per_device_train_batch_size",
    "num_epochs": "args.num_train_epochs", "lr_scheduler": "args.lr_scheduler_type", "sample_packing": "args.packing",
    "eval_sample_packing": "args.eval_packing", "lora_target_linear": "lora.target_modules",
    "lora_fan_in_fan_out": "lora.fan_in_fan_out", "lora_model_dir": "model.adapter", "peft_use_dora": "lora.use_dora",
    "peft_use_rslora": "lora.use_rslora", "train_on_inputs": "args.completion_only_loss",
    "flash_attention": "model.kwargs", "sdp_attention": "model.kwargs", "special_tokens": "model.tokenizer_kwargs",
    "evals_per_epoch": "cadence.evaluate", "saves_per_epoch": "cadence.model", "rl_beta": "args.beta",
    "wandb_project": "trackers", "use_tensorboard": "trackers", "trl": "args",
    # LLaMA-Factory.
    "stage": "trainer", "finetuning_type": "lora", "lora_target": "lora.target_modules", "dataset": "data.train",
    "additional_target": "lora.modules_to_save", "adapter_name_or_path": "model.adapter", "max_samples": "data.limit",
    "cutoff_len": "args.max_length", "val_size": "data.eval", "quantization_bit": "model.quantization",
    "flash_attn": "model.kwargs", "pref_beta": "args.beta", "pref_loss": "args.loss_type",
    "template": "args.chat_template_path", "train_on_prompt": "args.completion_only_loss",
}  # fmt: skip
"""The key that does the job of a name from elsewhere."""

HOW_TO_WRITE = {
    "use_peft": "Its defaults in TRL's scripts are {r: 16, lora_alpha: 32, lora_dropout: 0.05}.",
    "lora_target_linear": "Set it to all-linear.",
    "lora_target": "Write all as all-linear, and names as a list.",
    "train_on_inputs": "Set it to the opposite.",
    "train_on_prompt": "Set it to the opposite.",
    "flash_attention": "Write {attn_implementation: flash_attention_2}.",
    "flash_attn": "Write {attn_implementation: flash_attention_2}.",
    "sdp_attention": "Write {attn_implementation: sdpa}.",
    "quantization_bit": "Write nf4 for 4, and int8 for 8.",
    "finetuning_type": "Leave that out for a full fine-tune.",
    "chat_template": "It takes a file or a model's name. Without it, the tokenizer's template is used.",
    "template": "It takes a file or a model's name. Without it, the tokenizer's template is used.",
    "datasets": "It takes files, or {hub: NAME}.",
    "dataset": "It takes files, or {hub: NAME}.",
    "callbacks": "That is a function which returns them in a dict.",
    "data_collator": "That is a function which returns it in a dict.",
}
"""For those of `OTHER_NAMES` whose values do not carry over as they are."""


def place_of(key: str, args_fields: Collection[str], lora_fields: Collection[str]) -> str | None:
    """The dotted key under which a spec has the setting that is elsewhere called `key`, if there is one."""
    if key in args_fields:
        return f"args.{key}"
    move = renamed_settings.ARGS.get(key) or renamed_settings.LORA.get(key)
    place = OTHER_NAMES.get(key) or (dotted(move.to) if move and move.to else None)
    if place:
        block, _, rest = place.partition(".")
        return place if block != "args" or not rest or rest.partition(".")[0] in args_fields else None
    if key in ("load_in_4bit", "load_in_8bit"):
        return "model.quantization"
    if (move := renamed_settings.move_for(("args", key))) and move.to and move.to[0] == "model":
        return dotted(move.to)
    blocks = {"model": ModelSpec.model_fields, "lora": lora_fields, "data": DataSpec.model_fields}
    return next((f"{block}.{key}" for block, names in blocks.items() if key in names), None)


def _pointer(key: str, place: str) -> str:
    block, _, name = place.partition(".")
    if name == key and block in ("args", "lora"):
        return f"Write a field of {'TRL' if block == 'args' else 'PEFT'}'s as {place}."
    return f"In a spec, this is {place}. {HOW_TO_WRITE.get(key, '')}".strip()


def _of_other_trainers(key: str, trainer: str, catalog: FieldNames) -> str | None:
    owners = [name for name in TRAINERS if key in catalog.get(name, ())]
    if not owners:
        return None
    configs = ", ".join(f"{TRAINERS[name].trl_name}Config" for name in owners)
    problem = f"this is a field of {configs}, but not of {TRAINERS[trainer].trl_name}Config."
    if key in ("max_length", "max_completion_length"):
        return f"{problem} Set args.{TRAINERS[trainer].length_argument}."
    return f"{problem} Remove it, or set trainer to {' or '.join(owners)}."


def _no_longer_there(key: str, trainer: str, args_fields: Collection[str]) -> str | None:
    if removed := removed_keys(trainer).get(key):
        return explanation(removed)
    move = renamed_settings.ARGS.get(key) or renamed_settings.LOADING.get(key)
    if move and move.to is None and move.note:
        return f"remove this, because {move.note}."
    if key in renamed_settings.ARGS and (place := place_of(key, args_fields, ())):
        return f"this version of TRL has removed it. Set {place}."
    return None


def explain_field(block: str, key: str, known: Collection[str], trainer: str, catalog: FieldNames) -> str:
    """Why `key` is not among the `known` fields of `args` or `lora`."""
    args_fields = known if block == "args" else catalog[trainer]
    if block == "args" and (problem := _no_longer_there(key, trainer, args_fields)):
        return problem
    if place := place_of(key, args_fields, catalog["lora"]):
        is_nearby = place.startswith(f"{block}.") and key not in HOW_TO_WRITE
        return f"unknown key. Did you mean '{place.partition('.')[2]}'?" if is_nearby else _misplaced(key, place)
    if block == "args" and (problem := _of_other_trainers(key, trainer, catalog)):
        return problem
    if key in RunConfig.model_fields:
        return "unknown key. Move it to the top of the spec."
    longer = [name for name in known if name.startswith(key)] if len(key) >= _SHORTEST_BEGINNING else []
    if near := nearest(shortened(key), tuple(sorted(known)), 0.8) or min(sorted(longer), key=len, default=None):
        return f"unknown key. Did you mean '{near}'?"
    config = "LoraConfig" if block == "lora" else f"{TRAINERS[trainer].trl_name}Config"
    return f"unknown key. {config} has no field by that name, or by one like it."


def _misplaced(key: str, place: str) -> str:
    return f"unknown key. {_pointer(key, place)}"


def explain_top_level(key: str, known: Collection[str], trainer: str | None, catalog: FieldNames) -> str:
    """Why `key` is not among the `known` keys at the top of a spec, or of an entry of `configs`."""
    trainer = trainer if trainer in TRAINERS else DEFAULT_TRAINER
    if place := place_of(key, catalog[trainer], catalog["lora"]):
        return _misplaced(key, place)
    problem = _no_longer_there(key, trainer, catalog[trainer]) or _of_other_trainers(key, trainer, catalog)
    return problem or f"unknown key. {suggest(key, known)}"
