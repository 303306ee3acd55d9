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
from tunefleet_common.spec.unknown_keys import explain_field
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.installation import require_local_fleet
from tunefleet_common.system.processes import worker_program

PACKAGED = Path(__file__).with_name("catalogs")
_LAYOUT = 2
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

_MORE_KINDS = {"fsdp": ["bool", "list"], "loftq_config": ["NoneType"]}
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
    "auto_find_batch_size": "it would change a run's batches between chunks",
    "ignore_data_skip": "it would repeat data after each chunk",
    "enable_jit_checkpoint": "the fleet checkpoints by itself when it shuts down",
    "resume_from_checkpoint": "the fleet resumes runs by itself; submit the same spec again",
    "model_init_kwargs": "the fleet loads the model; use model.dtype, model.revision and model.kwargs",
    "teacher_model_init_kwargs": "the fleet loads the teacher; use teacher.dtype, teacher.revision and teacher.kwargs",
}

_REMOVED_VALUES = {
    ("optim", "adamw_hf"): "Transformers has removed it. Use adamw_torch.",
    ("loss_type", "kto_pair"): "TRL has removed it. Set trainer to kto, which also takes pairs.",
}

# Fields for which TRL accepts a value out of range, and then fails later or trains nothing.
_POSITIVE = {
    "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    "num_train_epochs", "max_length", "r", "num_generations", "num_iterations", "max_completion_length",
    "temperature",
}  # fmt: skip
_NOT_NEGATIVE = {
    "learning_rate", "weight_decay", "warmup_steps", "lora_dropout", "desirable_weight", "undesirable_weight",
    "center_rewards_coefficient",
}  # fmt: skip

SET_BY_FLEET = ("output_dir", "report_to", "use_cpu")


class FieldInfo(BaseModel):
    """`kinds` are names of Python types, and none means any. `choices` limits the text values."""

    kinds: list[str]
    choices: list[str] = []
    default: Any = None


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
    require_local_fleet()  # A remote fleet sends its own catalog.
    if not (path := PACKAGED / catalog_name()).exists():
        with FileLock((path := cache_dir / "fields" / path.name).with_suffix(".lock")):
            if not path.exists():
                write_atomically(path, read_fields())
    catalog = TypeAdapter(Catalog).validate_json(path.read_bytes())
    for fields in catalog.values():
        for key in _MORE_KINDS.keys() & fields.keys():
            fields[key].kinds[:0] = _MORE_KINDS[key]
    return catalog


def field_faults(
    block: str, values: Mapping[str, Any], fields: Mapping[str, FieldInfo], trainer: str, catalog: Catalog
) -> Iterator[Fault]:
    """What is wrong with the `args` or `lora` of one run. `fields` are those of the block."""
    for key, value in values.items():
        if key in fields:
            problem = _refusal(key, value) or _mismatch(key, value, fields[key]) or _unusable(key, value)
        else:
            problem = explain_field(block, str(key), fields.keys() - _REFUSED.keys(), trainer, catalog)
        if problem:
            yield Fault((block, key), problem)


def _refusal(key: str, value: Any) -> str | None:
    if key in _REFUSED and value:
        return f"the fleet cannot honour this, because {_REFUSED[key]}. Remove it."
    if key == "dataloader_in_order" and value is False:
        return "the fleet cannot honour this, because the order of batches could not be repeated. Remove it."
    return None


def _mismatch(key: str, value: Any, field: FieldInfo) -> str | None:
    kind = type(value).__name__
    if field.kinds and kind not in field.kinds and not (kind == "int" and "float" in field.kinds):
        expected = " or ".join(_KINDS[name] for name in field.kinds)
        shown = shortened(json.dumps(value, ensure_ascii=False))
        fix = f" To try each value, write {{choice: {shown}}}, or in Python choice(a, b)." if kind == "list" else ""
        return f"expected {expected}, but got {_KINDS[kind]}: {shown}.{fix}"
    for text in value if kind == "list" else [value]:
        if isinstance(text, str) and field.choices and text not in field.choices:
            hint = _REMOVED_VALUES.get((key, text)) or suggest(text, field.choices, "values")
            return f"unknown value '{shortened(text)}'. {hint}"
    return None


def _unusable(key: str, value: Any) -> str | None:
    """Why a value of the right type still cannot be used, or None."""
    if key == "optim" and value not in optimizers.EXACT:
        reason = optimizers.REFUSED.get(value, "it is not known to go on exactly from a snapshot. Use another")
        return f"the fleet cannot train with {value}, because {reason}."
    if key == "optim_args" and value and any(pair.count("=") != 1 for pair in value.split(",")):
        return "write this as NAME=VALUE pairs with commas between them, such as 'rank=64, scale=0.5'."
    if key in _POSITIVE and isinstance(value, int | float) and value <= 0:
        return f"{value} is too small. Use a value above 0."
    if key in _NOT_NEGATIVE and isinstance(value, int | float) and value < 0:
        return f"{value} is negative. Use 0 or more."
    if key == "max_steps" and value == 0:
        return "0 steps would train nothing. Use 1 or more, or leave it out."
    return None
