"""The selftest's report, as JSON and as lines of text."""

import os
import platform
from collections import Counter
from importlib import metadata
from typing import Literal

from pydantic import BaseModel, computed_field

from tunefleet_common.system.nvidia_driver import Driver

_LIBRARIES = ("torch", "triton", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "celery", "redis")


class Check(BaseModel):
    device: str
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    def line(self) -> str:
        return _line(self.status, self.device, self.name, self.detail)


class Timing(BaseModel):
    """A measured time. It is reported, but cannot fail the selftest."""

    device: str
    name: str
    seconds: float | None = None
    plain_seconds: float | None = None
    detail: str

    def line(self) -> str:
        return _line("timed", self.device, self.name, self.detail)


def _line(status: str, device: str, name: str, detail: str) -> str:
    return f"{status:<8} {device:<6} {name:<26} {detail}"


class GpuFacts(BaseModel):
    """What the report says about a GPU. The UUID is left out, because it identifies the card."""

    index: str
    name: str
    capability: str
    busy: bool


class Report(BaseModel):
    versions: dict[str, str]
    system: str
    driver: str | None = None
    driver_cuda: str | None = None
    gpus: list[GpuFacts] = []
    devices: list[str] = []
    """The devices that are tested."""
    checks: list[Check] = []
    timings: list[Timing] = []
    seconds: float = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def add(self, result: Check | Timing) -> None:
        if isinstance(result, Check):
            self.checks.append(result)
        else:
            self.timings.append(result)

    def add_driver(self, driver: Driver) -> None:
        self.driver, self.driver_cuda = driver.version, driver.cuda
        self.gpus = [GpuFacts.model_validate(gpu, from_attributes=True) for gpu in driver.gpus]

    def heading(self) -> str:
        lines = [
            "Versions " + ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            f"System   {self.system}",
            f"Driver   {self.driver}, for CUDA up to {self.driver_cuda}" if self.gpus else "Driver   none in use",
        ]
        for gpu in self.gpus:
            use = "busy" if gpu.busy else "idle"
            lines.append(f"GPU {gpu.index:<4} {gpu.name}, compute capability {gpu.capability or 'unknown'}, {use}")
        lines.append(f"Testing  {', '.join(self.devices) or 'nothing'}")
        return "\n".join(lines) + "\n"

    def summary(self) -> str:
        counts = Counter[str](check.status for check in self.checks)
        tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        return f"\n{tally}, in {self.seconds:.0f} s"


def new_report() -> Report:
    versions = {"tunefleet": _version("tunefleet"), "python": platform.python_version()}
    versions |= {name: _version(name) for name in _LIBRARIES}
    return Report(versions=versions, system=f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "missing"
