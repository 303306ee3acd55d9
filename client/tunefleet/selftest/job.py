"""A program that tests some devices, and appends each result to a file as a line of JSON.

Each job is a process, so that several devices are tested at once, and so that ending a job ends all its subprocesses.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tunefleet.selftest import plain_trl, timings
from tunefleet.selftest.cases import SLOTS
from tunefleet.selftest.checks import Checks
from tunefleet.selftest.failures import CheckFailed
from tunefleet.selftest.fleet import TemporaryFleet
from tunefleet.selftest.report import Check, Timing
from tunefleet_common.protocol.selftest import PlainFolder
from tunefleet_common.system.devices import Device


class Job(BaseModel):
    kind: Literal["alone", "together"]
    """A job tests one device alone, or the devices of one model together. The "alone" jobs run first."""
    devices: list[Device]
    plain_root: Path
    homes: Path
    results_file: Path

    @property
    def label(self) -> str:
        return _label_of(self.devices)


def _label_of(devices: list[Device]) -> str:
    pins = [device.pin for device in devices if device.pin]
    return f"GPU {','.join(pins)}" if pins else "CPU"


def _test_alone(job: Job) -> Iterator[Check | Timing]:
    (device,), folder = job.devices, PlainFolder(job.plain_root)
    try:
        plain_trl.train_cases(folder, device)
        yield Check(device=job.label, name="torch", status="passed", detail=folder.device_description.read_text())
    except CheckFailed as failure:
        yield Check(device=job.label, name="torch", status="failed", detail=str(failure))
    if not folder.device_description.exists():
        yield Check(device=job.label, name="training", status="skipped", detail="torch cannot use the device")
        return
    with closing(TemporaryFleet(job.devices, job.homes, parks_runs=True)) as fleet:
        checks = Checks(job.label, fleet, folder)
        yield timings.time_step(job.label, fleet, folder)
        yield timings.time_switch(job.label, "switch to a live run", fleet, folder)
        yield from checks.plain_trl()
        yield from checks.switches_and_a_kill()
        yield from checks.out_of_memory()
        yield from checks.device_assert()


def _test_together(job: Job) -> Iterator[Check | Timing]:
    folder = PlainFolder(job.plain_root)
    with closing(TemporaryFleet(job.devices, job.homes, parks_runs=False)) as fleet:
        checks = Checks(job.label, fleet, folder)
        yield from checks.groups()
        yield from checks.rebuilds()
        yield timings.time_switch(job.label, "switch to a rebuilt run", fleet, folder)
    shared = [replace(job.devices[0], slots=SLOTS)]
    with closing(TemporaryFleet(shared, job.homes, parks_runs=True)) as fleet:
        yield from Checks(_label_of(shared), fleet, folder).slots()


def main(job: Job) -> None:
    os.chdir(job.homes)  # Keeps the user's `.env` from being read.
    for result in _test_alone(job) if job.kind == "alone" else _test_together(job):
        with job.results_file.open("a") as file:
            print(result.model_dump_json(), file=file)


if __name__ == "__main__":
    main(Job.model_validate_json(sys.argv[1]))
