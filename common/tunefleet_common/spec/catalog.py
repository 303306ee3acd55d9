"""The fields of the installed TRL and PEFT, so that a wrong key or value is refused without importing them."""

import json
import subprocess
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter

from tunefleet_common.errors import Fault, FleetError, shortened, suggest
from tunefleet_common.spec import optimizers
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.processes import worker_program

PACKAGED = Path(__file__).with_name("catalogs")
_LAYOUT = 1
"""Increase this when `config_fields.py` prints something new, so that cached catalogs are rebuilt."""

_KINDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "list": "a list",
    "dict": "a mapping",
    "NoneType": "null",
}

_MORE_KINDS = {"fsdp": ["bool", "list"]}
"""Types that a field takes, though its annotation, which is written for a command line, does not list them."""

_REFUSED = {
    "deepspeed": "it shards a model only with FSDP2, which devices_per_run and args.fsdp turn on",
    "parallelism_config": "it divides only a run's batches among devices, with devices_per_run and perhaps args.fsdp",
    "use_vllm": "it generates with Transformers, on the run's own device",
    "use_transformers_continuous_batching": "what it samples could not be repeated",
    "use_transformers_paged": "what it samples could not be repeated",
    "sync_ref_model": "the reference is shared and never changes",
    "log_completions_hub_repo": "it pushes nothing to the Hub",
    "push_to_hub": "models go to the store; export the one you want and push that",
    "hub_token": "a spec is stored and shown; set HF_TOKEN where the workers run",
    "load_best_model_at_end": "a run's model is the one at its last step",
    "auto_find_batch_size": "it would change a run's batches between chunks",
    "ignore_data_skip": "it would repeat data after each chunk",
    "enable_jit_checkpoint": "the fleet checkpoints by itself when it shuts down",
    "resume_from_checkpoint": "the fleet resumes runs by itself; submit the same spec again",
    "model_init_kwargs": "the fleet loads the model; use model.dtype, model.revision and model.kwargs",
}

_REMOVED = {
    "warmup_ratio": "Use warmup_steps, which takes a share of the run when it is below 1.",
    "evaluation_strategy": "Use eval_strategy.",
    "max_seq_length": "Use max_length.",
    "max_prompt_length": "Use max_length where the trainer has it, or shorten the prompts.",
    "group_by_length": "Use train_sampling_strategy: group_by_length.",
    "per_gpu_train_batch_size": "Use per_device_train_batch_size.",
    "overwrite_output_dir": "Leave it out.",
    "logging_dir": "Leave it out.",
    "save_safetensors": "Leave it out; models are always safetensors.",
    "no_cuda": "Leave it out; the fleet sets the device.",
}

# Other tools' names for fields. A suggestion by spelling alone would pick the wrong field.
_OTHER_NAMES = {
    "lr": "learning_rate", "batch_size": "per_device_train_batch_size",
    "train_batch_size": "per_device_train_batch_size", "eval_batch_size": "per_device_eval_batch_size",
    "epochs": "num_train_epochs", "steps": "max_steps", "optimizer": "optim", "max_new_tokens": "max_completion_length",
    "rank": "r", "lora_rank": "r", "lora_r": "r", "alpha": "lora_alpha", "dropout": "lora_dropout",
}  # fmt: skip

# Fields for which TRL accepts a value out of range, and then fails later or trains nothing.
_POSITIVE = {
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    "num_train_epochs", "max_length", "r", "num_generations", "num_iterations", "max_completion_length",
}  # fmt: skip
_NOT_NEGATIVE = {"learning_rate", "weight_decay", "warmup_steps", "lora_dropout"}

SET_BY_FLEET = ("output_dir", "report_to", "use_cpu")


class FieldInfo(BaseModel):
    """`kinds` are names of Python types, and none means any. `choices` limits the text values."""

    kinds: list[str]
    choices: list[str] = []


Catalog = dict[str, dict[str, FieldInfo]]
"""Fields by name, under each trainer's name and under `lora`."""


def catalog_name() -> str:
    return f"{'-'.join(f'{name}-{version(name)}' for name in ('trl', 'transformers', 'peft'))}-{_LAYOUT}.json"


def read_fields() -> bytes:
    """Reads the fields from the installed libraries, in a subprocess. This takes seconds."""
    result = subprocess.run(worker_program("trainers.config_fields"), capture_output=True)
    if result.returncode:
        raise FleetError(f"TRL cannot be imported:\n{result.stderr.decode(errors='replace')[-2000:]}")
    return result.stdout.splitlines()[-1]


def load_catalog(cache_dir: Path) -> Catalog:
    """Loads the packaged catalog of the tested versions. For other versions, a catalog is built once and cached."""
    if not (path := PACKAGED / catalog_name()).exists():
        with FileLock((path := cache_dir / "fields" / path.name).with_suffix(".lock")):
            if not path.exists():
                write_atomically(path, read_fields())
    catalog = TypeAdapter(Catalog).validate_json(path.read_bytes())
    for fields in catalog.values():
        for key in _MORE_KINDS.keys() & fields.keys():
            fields[key].kinds[:0] = _MORE_KINDS[key]
    return catalog


def field_faults(block: str, values: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> Iterator[Fault]:
    """What is wrong with the `args` or `lora` of one run."""
    for key, value in values.items():
        if key in fields:
            problem = _refusal(key, value) or _mismatch(value, fields[key]) or _unusable(key, value)
        elif block == "args" and key in _REMOVED:
            problem = f"this version of TRL has removed it. {_REMOVED[key]}"
        else:
            problem = f"unknown key. {suggest(_OTHER_NAMES.get(key, key), fields.keys() - _REFUSED.keys())}"
        if problem:
            yield Fault((block, key), problem)


def _refusal(key: str, value: Any) -> str | None:
    if key in _REFUSED and value:
        return f"the fleet cannot honour this, because {_REFUSED[key]}. Remove it."
    if key == "dataloader_in_order" and value is False:
        return "the fleet cannot honour this, because the order of batches could not be repeated. Remove it."
    return None


def _mismatch(value: Any, field: FieldInfo) -> str | None:
    kind = type(value).__name__
    if field.kinds and kind not in field.kinds and not (kind == "int" and "float" in field.kinds):
        expected = " or ".join(_KINDS[name] for name in field.kinds)
        shown = shortened(json.dumps(value, ensure_ascii=False))
        fix = f" To try each value, write {{choice: {shown}}}, or in Python choice(a, b)." if kind == "list" else ""
        return f"expected {expected}, but got {_KINDS[kind]}: {shown}.{fix}"
    for text in value if kind == "list" else [value]:
        if isinstance(text, str) and field.choices and text not in field.choices:
            return f"unknown value '{shortened(text)}'. {suggest(text, field.choices, 'values')}"
    return None


def _unusable(key: str, value: Any) -> str | None:
    """Why a value of the right type still cannot be used, or None."""
    if key == "optim" and value not in optimizers.EXACT:
        reason = optimizers.REFUSED.get(value, "it is not known to go on exactly from a snapshot. Use another")
        return f"the fleet cannot train with {value}, because {reason}."
    if key == "optim_args" and value and any(pair.count("=") != 1 for pair in value.split(",")):
        return "write this as NAME=VALUE pairs with commas between them, such as 'rank=64, scale=0.5'."
    if key in _POSITIVE and value is not None and value <= 0:
        return f"{value} is too small. Use a value above 0."
    if key in _NOT_NEGATIVE and value < 0:
        return f"{value} is negative. Use 0 or more."
    if key == "max_steps" and value == 0:
        return "0 steps would train nothing. Use 1 or more, or leave it out."
    return None
