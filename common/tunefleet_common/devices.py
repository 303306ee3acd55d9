"""Finds the machine's GPUs without importing torch, and chooses the devices that get a worker."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from tunefleet_common.errors import InputError


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    busy: bool = False


@dataclass(frozen=True)
class Device:
    """`pin` is the worker's CUDA_VISIBLE_DEVICES, which is empty for a CPU worker."""

    pin: str
    description: str
    threads: int

    def environment(self, parent: Mapping[str, str]) -> dict[str, str]:
        # CUDA numbers devices by speed unless told otherwise, and nvidia-smi numbers them by bus.
        defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return defaults | dict(parent) | {"CUDA_VISIBLE_DEVICES": self.pin, "OMP_NUM_THREADS": str(self.threads)}


def _query(option: str) -> list[list[str]]:
    result = subprocess.run(["nvidia-smi", option, "--format=csv,noheader"], capture_output=True, text=True)
    # It fails where the tools are installed and the driver or the cards are not.
    lines = result.stdout.splitlines() if result.returncode == 0 else []
    return [[cell.strip() for cell in line.split(",", 2)] for line in lines if line.strip()]


def find_gpus() -> list[Gpu]:
    if shutil.which("nvidia-smi") is None:
        return []
    busy = {row[0] for row in _query("--query-compute-apps=gpu_uuid")}
    return [Gpu(index, uuid, name, uuid in busy) for index, uuid, name in _query("--query-gpu=index,uuid,name")]


def choose_devices(
    found: list[Gpu], environment: Mapping[str, str], workers: int | None, gpus: str | None
) -> list[Device]:
    """The GPUs in `gpus`, or else the visible ones on which nothing computes, or else CPU workers."""
    if workers is not None and workers < 1:
        raise InputError(f"{workers} workers would train nothing. Ask for 1 or more.")
    visible = _visible(found, environment.get("CUDA_VISIBLE_DEVICES"))
    if gpus == "all" and visible:
        chosen = visible
    elif gpus is not None:
        chosen = _named(visible, gpus)
    elif not (chosen := [gpu for gpu in visible if not gpu.busy]) and visible:
        raise InputError(
            "Other processes compute on every visible GPU. Name the GPUs to share with --gpus, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to train on the CPU."
        )
    if chosen and workers and workers > len(chosen):
        raise InputError(f"{workers} workers need a GPU each, and only {_list(chosen)} can be taken. Ask for fewer.")

    cores = len(os.sched_getaffinity(0))
    count = workers or len(chosen) or min(2, cores)
    given = environment.get("OMP_NUM_THREADS", "")
    threads = int(given) if given.isdigit() and int(given) else max(1, cores // count)
    if chosen:
        return [Device(gpu.index, f"GPU {gpu.index} ({gpu.name})", threads) for gpu in chosen[:count]]
    return [Device("", f"CPU ({threads} thread{'s' * (threads > 1)})", threads)] * count


def _entries(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, re.split(r"[,\s]+", text))))


def _match(gpus: list[Gpu], entry: str) -> Gpu | None:
    by_uuid = entry.startswith("GPU-")
    return next((gpu for gpu in gpus if (gpu.uuid.startswith(entry) if by_uuid else gpu.index == entry)), None)


def _visible(found: list[Gpu], limit: str | None) -> list[Gpu]:
    if limit is None or not found:
        return found
    visible = []
    for entry in _entries(limit):
        if entry.startswith("MIG-"):
            visible.append(Gpu(entry, entry, "MIG instance"))
        elif gpu := _match(found, entry):
            visible.append(gpu)
        elif entry in ("-1", "none", "NoDevFiles"):  # The usual ways to hide the remaining devices.
            break
        else:
            raise InputError(f"CUDA_VISIBLE_DEVICES names '{entry}', but the GPUs are {_list(found)}. Correct it.")
    return visible


def _named(visible: list[Gpu], names: str) -> list[Gpu]:
    chosen = []
    for entry in _entries(names) or [names]:
        if (gpu := _match(visible, entry)) is None:
            known = f"The visible GPUs are {_list(visible)}" if visible else "No GPU is visible; leave out --gpus"
            raise InputError(f"There is no GPU '{entry}' to take. {known}.")
        chosen.append(gpu)
    return list(dict.fromkeys(chosen))


def _list(gpus: list[Gpu]) -> str:
    return ", ".join(gpu.index for gpu in gpus)
