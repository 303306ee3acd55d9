"""Reads the process-wide settings that no Python namespace shows: torch's C++ flags and the standard streams."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

_SWAPPED = re.compile(
    r"torch\.(\w*(tf32|float32_matmul_precision|deterministic_algorithms)\w*|cudnn_(benchmark|deterministic)"
    r"|get_default_dtype|get_num_threads)"
)
_READERS = {
    f"torch.{name.removeprefix('_get_')}": getattr(torch._C, name)
    for name in dir(torch._C)
    if name.startswith("_get_") and (name.endswith("_enabled") or hasattr(torch._C, name.replace("_get_", "_set_")))
} | {
    f"torch.{name}": getattr(torch, name)
    for name in ("is_grad_enabled", "is_inference_mode_enabled", "is_anomaly_enabled", "get_num_threads")
}


def read() -> dict[str, object]:
    values: dict[str, object] = {
        "torch.autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "torch.get_default_dtype": torch.get_default_dtype(),
        "torch's modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "torch.set_flush_denormal": sys.float_info.min / 2 == 0,
    }
    for name, reader in _READERS.items():
        with suppress(TypeError, RuntimeError):  # The reader needs an argument, or is not for this build.
            if type(value := reader()) in (bool, int, str, tuple) and name != "torch.thread_name":
                values[name] = value
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        values[f"sys.{name}"] = id(stream), getattr(stream, "closed", False)
    with suppress(OSError):
        values["the working folder"] = Path.cwd()
    return values


def is_swapped(name: str) -> bool:
    """Whether `ProcessState` gives each run its own value, so that a change reaches no other run."""
    return bool(_SWAPPED.fullmatch(name))
