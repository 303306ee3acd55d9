"""Which GPUs a fleet would take, and whether the installed torch can compute on them."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping

from tunefleet.checks.finding import Finding, ok, problem, warning
from tunefleet_common.devices import Device, fault_of, gpu_device, hides_all_gpus, visible_gpus
from tunefleet_common.nvidia_driver import read_driver
from tunefleet_common.settings import Settings

_TORCH_SECONDS = 300
_ON_THE_CPU = "so a fleet here trains on the CPU"

# Only a kernel shows whether this build has code for the card. It takes memory, so it is not run on a busy one.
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
    visible = visible_gpus(driver.gpus, environment)
    for gpu in visible:
        if gpu.fault:
            yield Finding("problem", fault_of(gpu))
    free = [gpu_device(gpu) for gpu in visible if not gpu.fault and not gpu.busy]
    busy = [gpu_device(gpu) for gpu in visible if not gpu.fault and gpu.busy]
    if not free and not busy:
        return
    if free:
        within = "" if limit is None else f", within CUDA_VISIBLE_DEVICES={limit}"
        yield ok(f"A fleet would take {_listed(free)}{within}.")
    if busy:
        outcome = "leaves that out" if free else "finds none free"
        yield warning(
            f"Something computes on {_listed(busy)}, so a new fleet {outcome}.",
            "Unless that is your own fleet, wait for it to end, or share the GPUs with --gpus.",
        )
    yield _torch((free or busy)[0], environment, compute=bool(free))
    if not (environment.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield warning(
            "There is no C compiler, with which Triton builds the kernels that TRL uses on a GPU.",
            "Install gcc, or set CC.",
        )


def _listed(devices: list[Device]) -> str:
    return ", ".join(device.description for device in devices)


def _torch(device: Device, environment: Mapping[str, str], compute: bool) -> Finding:
    command = [sys.executable, "-P", "-c", _PROBE, "compute" if compute else "look"]
    try:
        result = subprocess.run(
            command, env=device.environment(environment), capture_output=True, text=True, timeout=_TORCH_SECONDS
        )
    except subprocess.TimeoutExpired:
        return problem(f"torch gave no answer in {_TORCH_SECONDS} s.", "See whether nvidia-smi shows a fault.")
    fix = "Install a CUDA build of torch that suits the card and the CUDA version that nvidia-smi shows."
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"it ended with status {result.returncode}"]
        reason = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
        return problem(f"torch cannot use {device.description}: {reason}", f"{fix} Or update the driver.")
    version, cuda = json.loads(result.stdout.splitlines()[-1])
    if not cuda:
        return problem(f"torch {version} is built without CUDA, so it cannot use {device.description}.", fix)
    return ok(f"torch {version}, with CUDA {cuda}, {'computes on' if compute else 'sees'} {device.description}.")
