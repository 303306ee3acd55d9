"""Works out what `load_in_4bit`, `load_in_8bit` and their options ask for, once all are in `quantization_config`."""

from collections.abc import Callable
from typing import Any

from tunefleet_common.spec import key_paths
from tunefleet_common.spec.renamed_settings import QUANTIZATION_CONFIG, UntranslatableError

_FLAG_OF = {"nf4": "load_in_4bit", "fp4": "load_in_4bit", "int8": "load_in_8bit"}
_FLAGS = ("load_in_4bit", "load_in_8bit")


def settled_quantization(model: Any, name: str, warn: Callable[[str], None]) -> Any:
    """`model` with a `quantization_config` only if that quantizes. No choice may decide whether it does."""
    config = key_paths.get(model, QUANTIZATION_CONFIG)
    if not isinstance(config, dict):
        return model
    flags = [flag for flag in _FLAGS if config.get(flag)]
    options = {key: value for key, value in config.items() if key not in _FLAGS}
    if len(flags) > 1:
        raise UntranslatableError("load_in_4bit and load_in_8bit cannot both be true. Keep one of them.")
    if quantization := model.get("quantization"):
        agrees = all(config[flag] == (flag == _FLAG_OF.get(str(quantization))) for flag in _FLAGS if flag in config)
        if options or not agrees:
            raise UntranslatableError(
                f"{name}.quantization is {quantization}, which decides this too. Remove this, or set that to null."
            )
        if flags:
            warn(f"{name}.quantization is {quantization}, which counts in place of the defaults of {flags[0]}.")
        return key_paths.without(model, QUANTIZATION_CONFIG)
    if (method := options.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        if flags:
            raise UntranslatableError(f"{name}.kwargs.quantization_config asks for {method}. Keep one of them.")
        return key_paths.put(model, QUANTIZATION_CONFIG, options)
    if flags:
        return key_paths.put(model, QUANTIZATION_CONFIG, {flags[0]: True} | options)
    if options:
        warn(f"bitsandbytes' options do nothing where {name} has neither load_in_4bit nor load_in_8bit.")
    return key_paths.without(model, QUANTIZATION_CONFIG)
