"""Which GPUs a fleet would take, and whether the installed torch can compute on them."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping

from tunefleet.checks.finding import Finding, ok, problem, warning
from tunefleet_common.devices import Device, Gpu, choose_devices, find_gpus
from tunefleet_common.settings import Settings

_DRIVER_SECONDS = 60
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
    if finding := _driver():
        yield finding
        return
    found, environment = find_gpus(), settings.environment()
    limit = environment.get("CUDA_VISIBLE_DEVICES")
    # With none busy, the choice is all that are visible.
    idle = [Gpu(gpu.index, gpu.uuid, gpu.name) for gpu in found]
    visible = [device for device in choose_devices(idle, environment, None, None) if device.pin]
    if not visible:
        yield warning(
            f"CUDA_VISIBLE_DEVICES='{limit}' hides all {len(found)} GPUs, {_ON_THE_CPU}.",
            "Unset it, or have it name the GPUs to use.",
        )
        return
    taken = {gpu.index for gpu in found if gpu.busy}
    free = [device for device in visible if device.pin not in taken]
    if free:
        within = "" if limit is None else f", within CUDA_VISIBLE_DEVICES={limit}"
        yield ok(f"A fleet would take {_listed(free)}{within}.")
    if busy := [device for device in visible if device.pin in taken]:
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


def _driver() -> Finding | None:
    """None if there are GPUs."""
    if shutil.which("nvidia-smi") is None:
        fix = "If there is an NVIDIA GPU, install its driver, and give Docker --gpus all."
        return warning(f"nvidia-smi is not on PATH, {_ON_THE_CPU}.", fix)
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS)
    except subprocess.TimeoutExpired:
        return problem(f"nvidia-smi gave no answer in {_DRIVER_SECONDS} s.", "The driver hangs. Restart the machine.")
    if result.returncode == 0 and result.stdout.strip():
        return None
    said = (result.stdout + result.stderr).strip().partition("\n")[0]
    return warning(
        f"nvidia-smi finds no GPU ({said or 'it lists none'}), {_ON_THE_CPU}.",
        "If there is one, restart the machine after an update of the driver, or install the driver again.",
    )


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
