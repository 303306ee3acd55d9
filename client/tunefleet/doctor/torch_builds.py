"""Says which build of torch suits a driver and its GPUs, and how to install that build."""

import shlex
import sys
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from tunefleet_common.system.nvidia_driver import Gpu


@dataclass(frozen=True)
class Build:
    backend: str
    """The build's name in uv's `--torch-backend`."""
    least_cuda: str
    """What the driver must support. A build runs on any driver for the same major version of CUDA, or a later one."""
    least_driver: int
    least_capability: str
    first_capability_beyond: str
    remark: str = ""

    def has_code_for(self, capability: str) -> bool:
        return Version(self.least_capability) <= Version(capability) < Version(self.first_capability_beyond)

    def runs_on(self, driver_cuda: str) -> bool:
        return Version(driver_cuda) >= Version(self.least_cuda)


# From the support matrices of torch 2.11 to 2.14. The first build that fits is the one to take.
BUILDS = (
    Build("cu130", "13.0", 580, "7.5", "13.0"),
    Build("cu126", "12.0", 525, "5.0", "10.0"),
    Build("cu128", "12.0", 525, "7.5", "13.0", remark=", which ends with torch 2.11"),
)


def advise(driver_cuda: str, gpus: list[Gpu]) -> str:
    """Returns advice for a user whose installed torch cannot use the GPUs."""
    capabilities = sorted({gpu.capability for gpu in gpus if gpu.capability}, key=Version)
    if not (driver_cuda and capabilities):
        return "Install a CUDA build of torch that suits the card and the CUDA version that nvidia-smi shows."
    cards = f"compute capability {' and '.join(capabilities)}"
    for_the_cards = [build for build in BUILDS if all(map(build.has_code_for, capabilities))]
    if not for_the_cards:
        return f"No build of torch that tunefleet takes has code for {cards}. Leave GPUs out with CUDA_VISIBLE_DEVICES."
    build = next((build for build in for_the_cards if build.runs_on(driver_cuda)), None)
    if build is None:
        least = min(build.least_driver for build in for_the_cards)
        return f"The driver supports only CUDA {driver_cuda}, which is too old. Update it to version {least} or later."
    return (
        f"With a driver for CUDA {driver_cuda} and {cards}, install the build {build.backend}{build.remark}.\n"
        f"In a clone:      make setup TORCH_BACKEND={build.backend}\n"
        f"For the image:   put TORCH_BACKEND={build.backend} into deploy/.env, and build the image again\n"
        f"Anywhere else:   {_uv_command(build)}"
    )


def _uv_command(build: Build) -> str:
    requirements = map(Requirement, metadata.requires("tunefleet") or ())
    torch = next((str(each) for each in requirements if each.name == "torch"), "torch")
    options = ["--python", sys.executable, "--torch-backend", build.backend, "--reinstall-package", "torch"]
    return shlex.join(["uv", "pip", "install", *options, torch])
