"""Trains and times the selftest's specs under plain TRL, in a subprocess that runs the worker package."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import closing

from tunefleet.selftest.cases import Case, GroupCase, Spec, all_cases
from tunefleet.selftest.failures import LIMIT_SECONDS, CheckFailed, last_words, wait_until
from tunefleet_common.protocol.selftest import TIMING_TURNS, PlainFolder, PlainOutcome, PlainTimes
from tunefleet_common.system.devices import Device
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.processes import Child, python_module, worker_program

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class PlainProcess:
    def __init__(self, task: str, folder: PlainFolder, device: Device) -> None:
        self._folder, self._log_file = folder, folder.root / f"{task}.log"
        self._log_file.unlink(missing_ok=True)
        command = worker_program("selftest.plain_program", task, str(folder.root))
        self._child = Child("plain TRL", command, device.environment(os.environ), self._log_file)

    def wait(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """Waits for `is_done`, or for the process to end. Raises CheckFailed if the process fails or hangs."""
        if not wait_until(lambda: is_done() or not self._child.alive, progress=lambda: _untrained(self._folder)):
            raise CheckFailed(f"plain TRL made no progress for {LIMIT_SECONDS} s")
        if not is_done() and (status := self._child.stop(seconds=0)):
            raise CheckFailed(f"plain TRL ended with status {status}: {last_words(self._log_file)}")

    def time(self, spec: Spec, turn: int) -> PlainTimes:
        """Times `spec` under plain TRL. The process must have been started with the task `time`."""
        write_atomically(self._folder.timing_spec(turn), json.dumps(spec).encode())
        self.wait(self._folder.times(turn).exists)
        return PlainTimes.model_validate_json(self._folder.times(turn).read_bytes())

    def close(self) -> None:
        self._child.stop(seconds=0)


def train_cases(folder: PlainFolder, device: Device) -> None:
    """Writes each case's outcome. A case that crashes or hangs ends the process, and a new process trains the rest."""
    for case in all_cases():
        write_atomically(folder.spec(case.name), json.dumps(case.spec(folder)).encode())
    while untrained := _untrained(folder):
        try:
            with closing(PlainProcess("train", folder, device)) as process:
                process.wait()
        except CheckFailed:
            if _untrained(folder) == untrained:
                raise


def train_under_torchrun(case: GroupCase, folder: PlainFolder, devices: list[Device]) -> None:
    """Writes the case's outcome into `folder.for_groups`. Each of `devices` gets a rank."""
    groups = folder.for_groups
    write_atomically(groups.spec(case.name), json.dumps(case.spec(folder)).encode())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={len(devices)}", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
    rank_command = worker_program("selftest.plain_program", "train_rank", str(groups.root), case.name)
    environment = devices[0].environment(os.environ) | _LOOPBACK
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid or device.pin for device in devices if device.pin)
    log_file = groups.spec(case.name).with_name("torchrun.log")
    child = Child("torchrun", python_module("torch.distributed.run", *options, *rank_command), environment, log_file)
    has_ended = wait_until(lambda: not child.alive)
    child.stop(seconds=0)
    if not groups.outcome(case.name).exists():
        error = f"torchrun crashed: {last_words(log_file)}" if has_ended else f"torchrun hung for {LIMIT_SECONDS} s"
        groups.outcome(case.name).write_text(PlainOutcome(error=error).model_dump_json())


def outcome_of(case: Case, folder: PlainFolder) -> PlainOutcome:
    if not (path := folder.outcome(case.name)).exists():
        return PlainOutcome(error="its process did not get to this case")
    return PlainOutcome.model_validate_json(path.read_bytes())


def recorded_times(folder: PlainFolder) -> list[PlainTimes]:
    paths = [folder.times(turn) for turn in range(TIMING_TURNS)]
    return [PlainTimes.model_validate_json(path.read_bytes()) for path in paths if path.exists()]


def _untrained(folder: PlainFolder) -> list[str]:
    return [case for case in folder.cases() if not folder.outcome(case).exists()]
