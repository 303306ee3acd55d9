"""The selftest's checks that train on a fleet. Each check yields its results, and reports an error as a failure."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunefleet.selftest import verdicts
from tunefleet.selftest.cases import GROUP_CASES, GROUP_SIZE, Case, GroupCase, Spec, all_cases, function, sweep_of
from tunefleet.selftest.failures import reason_of
from tunefleet.selftest.fleet import TemporaryFleet, TrainedSweep
from tunefleet.selftest.plain_trl import outcome_of, train_under_torchrun
from tunefleet.selftest.report import Check
from tunefleet_common.protocol.selftest import PlainFolder
from tunefleet_common.protocol.views import RunView
from tunefleet_common.spec.trainers import TRAINERS
from tunefleet_common.system.devices import Device

_CHUNKS = 5
"""Each chunk has two steps, so a fault comes within the third chunk, when all runs have begun and none has ended."""
_REBUILT_CHUNKS = 3
_EQUAL = "equals plain TRL"
_EXCLUSIVE_MODE = "busy or unavailable"
"""From the error that CUDA gives a second process on a GPU that admits only one."""

Judge = Callable[[RunView, TrainedSweep], str]
"""Returns the report's text for a run that passes, or raises CheckFailed."""


@dataclass(frozen=True)
class Checks:
    label: str
    """Names the fleet's devices in the report."""
    fleet: TemporaryFleet
    folder: PlainFolder

    def plain_trl(self) -> Iterator[Check]:
        """Reports the cases that plain TRL did not train. The other checks leave these cases out."""
        lacking = {}
        for case in all_cases():
            outcome = outcome_of(case, self.folder)
            if outcome.skipped:
                lacking[case.precision] = outcome.skipped
            elif outcome.error:
                detail = f"plain TRL itself fails: {outcome.error}"
                yield Check(device=self.label, name=case.name, status="failed", detail=detail)
        for precision, reason in lacking.items():
            yield Check(device=self.label, name=precision, status="skipped", detail=reason)

    def switches_and_a_kill(self) -> Iterator[Check]:
        """Checks live switches and a kill, on one worker.

        The last run of each sweep takes turns with the other runs, and then kills the process that trains them all.
        """
        for cases in self._cases_by_trainer():
            specs = [case.spec(self.folder) for case in cases]
            killer = specs[0] | {"trainer_kwargs": function("kill")}
            spec = sweep_of(f"{cases[0].trainer} killed", [*specs, killer], _CHUNKS)
            judges = {f"{case.name}, killed": partial(self._judge_killed, case) for case in cases}
            judges[f"{cases[0].trainer} killed in a chunk"] = partial(self._judge_killer, cases[0])
            yield from self._train_and_judge(spec, judges)

    def rebuilds(self) -> Iterator[Check]:
        """Checks rebuilds from snapshots. Needs a fleet that parks no runs."""
        for cases in self._cases_by_trainer():
            specs = [case.spec(self.folder) for case in cases]
            spec = sweep_of(f"{cases[0].trainer} rebuilt", specs, _REBUILT_CHUNKS)
            judges = {f"{case.name}, rebuilt": partial(self._judge_rebuilt, case) for case in cases}
            yield from self._train_and_judge(spec, judges)

    def groups(self) -> Iterator[Check]:
        """Checks DDP and FSDP2, each with a rank killed.

        Call this before the fleet has started, since a GPU may admit only one process, and plain TRL goes first.
        """
        devices = self.fleet.devices[:GROUP_SIZE]
        obstacles = {case: _obstacle_to(case, devices) for case in GROUP_CASES}
        for case in [case for case in GROUP_CASES if not obstacles[case]]:
            train_under_torchrun(case, self.folder, devices)
        for case, obstacle in obstacles.items():
            name = f"{case.parallelism}, a rank killed"
            if obstacle:
                yield Check(device=self.label, name=name, status="skipped", detail=obstacle)
            elif error := outcome_of(case, self.folder.for_groups).error:
                yield Check(device=self.label, name=name, status="failed", detail=f"plain TRL itself fails: {error}")
            else:
                spec = case.spec(self.folder) | {"trainer_kwargs": function("kill")}
                judge = partial(self._judge_group, case)
                yield from self._train_and_judge(sweep_of(case.name, [spec], _CHUNKS), {name: judge})

    def slots(self) -> Iterator[Check]:
        """Checks runs that share a device. Needs a fleet of one device with several slots."""
        (device,), cases_by_trainer = self.fleet.devices, self._cases_by_trainer()
        if not cases_by_trainer:
            yield Check(device=self.label, name="slots", status="skipped", detail="plain TRL trained no case")
            return
        case = cases_by_trainer[0][0]
        spec, names = case.spec(self.folder), [f"slots, run {number}" for number in range(1, device.slots + 1)]
        specs = [spec | {"args": spec["args"] | {"run_name": name}} for name in names]  # Equal runs would count as one.
        judges = dict.fromkeys(names, partial(self._judge_on_slots, case, device.slots))
        for check in self._train_and_judge(sweep_of("slots", specs, _CHUNKS), judges):
            if _EXCLUSIVE_MODE in check.detail:
                check.status, check.detail = "skipped", "the GPU admits only one process"
            yield check

    def out_of_memory(self) -> Iterator[Check]:
        yield from self._fault("out of memory", "out_of_memory", "memory", "provoked under a cap on the process")

    def device_assert(self) -> Iterator[Check]:
        name = "device-side assert"
        if not self.fleet.devices[0].pin:
            yield from self._fault(name, "device_assert", "device", "staged with CUDA's error, as a CPU has none")
        elif _is_mps_running():
            reason = "under NVIDIA's Multi-Process Service, an assert would end other processes on the GPU too"
            yield Check(device=self.label, name=name, status="skipped", detail=reason)
        else:
            yield from self._fault(name, "device_assert", "device", "provoked on the GPU")

    def _fault(self, name: str, function_name: str, cause: str, origin: str) -> Iterator[Check]:
        trained = [case for cases in self._cases_by_trainer() for case in cases]
        if not trained:
            yield Check(device=self.label, name=name, status="skipped", detail="plain TRL trained no case")
            return

        def judge(run: RunView, sweep: TrainedSweep) -> str:
            verdicts.require_equal_to_plain(run, trained[0], self.folder)
            verdicts.require_causes(sweep, [cause])
            verdicts.require_new_process(run, sweep)
            return f"{origin}; classified as '{cause}'; went on in a new process; {_EQUAL}"

        faulty = trained[0].spec(self.folder) | {"trainer_kwargs": function(function_name)}
        yield from self._train_and_judge(sweep_of(name, [faulty], _CHUNKS), {name: judge})

    def _judge_killed(self, case: Case, run: RunView, sweep: TrainedSweep) -> str:
        verdicts.require_equal_to_plain(run, case, self.folder)
        verdicts.require_under_way(run, verdicts.require_new_process(sweep.runs[-1], sweep))
        switches = verdicts.require_live_switches(run, sweep)
        return f"{_EQUAL} after {switches} live switch{'es' * (switches > 1)}, a kill and a rebuild"

    def _judge_killer(self, case: Case, run: RunView, sweep: TrainedSweep) -> str:
        verdicts.require_equal_to_plain(run, case, self.folder)
        verdicts.require_new_process(run, sweep)
        verdicts.require_causes(sweep, [])  # A killed process reports nothing, and no other task may have failed.
        return f"{_EQUAL} after the chunk was trained again"

    def _judge_rebuilt(self, case: Case, run: RunView, sweep: TrainedSweep) -> str:
        verdicts.require_equal_to_plain(run, case, self.folder)
        verdicts.require_no_retries(run)
        workers = len({chunk.worker for chunk in run.chunks or []})
        rebuilds = verdicts.require_rebuilds(run, sweep)
        return f"{_EQUAL} after {rebuilds} rebuild{'s' * (rebuilds > 1)}, on {workers} worker{'s' * (workers > 1)}"

    def _judge_group(self, case: GroupCase, run: RunView, sweep: TrainedSweep) -> str:
        verdicts.require_equal_to_plain(run, case, self.folder.for_groups)
        verdicts.require_groups(run, GROUP_SIZE)
        verdicts.require_new_process(run, sweep)
        return f"{_EQUAL} under torchrun on {GROUP_SIZE} devices, after the chunk was trained again"

    def _judge_on_slots(self, case: Case, slots: int, run: RunView, sweep: TrainedSweep) -> str:
        verdicts.require_equal_to_plain(run, case, self.folder)
        verdicts.require_no_retries(run)
        verdicts.require_all_slots(sweep, slots)
        return f"{_EQUAL} on a device that {slots} workers share"

    def _cases_by_trainer(self) -> list[list[Case]]:
        """Returns the cases that plain TRL has trained, grouped by trainer."""
        trained = [case for case in all_cases() if outcome_of(case, self.folder).history]
        groups = [[case for case in trained if case.trainer == trainer] for trainer in TRAINERS]
        return [cases for cases in groups if cases]

    def _train_and_judge(self, spec: Spec, judges: Mapping[str, Judge]) -> Iterator[Check]:
        """Trains the sweep and judges its runs. `judges` maps each check's name to its judge, in the runs' order."""
        try:
            sweep = self.fleet.train(spec)
        except Exception as error:  # noqa: BLE001 - The other sweeps go on.
            for name in judges:
                yield Check(device=self.label, name=name, status="failed", detail=reason_of(error))
            return
        for (name, judge), run in zip(judges.items(), sweep.runs, strict=True):
            try:
                yield Check(device=self.label, name=name, status="passed", detail=judge(run, sweep))
            except Exception as error:  # noqa: BLE001 - The other runs are still judged.
                yield Check(device=self.label, name=name, status="failed", detail=reason_of(error))


def _obstacle_to(case: GroupCase, devices: list[Device]) -> str | None:
    """Why these devices cannot train the case as a group, or None."""
    if len(devices) < GROUP_SIZE:
        return f"this needs {GROUP_SIZE} devices of one model"
    if devices[0].pin.startswith("MIG-"):
        return "torchrun cannot give its ranks MIG instances"
    if case.parallelism == "fsdp2" and not devices[0].pin:
        return "plain TRL has FSDP2 only on GPUs"
    return None


def _is_mps_running() -> bool:
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return os.path.exists(pipes / "control")  # noqa: PTH110 - pathlib raises if the folder is another user's.
