"""Finds the machine's GPUs without importing torch, and chooses the devices that get a worker."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.system.nvidia_driver import CPU_ON_PURPOSE, Gpu, read_driver

log = logging.getLogger(__name__)

MAX_SLOTS = 16
"""Each worker keeps its own copy of the training libraries and of CUDA's context, which is over a gigabyte."""

_END_OF_LIST = ("-1", "none", "NoDevFiles")
"""The usual ways to hide the remaining devices in CUDA_VISIBLE_DEVICES."""


@dataclass(frozen=True)
class Device:
    pin: str
    """The GPU as `--gpus` names it. Empty for a CPU worker."""
    description: str
    threads: int
    """The CPU threads of each of the device's workers."""
    uuid: str = ""
    slots: int = 1
    """How many workers share the device."""

    def environment(self, parent: Mapping[str, str]) -> dict[str, str]:
        # CUDA's indices shift when a GPU is lost, so a worker gets its GPU by UUID. Where the driver tells no UUID,
        # CUDA must at least number the devices by bus, as the driver does, and not by speed.
        defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        own = {"CUDA_VISIBLE_DEVICES": self.uuid or self.pin, "OMP_NUM_THREADS": str(self.threads)}
        return defaults | dict(parent) | own


def hides_all_gpus(environment: Mapping[str, str]) -> bool:
    limit = environment.get("CUDA_VISIBLE_DEVICES")
    return limit is not None and not _visible_entries(limit)


def find_gpus(environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """All GPUs, faulty GPUs included. Raises FleetError if the driver is unusable, unless all GPUs are hidden."""
    if hides_all_gpus(environment):
        return []
    driver = read_driver(environment)
    return driver.gpus if driver else []


def choose_devices(
    found: list[Gpu], environment: Mapping[str, str], workers: int | None, gpus: str | None, slots: int = 1
) -> list[Device]:
    """The GPUs named in `gpus`, or else the idle visible GPUs, or else CPU devices. `workers` counts devices."""
    if not 1 <= slots <= MAX_SLOTS:
        raise InputError(f"A device cannot have {slots} slots. Ask for 1 to {MAX_SLOTS}.")
    if workers is not None and workers < 1:
        raise InputError(f"{workers} workers would train nothing. Ask for 1 or more.")
    chosen = _choose_gpus(visible_gpus(found, environment), gpus)
    if chosen and workers and workers > len(chosen):
        raise InputError(f"{workers} workers need a GPU each, and only {_list(chosen)} can be taken. Ask for fewer.")

    cores = len(os.sched_getaffinity(0))
    count = workers or len(chosen) or min(2, cores)
    given = environment.get("OMP_NUM_THREADS", "")
    threads = int(given) if given.isdigit() and int(given) else max(1, cores // (count * slots))
    if chosen:
        return [gpu_device(gpu, threads, slots) for gpu in chosen[:count]]
    return [Device("", f"CPU ({threads} thread{'s' * (threads > 1)})", threads, slots=slots)] * count


def gpu_device(gpu: Gpu, threads: int = 1, slots: int = 1) -> Device:
    return Device(gpu.index, f"GPU {gpu.index} ({gpu.name})", threads, gpu.uuid, slots)


def visible_gpus(found: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows. Its indices are read as nvidia-smi's indices."""
    limit = environment.get("CUDA_VISIBLE_DEVICES")
    if limit is None or not found:
        return found
    visible = []
    for entry in _visible_entries(limit):
        if matches := _matches(found, entry):
            visible += matches
        elif entry.startswith("MIG-"):  # CUDA also takes older forms of an instance's name.
            visible.append(Gpu(entry, entry, "MIG instance"))
        else:
            raise InputError(f"CUDA_VISIBLE_DEVICES names '{entry}', but the GPUs are {_list(found)}. Correct it.")
    return list(dict.fromkeys(visible))


def fault_of(gpu: Gpu) -> str:
    return f"GPU {gpu.index} cannot be used: {gpu.fault}"


def _choose_gpus(visible: list[Gpu], names: str | None) -> list[Gpu]:
    if names is not None and not (names == "all" and visible):
        return _named(visible, names)
    usable = [gpu for gpu in visible if not gpu.fault]
    faults = [fault_of(gpu) for gpu in visible if gpu.fault]
    if faults and not usable:
        raise FleetError(" ".join([*faults, CPU_ON_PURPOSE]))
    for fault in faults:
        log.warning("%s The fleet goes on without this GPU.", fault)
    if names == "all":
        return usable
    free = [gpu for gpu in usable if not gpu.busy]
    if usable and not free:
        raise InputError(
            "Other processes compute on every visible GPU. Name the GPUs to share with --gpus, "
            "or set CUDA_VISIBLE_DEVICES to an empty value to train on the CPU."
        )
    return free


def _named(visible: list[Gpu], names: str) -> list[Gpu]:
    chosen = []
    for entry in _entries(names) or [names]:
        if not (matches := _matches(visible, entry)):
            known = f"The visible GPUs are {_list(visible)}" if visible else "No GPU is visible; leave out --gpus"
            raise InputError(f"There is no GPU '{entry}' to take. {known}.")
        chosen += matches
    for gpu in chosen:
        if gpu.fault:
            raise FleetError(f"{fault_of(gpu)} Until then, leave this GPU out of --gpus.")
    return list(dict.fromkeys(chosen))


def _entries(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, re.split(r"[,\s]+", text))))


def _visible_entries(limit: str) -> list[str]:
    return list(takewhile(lambda entry: entry not in _END_OF_LIST, _entries(limit)))


def _matches(gpus: list[Gpu], entry: str) -> list[Gpu]:
    """The GPU that an index or the start of a UUID names. The index of a GPU under MIG names all its instances."""
    if not entry.startswith(("GPU-", "MIG-")):
        return [gpu for gpu in gpus if entry and entry in (gpu.index, gpu.parent)]
    if by_uuid := [gpu for gpu in gpus if gpu.uuid.startswith(entry)]:
        return by_uuid[:1]
    if entry.startswith("GPU-"):  # A lost GPU no longer tells its UUID.
        return [gpu for gpu in gpus if gpu.fault and not gpu.uuid]
    return []


def _list(gpus: list[Gpu]) -> str:
    return ", ".join(gpu.index for gpu in gpus)
