"""Asks NVIDIA's driver for its GPUs, and tells a machine without a GPU from a machine whose GPU is unusable."""

import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tunefleet_common.errors import FleetError
from tunefleet_common.system.processes import python_module

ANSWER_SECONDS = 60
ROOT = Path("/")
"""Where /dev and /sys are looked for."""
CPU_ON_PURPOSE = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty value."

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", "run/systemd/container", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")

# Keyed by the names of NVML's errors. A machine without a GPU also gives the errors in _NO_DRIVER.
_NO_DRIVER = {
    "LibraryNotFound": (
        "the driver's library, libnvidia-ml.so.1, is not installed. "
        "Install NVIDIA's driver or, for a container, NVIDIA's container toolkit."
    ),
    "DriverNotLoaded": (
        "NVIDIA's driver is not loaded. Run `sudo modprobe nvidia`, or install the driver again for this kernel."
    ),
}
_BROKEN_DRIVER = {
    "LibRmVersionMismatch": (
        "NVIDIA's loaded driver and its library differ in version, as after an update. Restart the machine."
    ),
    "NoPermission": "this user has no permission to use NVIDIA's driver. Give the user access to /dev/nvidia*.",
}
_GENERAL_FIX = "Restart the container, if this is one, or else the machine. `dmesg` may name the cause."


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG instance, whose `index` is its UUID."""

    index: str
    uuid: str
    """Empty if the driver does not tell."""
    name: str
    busy: bool = False
    capability: str = ""
    """The compute capability, such as 8.6. Empty if the driver does not tell."""
    parent: str = ""
    """The index of the GPU that a MIG instance is a part of."""
    fault: str = ""
    """Why the GPU is unusable, and the fix."""


@dataclass(frozen=True)
class Driver:
    version: str = ""
    cuda: str = ""
    """The newest CUDA that the driver supports, such as 12.4. Empty if the driver does not tell."""
    gpus: list[Gpu] = field(default_factory=list)


def read_driver(environment: Mapping[str, str]) -> Driver | None:
    """None if there is no GPU here. Raises FleetError if there is a GPU and the driver cannot be used."""
    answer = json.loads(_ask_nvml(environment))
    if gpus := answer.get("gpus"):
        return Driver(answer["version"], answer["cuda"], [Gpu(**gpu) for gpu in gpus])
    error = answer.get("error")
    if error and error not in _NO_DRIVER:
        raise _unusable(_BROKEN_DRIVER.get(error, f"NVIDIA's driver fails with '{answer['message']}'. {_GENERAL_FIX}"))
    if sign := _sign_of_a_gpu(environment):
        cause = _NO_DRIVER.get(error, f"NVIDIA's driver lists no GPU. {_GENERAL_FIX}")
        raise _unusable(f"{sign}, but {cause}")
    return None


def _unusable(cause_and_fix: str) -> FleetError:
    return FleetError(f"The GPUs cannot be used: {cause_and_fix} {CPU_ON_PURPOSE}")


def _ask_nvml(environment: Mapping[str, str]) -> str:
    process = subprocess.Popen(
        python_module("tunefleet_common.system.nvml"),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, complaints = process.communicate(timeout=ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unusable(f"NVIDIA's driver gave no answer in {ANSWER_SECONDS} s. Restart the machine.") from None
    finally:
        process.kill()  # Without a wait: a process that is stuck in the driver outlives SIGKILL.
    if process.returncode:
        last_words = complaints.strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise _unusable(f"asking NVIDIA's driver ended with {last_words}. Install nvidia-ml-py and the driver again.")
    return output.strip().rpartition("\n")[2]  # The library may print warnings of its own first.


def _sign_of_a_gpu(environment: Mapping[str, str]) -> str | None:
    """Evidence, found without the driver, that this process is meant to have a GPU."""
    if node := min(ROOT.glob("dev/nvidia[0-9]*"), default=None):
        return f"there is /dev/{node.name}"
    if _in_container(environment):  # A container sees the host's PCI bus, whether or not it was given a GPU.
        return None
    if card := min(filter(_is_nvidia_gpu, ROOT.glob("sys/bus/pci/devices/*")), default=None):
        return f"there is an NVIDIA card at PCI address {card.name}"
    return None


def _in_container(environment: Mapping[str, str]) -> bool:
    has_file = any((ROOT / name).exists() for name in _CONTAINER_FILES)
    return has_file or any(name in environment for name in _CONTAINER_VARIABLES)


def _is_nvidia_gpu(card: Path) -> bool:
    if (card / "driver").resolve().name == "vfio-pci":  # The card is set aside for a virtual machine.
        return False
    try:
        vendor, kind = (card / "vendor").read_text(), (card / "class").read_text()
    except OSError:
        return False
    return vendor.strip() == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS)
