"""Implements `tunefleet selftest`: chooses the devices, plans their jobs, and prints the report."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TextIO

from tunefleet.display.terminal import notify
from tunefleet.doctor.compilers import check_triton
from tunefleet.selftest.job import Job
from tunefleet.selftest.report import Check, Report, Timing, new_report
from tunefleet.selftest.running import run_jobs
from tunefleet.selftest.sandbox import Sandbox, temporary_sandbox
from tunefleet_common.errors import FleetError
from tunefleet_common.protocol.selftest import PlainFolder
from tunefleet_common.system.devices import Device, choose_devices, fault_of, hides_all_gpus, visible_gpus
from tunefleet_common.system.installation import require_whole_package
from tunefleet_common.system.nvidia_driver import read_driver
from tunefleet_common.system.processes import termination_event
from tunefleet_common.system.settings import library_variables

_DETAIL_LENGTH = 600


def run_selftest(workers: int | None, gpus: str | None, json: bool) -> int:
    """Returns the exit status. With `json`, the lines of text go to stderr."""
    require_whole_package("`tunefleet selftest`")
    try:
        report = _test(workers, gpus, sys.stderr if json else sys.stdout)
    except KeyboardInterrupt:
        notify("Interrupted. The selftest has removed its processes and files.")
        return 130
    if json:
        print(report.model_dump_json())
    return int(not report.passed)


def _test(workers: int | None, gpus: str | None, text_output: TextIO) -> Report:
    began, report = time.monotonic(), new_report()
    environment = library_variables() | dict(os.environ)  # As for a fleet, `.env` may limit the GPUs.
    devices, faults = _choose(report, environment, workers, gpus)
    report.devices = [device.description for device in devices]
    print(report.heading(), file=text_output, flush=True)

    interrupted = termination_event()  # From here on, a signal must not interrupt the cleanup.
    with temporary_sandbox() as sandbox:

        def record(result: Check | Timing) -> None:
            result.detail = " ".join(sandbox.anonymized(result.detail).split())[:_DETAIL_LENGTH]
            report.add(result)
            print(result.line(), file=text_output, flush=True)

        for fault in faults:
            record(Check(device="GPUs", name="driver", status="failed", detail=fault))
        if any(device.pin for device in devices):
            for lack in check_triton(environment):
                record(Check(device="GPUs", name="compiler", status="failed", detail=f"{lack.text} {lack.fix}"))
        if devices:
            notify("This takes some minutes. The first results come once plain TRL has trained.")
        alone = _jobs_alone(devices, sandbox)
        run_jobs(alone, sandbox.environment(environment), record, interrupted)
        together = _jobs_together(devices, alone, sandbox)
        run_jobs(together, sandbox.environment(environment), record, interrupted)
    report.seconds = time.monotonic() - began
    print(report.summary(), file=text_output, flush=True)
    return report


def _choose(
    report: Report, environment: Mapping[str, str], workers: int | None, gpus: str | None
) -> tuple[list[Device], list[str]]:
    """Returns the devices that a fleet would take, and the faults of unusable GPUs. Records the driver in `report`."""
    try:
        driver = None if hides_all_gpus(environment) else read_driver(environment)
        if driver:
            report.add_driver(driver)
        found = driver.gpus if driver else []
        # One thread suits the tiny model, and both sides of a comparison need the same number.
        devices = choose_devices(found, {**environment, "OMP_NUM_THREADS": "1"}, workers, gpus)
    except FleetError as error:
        return [], [str(error)]
    wanted = visible_gpus(found, environment) if gpus in (None, "all") else []
    return devices, [fault_of(gpu) for gpu in wanted if gpu.fault]


def _jobs_alone(devices: list[Device], sandbox: Sandbox) -> list[Job]:
    """A job for each GPU, or one job for the CPU."""
    return [
        Job(
            kind="alone",
            devices=[device],
            plain_root=sandbox.root / f"plain-{number}",
            homes=sandbox.homes,
            results_file=sandbox.root / f"alone-{number}.jsonl",
        )
        for number, device in enumerate(dict.fromkeys(devices))
    ]


def _jobs_together(devices: list[Device], alone: list[Job], sandbox: Sandbox) -> list[Job]:
    """Returns a job for each device model, since only devices of the same model give the same bits."""
    by_model = defaultdict[str, list[Job]](list)
    for job in alone:
        if (description := PlainFolder(job.plain_root).device_description).exists():
            by_model[description.read_text()].append(job)
    return [
        Job(
            kind="together",
            devices=[device for device in devices if any(device in job.devices for job in alike)],
            plain_root=alike[0].plain_root,
            homes=sandbox.homes,
            results_file=sandbox.root / f"together-{number}.jsonl",
        )
        for number, alike in enumerate(by_model.values())
    ]
