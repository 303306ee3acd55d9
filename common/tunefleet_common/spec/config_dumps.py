"""Reduces a whole configuration, as `SFTConfig.to_dict()` or an adapter_config.json has it, to what its author chose.

A dump holds every field. Some of its values are defaults, some `__post_init__` derived from other fields, and some
describe the machine that built the object. A worker builds the configuration anew, and must derive these itself.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from tunefleet_common.errors import Fault
from tunefleet_common.spec import space
from tunefleet_common.spec.catalog import SET_BY_FLEET, Catalog, FieldInfo
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.trainers import TRAINERS

HIDDEN_HUB_TOKEN = "<HUB_TOKEN>"
"""What `to_dict()` always writes as `hub_token`. A dump is known by it."""
_WHOLE = "_whole_config"
"""Marks the `args` that `without_derived` has made of a dump."""

_OF_THE_PROCESS = ("output_dir", "use_cpu", "disable_tqdm", "local_rank", "do_train", "do_eval", "hub_token")
_NOT_CHOSEN: Tree = {
    "activation_checkpointing": True,  # TRL's default.
    "debug": [],
    "report_to": [],
    "fsdp": [],
    "pad_to_multiple_of": None,  # What the default, "auto", becomes on all but the newest GPUs.
    "dataloader_multiprocessing_context": "fork",  # Set on a Mac.
    "save_steps": 500,  # Written out, these two defaults would turn saving on.
    "save_strategy": "steps",
}
"""Values that a dump has where its author has set nothing."""
_NOT_CHOSEN_WITHIN: dict[str, Tree] = {
    "accelerator_config": {
        "split_batches": False,
        "dispatch_batches": None,
        "even_batches": True,
        "use_seedable_sampler": True,
        "non_blocking": False,
        "gradient_accumulation_kwargs": None,
        "use_configured_state": False,
    },
    "fsdp_config": {"min_num_params": 0, "xla": False, "xla_fsdp_v2": False, "xla_fsdp_grad_ckpt": False},
}
OLDER_NAMES = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}
"""Fields that Transformers has under two names. The newer name wins."""
_IDLE_BEGINNINGS = ("hub_", "vllm_", "ref_model_", "ddp_", "ds3_", "trackio_", "project", "packing_strategy")
"""Fields whose defaults would get a warning, and which a user's config class has no cause to give other defaults."""
_WRITTEN_BY_SAVING = ("inference_mode", "base_model_name_or_path", "revision", "auto_mapping", "peft_version")


def is_whole(args: object) -> TypeGuard[Tree]:
    """Whether `args` gives every field, so that it replaces other `args` in place of merging with them."""
    return isinstance(args, dict) and (_WHOLE in args or args.get("hub_token") == HIDDEN_HUB_TOKEN)


def _without_values(values: Tree, unwanted: Tree) -> Tree:
    return {key: value for key, value in values.items() if key not in unwanted or value != unwanted[key]}


def without_derived(args: Any) -> Any:
    """A dump without the values that were derived, so that it can be changed. Other `args` are returned unchanged."""
    if not is_whole(args) or _WHOLE in args:
        return args
    derived = {*_OF_THE_PROCESS, *_derived_keys(args)}
    chosen = _without_values({key: value for key, value in args.items() if key not in derived}, _NOT_CHOSEN)
    for key, defaults in _NOT_CHOSEN_WITHIN.items():
        if isinstance(chosen.get(key), dict):
            chosen[key] = _without_values(chosen[key], defaults) or None
    for old, new in OLDER_NAMES.items():
        if old in chosen and new in args:  # The two disagree, which `dump_faults` must still see.
            chosen[new] = args[new]
    return chosen | {_WHOLE: True}


def _derived_keys(args: Tree) -> Iterator[str]:
    for old, new in OLDER_NAMES.items():
        if new in args and args.get(old) == args[new]:
            yield old
    if args.get("use_cpu"):
        yield "dataloader_pin_memory"
    metric = args.get("metric_for_best_model")
    if isinstance(metric, str) and args.get("greater_is_better") == (not metric.endswith("loss")):
        yield "greater_is_better"
    if args.get("loss_type") == "cispo" and args.get("epsilon_high") == 5:
        yield "epsilon_high"
    # TRL takes at most one of the two generation keys, and fills in the other.
    steps, accumulation = args.get("steps_per_generation"), args.get("gradient_accumulation_steps")
    if _generation_keys_agree(args, devices=1) and not space.is_searched(accumulation):
        yield "generation_batch_size"
        if steps == accumulation:
            yield "steps_per_generation"


def _generation_keys_agree(args: Tree, devices: Any) -> bool:
    batch, steps = args.get("per_device_train_batch_size"), args.get("steps_per_generation")
    if not (isinstance(batch, int) and isinstance(steps, int) and isinstance(devices, int)):
        return False
    return bool(args.get("generation_batch_size") == batch * steps * devices)


def _hidden_tokens(args: Tree) -> list[str]:
    return [key for key, value in args.items() if key.endswith("_token") and value == f"<{key.upper()}>"]


def other_trainer(args: Tree, trainer: str, catalog: Catalog) -> str | None:
    """The trainer whose configuration `args` is a dump of, if that is not `trainer`."""
    counts = {}
    for name in TRAINERS.keys() & catalog.keys():
        own = catalog[name].keys() - catalog[trainer].keys()
        if (count := len(own & args.keys())) > 0.8 * len(own):
            counts[name] = count
    return max(sorted(counts), key=counts.__getitem__, default=None)


def wrong_config(given: str, trainer: str) -> Fault:
    """The fault of `args` that are of the class named `given`."""
    wanted = f"{TRAINERS[trainer].trl_name}Config"
    owner = next((name for name, info in TRAINERS.items() if given == f"{info.trl_name}Config"), None)
    fix = f"set trainer to {owner}" if owner else "name its trainer's class, as trainer: {class: package.module:Name}"
    return Fault(("args",), f"this is TRL's {given}, but trainer is {trainer}. Give TRL's {wanted}, or {fix}.")


def dump_faults(args: Tree, devices: Any) -> Iterator[Fault]:
    """Finds where a dump was edited in a field that it has twice. `args` is a result of `without_derived`."""
    for old, new in OLDER_NAMES.items():
        if args.get(old) is not None and new in args and args[old] != args[new]:
            yield Fault(("args", old), f"args.{new} is its newer name, and has another value. Set both, or remove one.")
    has_both = args.get("generation_batch_size") and args.get("steps_per_generation")
    if has_both and not _generation_keys_agree(args, devices):
        problem = "TRL derived this or args.steps_per_generation from the batch, which has changed since."
        yield Fault(("args", "generation_batch_size"), f"{problem} Set one of the two to null, or both.")


def dump_warnings(args: Tree, devices: Any) -> Iterator[str]:
    """Says what a dump leaves open. `args` is a result of `without_derived`."""
    if hidden := [f"args.{key}" for key in _hidden_tokens(args) if key in ("eos_token", "pad_token")]:
        yield (
            f"to_dict() hides {' and '.join(hidden)}, so the tokenizer's own tokens are used. If you had set others, "
            "write them in again."
        )
    if devices != 1 and args.get("steps_per_generation") and not args.get("generation_batch_size"):
        yield (
            "A config object does not show whether args.generation_batch_size or args.steps_per_generation was given. "
            "The steps are kept, so the generation batch grows with devices_per_run."
        )


def chosen_args(args: Tree, fields: Mapping[str, FieldInfo], devices: Any, has_users_class: bool) -> Tree:
    """What remains of a result of `without_derived` without its defaults.

    A user's class may have other defaults than `fields` says, so with one nearly all values are kept.
    """
    unwanted = {_WHOLE, *SET_BY_FLEET, *_hidden_tokens(args)}
    if _generation_keys_agree(args, devices):  # The dump was made by a process of a group of this size.
        unwanted.add("generation_batch_size")
    for key in args.keys() & fields.keys() - {"save_steps", "save_strategy", "pad_to_multiple_of"}:
        if _is_default(args[key], fields[key]) and (not has_users_class or key.startswith(_IDLE_BEGINNINGS)):
            unwanted.add(key)
    if args.get("pad_to_multiple_of") == "auto":
        unwanted.add("pad_to_multiple_of")
    return {key: value for key, value in args.items() if key not in unwanted}


def _is_default(value: object, field: FieldInfo) -> bool:
    """Releases differ in whether they write an empty mapping or list as null."""
    empty: tuple[object, ...] = (None, {}, [])
    return value == field.default or (value in empty and field.default in empty)


def is_saved_adapter(lora: object) -> TypeGuard[Tree]:
    """Whether `lora` is an adapter_config.json, in which PEFT always sets `inference_mode`."""
    if not isinstance(lora, dict) or lora.get("peft_type") != "LORA" or "base_model_name_or_path" not in lora:
        return False
    return lora.get("inference_mode") is True


def chosen_lora(lora: Tree, fields: Mapping[str, FieldInfo]) -> Tree:
    """An adapter_config.json without its defaults, and without what saving it wrote."""
    return {
        key: value
        for key, value in lora.items()
        if key not in (*_WRITTEN_BY_SAVING, "peft_type") and not (key in fields and _is_default(value, fields[key]))
    }
