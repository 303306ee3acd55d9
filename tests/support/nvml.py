"""Machines with GPUs, as the real pynvml sees them through a stand-in for NVIDIA's library, `nvml.c`."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Card:
    """The driver answers "not supported" for an empty text. The errors are pynvml's codes."""

    uuid: str
    name: str = "Stand-in, 80GB"
    busy: bool = False
    capability: str = "9.0"
    handle_error: int = 0
    query_error: int = 0
    instances: "tuple[Card, ...] | None" = None
    """None unless MIG is on."""


CARDS = [Card(f"GPU-{n}{n}{n}{n}-abcd", busy=n == 1) for n in range(4)]


def compile_library(folder):
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def machine(library_folder, cards=CARDS, cuda=13000, init=0):
    """The environment variables of a machine with these cards. `init` is an error's code, "hang" or "crash"."""
    values = {0: {"INIT": init, "VERSION": "580.65.06", "CUDA": cuda, "COUNT": len(cards)}}
    for index, card in enumerate(cards):
        handle = 100 * (index + 1)
        for offset, part in enumerate([card, *(card.instances or ())]):
            values[handle + offset] = _values_of(part)
    variables = {
        f"STAND_IN_NVML_{handle}_{key}": str(value) for handle, keys in values.items() for key, value in keys.items()
    }
    search_path = filter(None, [str(library_folder), os.environ.get("LD_LIBRARY_PATH")])
    return variables | {"LD_LIBRARY_PATH": os.pathsep.join(search_path)}


def _values_of(card):
    return {
        "UUID": card.uuid,
        "NAME": card.name,
        "BUSY": int(card.busy),
        "CAPABILITY": card.capability,
        "HANDLE_ERROR": card.handle_error,
        "QUERY_ERROR": card.query_error,
        "MIG": int(card.instances is not None),
    }
