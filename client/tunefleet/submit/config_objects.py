"""Converts TRL's and PEFT's configuration objects to mappings, without importing either library."""

import dataclasses
from collections.abc import Collection
from typing import Any

from tunefleet.display.terminal import notify
from tunefleet_common.errors import SpecError
from tunefleet_common.spec import space
from tunefleet_common.spec.config_dumps import HIDDEN_HUB_TOKEN, wrong_config
from tunefleet_common.spec.trainers import TRAINERS


def _is_instance_of_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _library_class(config: object) -> type | None:
    """The nearest of an object's classes that is `TrainingArguments`, or TRL's config for some trainer."""
    for base in type(config).__mro__:
        package = base.__module__.partition(".")[0]
        if package == "trl" and not base.__name__.startswith("_"):
            return base
        if package == "transformers" and base.__name__ == "TrainingArguments":
            return base
    return None


def args_fields(config: Any, trainer: object, has_users_class: bool) -> Any:
    """Converts an `SFTConfig` or its kin to a dump like that of `to_dict()`. Any other value is returned unchanged.

    `to_dict()` itself would hide `eos_token` and `pad_token`, and changes the object's `model_init_kwargs`.
    """
    library_class = _library_class(config) if _is_instance_of_dataclass(config) else None
    if library_class is None:
        return config
    names = [field.name for field in dataclasses.fields(config) if field.init]
    if not has_users_class and isinstance(trainer, str) and trainer in TRAINERS:
        trl_name = TRAINERS[trainer].trl_name
        if library_class.__name__ not in (f"{trl_name}Config", "TrainingArguments"):
            raise SpecError([wrong_config(library_class.__name__, trainer)])
        names = _without_own_fields(names, config, library_class, trl_name)
    values = {name: getattr(config, name) for name in names}
    if _is_instance_of_dataclass(values["accelerator_config"]):
        values["accelerator_config"] = values["accelerator_config"].to_dict()
    return values | {"hub_token": HIDDEN_HUB_TOKEN}


def _without_own_fields(names: list[str], config: object, library_class: type, trl_name: str) -> list[str]:
    """Leaves out the fields that a subclass adds, as a script's own options. TRL's trainers read none of them."""
    known = {field.name for field in dataclasses.fields(library_class)}
    if own := [name for name in names if name not in known]:
        notify(
            f"warning: {type(config).__name__}'s own fields are left out, because {trl_name}Trainer does not read "
            f"them: {', '.join(own)}. A subclass of the trainer, given as `trainer`, would get them."
        )
    return [name for name in names if name in known]


def lora_fields(lora: Any, also: Collection[str] = ()) -> Any:
    """Converts a `peft.LoraConfig` to the fields that differ from their defaults, and those named in `also`."""
    if not _is_instance_of_dataclass(lora):
        return lora
    values, defaults = dataclasses.asdict(lora), dataclasses.asdict(type(lora)())
    return {key: value for key, value in values.items() if value != defaults[key] or key in also}


def warn_of_overruled_defaults(spec: space.Tree) -> None:
    """A `LoraConfig` in `configs` gives only what differs from its defaults, so the shared `lora` decides the rest."""
    shared, entries = lora_fields(spec.get("lora")), spec.get("configs")
    if not isinstance(shared, dict) or not isinstance(entries, list | tuple):
        return
    overruled = set()
    for lora in [entry.get("lora") for entry in entries if isinstance(entry, dict)]:
        if _is_instance_of_dataclass(lora):
            given = lora_fields(lora)
            left_to_shared = {key: value for key, value in lora_fields(lora, also=shared).items() if key not in given}
            overruled |= {key for key, value in left_to_shared.items() if value not in (None, shared[key])}
    if overruled:
        notify(
            f"warning: a LoraConfig in configs has PEFT's default for {', '.join(sorted(overruled))}, so the value of "
            "the shared lora counts. To override that, give the entry's lora as a mapping."
        )
