"""Checks `args.fsdp` and `args.fsdp_config`, read as Transformers reads them. Transformers ignores unknown keys."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunefleet_common.errors import Fault, excerpt, shortened, suggest

_Args = Mapping[str, Any]

_TRUE, _FALSE = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")
_BY_LAYER, _BY_SIZE = "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP"
_STATE_DICT_TYPES = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")

_WORDS = ("full_shard", "shard_grad_op", "offload", "auto_wrap")
"""The words of the older form of `fsdp`, which is a text or a list."""
_WORDS_OF_FSDP1 = ("no_shard", "hybrid_shard", "hybrid_shard_zero2")

_KEYS_OF_FSDP1 = ("backward_prefetch", "forward_prefetch", "limit_all_gathers", "sync_module_states", "use_orig_params")
"""Keys that Transformers knows, and does not read under FSDP2."""
_XLA_SWITCHES = ("xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings")

# Names from Accelerate's own configuration files. A suggestion by spelling alone would pick the wrong key.
_OTHER_NAMES = {
    "offload_params": "cpu_offload",
    "offload": "cpu_offload",
    "sharding_strategy": "reshard_after_forward",
    "gradient_checkpointing": "activation_checkpointing",
}


def is_on(value: object) -> bool:
    """Reads a switch as Accelerate's `str_to_bool` does."""
    return str(value).lower() in _TRUE


def settings_of(args: _Args) -> dict[str, Any]:
    """The run's `fsdp_config`, without the prefix `fsdp_` that any key may have. A prefixed key wins."""
    given = args.get("fsdp_config")
    if not isinstance(given, dict):
        return {}
    return given | {key.removeprefix("fsdp_"): value for key, value in given.items() if str(key).startswith("fsdp_")}


def _switch(value: object) -> str | None:
    return None if str(value).lower() in (*_TRUE, *_FALSE) else f"expected true or false, but got {excerpt(value)}."


def _strict_switch(value: object) -> str | None:
    """Transformers would take any text for true, even "false"."""
    return f"expected true or false, but got text: {excerpt(value)}." if isinstance(value, str) else _switch(value)


def _version(value: object) -> str | None:
    return None if str(value) == "2" else "the fleet shards only with FSDP2. Set this to 2, or leave it out."


def _wrap_policy(value: object) -> str | None:
    policies = (_BY_LAYER, _BY_SIZE, "NO_WRAP")
    hint = suggest(str(value).upper(), policies, "values")
    return None if value in policies else f"unknown value {excerpt(value)}. {hint}"


def _state_dict_type(value: object) -> str | None:
    return None if str(value).upper() in _STATE_DICT_TYPES else f"FSDP2 takes only {' or '.join(_STATE_DICT_TYPES)}."


def _class_names(value: object) -> str | None:
    names = value if isinstance(value, list) else [value]
    if value is None or all(isinstance(name, str) for name in names):
        return None
    return "expected the names of classes, such as [LlamaDecoderLayer]."


def _number(value: object) -> str | None:
    is_valid = isinstance(value, int | float) and not isinstance(value, bool) and value >= 0
    return None if is_valid else f"expected a number of 0 or more, but got {excerpt(value)}."


_CHECKS: dict[str, Callable[[object], str | None]] = {
    "version": _version,
    "reshard_after_forward": _switch,
    "cpu_offload": _strict_switch,
    "activation_checkpointing": _switch,
    "cpu_ram_efficient_loading": _switch,
    "state_dict_type": _state_dict_type,
    "auto_wrap_policy": _wrap_policy,
    "transformer_layer_cls_to_wrap": _class_names,
    "min_num_params": _number,
}
"""Each key that FSDP2 reads, with a function that says what is wrong with a value."""


def fsdp_faults(args: _Args) -> Iterator[Fault]:
    """What is wrong with the FSDP settings of a run that has `fsdp` on."""
    yield from _word_faults(args["fsdp"])
    given = args.get("fsdp_config")
    if isinstance(given, str):
        problem = "the workers would not find this file. Write its content here, as a mapping."
        yield Fault(("args", "fsdp_config"), problem)
    for key, value in given.items() if isinstance(given, dict) else ():
        if reason := _problem(str(key).removeprefix("fsdp_"), value):
            yield Fault(("args", "fsdp_config", key), reason)
    if is_on(settings_of(args).get("activation_checkpointing")) and _trainer_checkpoints(args):
        yield Fault(
            ("args", "fsdp_config", "activation_checkpointing"),
            "this cannot go with args.activation_checkpointing, which TRL turns on by default. Set that to false.",
        )
    if args.get("save_only_model") and str(settings_of(args).get("state_dict_type")).upper() == "SHARDED_STATE_DICT":
        problem = "Transformers refuses this beside a state_dict_type of SHARDED_STATE_DICT. Remove it."
        yield Fault(("args", "save_only_model"), problem)


def _word_faults(fsdp: object) -> Iterator[Fault]:
    words = fsdp.split() if isinstance(fsdp, str) else fsdp
    for word in words if isinstance(words, list) else ():
        if word in _WORDS_OF_FSDP1:
            problem = f"only FSDP1 has {word}, and the fleet shards only with FSDP2."
            yield Fault(("args", "fsdp"), f"{problem} Set this to true, or remove it to train with DDP.")
        elif word not in _WORDS:
            problem = f"unknown value '{shortened(str(word))}'. Set this to true, and any options in args.fsdp_config."
            yield Fault(("args", "fsdp"), problem)


def _problem(key: str, value: object) -> str | None:
    if key in _CHECKS:
        return _CHECKS[key](value)
    if key in _XLA_SWITCHES:
        return "this is for XLA, and the fleet trains on NVIDIA GPUs and CPUs. Remove it." if value else None
    if key in _KEYS_OF_FSDP1:
        return None
    return f"unknown key. {suggest(_OTHER_NAMES.get(key, key), _CHECKS)}"


def _trainer_checkpoints(args: _Args) -> bool:
    """Whether the trainer's own activation checkpointing is on. `gradient_checkpointing` is its older name."""
    given = (args.get("activation_checkpointing"), args.get("gradient_checkpointing"))
    return next((bool(value) for value in given if value is not None), True)


def ineffective_fsdp_settings(args: _Args) -> Iterator[str]:
    """Warns of the keys of a sharded run's `fsdp_config` that do nothing."""
    settings = settings_of(args)
    policy = settings.get("auto_wrap_policy", _BY_LAYER)
    for key in [key for key in _KEYS_OF_FSDP1 if key in settings]:
        yield f"args.fsdp_config.{key} does nothing, because only FSDP1 reads it."
    for key, needed in (("transformer_layer_cls_to_wrap", _BY_LAYER), ("min_num_params", _BY_SIZE)):
        if settings.get(key) and policy != needed:
            yield f"args.fsdp_config.{key} does nothing without auto_wrap_policy: {needed}."
    if is_on(settings.get("cpu_ram_efficient_loading")):
        yield "args.fsdp_config.cpu_ram_efficient_loading saves no memory, because each rank loads the model itself."
    if "state_dict_type" in settings:
        yield "args.fsdp_config.state_dict_type does nothing, because the fleet writes checkpoints and models itself."
