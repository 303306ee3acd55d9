"""Checks which GPUs a fleet would take, and whether the installed torch can compute on them."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping

from tunefleet.doctor import compilers, torch_builds
from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet_common.system.devices import Device, fault_of, gpu_device, hides_all_gpus, visible_gpus
from tunefleet_common.system.nvidia_driver import Gpu, read_driver
from tunefleet_common.system.settings import Settings

_TORCH_SECONDS = 300
_ON_THE_CPU = "so a fleet here trains on the CPU"

# Only running a kernel shows whether torch has code for the card. That takes GPU memory, so a busy GPU runs none.
_PROBE = """
import json, sys, torch
if torch.version.cuda and not torch.cuda.is_available():
    torch.cuda.init()
if torch.version.cuda and sys.argv[1] == "compute":
    torch.ones(1, device="cuda").add(1).item()
print(json.dumps([torch.__version__, torch.version.cuda]))
"""


def check(settings: Settings) -> Iterator[Finding]:
    environment = settings.environment()
    limit = environment.get("CUDA_VISIBLE_DEVICES")
    if hides_all_gpus(environment):
        fix = "Unless that is what you want, unset it, or have it name the GPUs to use."
        yield warning(f"CUDA_VISIBLE_DEVICES='{limit}' hides all GPUs, {_ON_THE_CPU}.", fix)
        return
    if (driver := read_driver(environment)) is None:
        fix = "If this is a container on a machine with a GPU, give Docker --gpus all."
        yield warning(f"There is no NVIDIA GPU, {_ON_THE_CPU}.", fix)
        return
    yield ok(f"The driver has version {driver.version or 'unknown'}, for CUDA up to {driver.cuda or 'unknown'}.")
    visible = visible_gpus(driver.gpus, environment)
    yield from (Finding("problem", fault_of(gpu)) for gpu in visible if gpu.fault)
    usable = [gpu for gpu in visible if not gpu.fault]
    yield from _choice(usable, limit)
    advice = torch_builds.advise(driver.cuda, usable)
    for gpu in _one_of_each_kind(usable):
        yield _torch(gpu_device(gpu), environment, advice, compute=not gpu.busy)
    yield from compilers.check_triton(environment)


def _choice(usable: list[Gpu], limit: str | None) -> Iterator[Finding]:
    free = [gpu for gpu in usable if not gpu.busy]
    busy = [gpu for gpu in usable if gpu.busy]
    if free:
        within = "" if limit is None else f", within CUDA_VISIBLE_DEVICES={limit}"
        yield ok(f"A fleet would take {_listed(free)}{within}.")
    if busy:
        outcome = "leaves that out" if free else "finds none free"
        yield warning(
            f"Something computes on {_listed(busy)}, so a new fleet {outcome}.",
            "Unless that is your own fleet, wait for it to end, or share the GPUs with --gpus.",
        )


def _listed(gpus: list[Gpu]) -> str:
    return ", ".join(gpu_device(gpu).description for gpu in gpus)


def _one_of_each_kind(gpus: list[Gpu]) -> list[Gpu]:
    """Returns a GPU of each compute capability, a free GPU if possible. A torch build covers only some capabilities."""
    by_capability: dict[str, Gpu] = {}
    for gpu in sorted(gpus, key=lambda gpu: gpu.busy):
        by_capability.setdefault(gpu.capability, gpu)
    return list(by_capability.values())


def _torch(device: Device, environment: Mapping[str, str], fix: str, compute: bool) -> Finding:
    command = [sys.executable, "-P", "-c", _PROBE, "compute" if compute else "look"]
    try:
        result = subprocess.run(
            command, env=device.environment(environment), capture_output=True, text=True, timeout=_TORCH_SECONDS
        )
    except subprocess.TimeoutExpired:
        return problem(f"torch gave no answer in {_TORCH_SECONDS} s.", "See whether nvidia-smi shows a fault.")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"it ended with status {result.returncode}"]
        reason = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
        return problem(f"torch cannot use {device.description}: {reason}", fix)
    version, cuda = json.loads(result.stdout.splitlines()[-1])
    if not cuda:
        return problem(f"torch {version} is built without CUDA, so it cannot use {device.description}.", fix)
    return ok(f"torch {version}, with CUDA {cuda}, {'computes on' if compute else 'sees'} {device.description}.")
