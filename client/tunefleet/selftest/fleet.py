"""A real local fleet in a temporary home, on which the selftest trains one sweep after another."""

import os
import re
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tunefleet.fleet.api import Api
from tunefleet.fleet.local_control import daemon_command
from tunefleet.fleet.local_record import running_fleet
from tunefleet.selftest.cases import Spec
from tunefleet.selftest.failures import LIMIT_SECONDS, CheckFailed, last_words, wait_until
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.system.devices import Device
from tunefleet_common.system.processes import Child

_REQUEST_SECONDS = 60


@dataclass(frozen=True)
class TrainedSweep:
    runs: list[RunView]
    logs: dict[int, str]
    """Each run's log, by the run's id."""
    failure_causes: list[str]
    """The cause that the fleet assigned to each task that reported a failure during the sweep."""


class TemporaryFleet:
    """A fleet that starts with its first sweep, and restarts after a sweep that it could not finish."""

    def __init__(self, devices: list[Device], homes: Path, parks_runs: bool) -> None:
        self.devices, self._homes, self._parks_runs = devices, homes, parks_runs
        self._home = homes
        self._daemon: Child | None = None
        self._api: Api | None = None
        self._start_failure: CheckFailed | None = None

    def train(self, sweep: Spec) -> TrainedSweep:
        try:
            return self._train(self._api or self._start(), sweep)
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Kills the fleet, since its runs are not worth a checkpoint."""
        if self._api:
            self._api.close()
        if self._daemon:
            self._daemon.stop(seconds=0)
        self._api = self._daemon = None

    def _start(self) -> Api:
        if self._start_failure:  # Another try would only take as long to fail.
            raise self._start_failure
        try:
            api = self._api = self._start_daemon()
            self._wait_for_workers(api)
        except CheckFailed as failure:
            self._start_failure = failure
            raise
        return api

    def _start_daemon(self) -> Api:
        home = self._home = Path(tempfile.mkdtemp(dir=self._homes))
        (home / "logs").mkdir()
        token = secrets.token_urlsafe(32)
        command = daemon_command(self.devices, pages=False)
        daemon = self._daemon = Child("fleet", command, self._environment(token), self._log("fleet"))
        wait_until(lambda: running_fleet(home) or not daemon.alive)
        if not (record := running_fleet(home)):
            raise CheckFailed(f"the fleet did not start: {last_words(self._log('fleet'))}")
        return Api(record.url, token, local=True, timeout=_REQUEST_SECONDS)

    def _wait_for_workers(self, api: Api) -> None:
        if not wait_until(lambda: all(worker.pid or worker.set_aside for worker in api.status().workers)):
            raise CheckFailed(f"the workers did not start: {last_words(self._log('workers'))}")
        for worker in api.status().workers:
            if worker.set_aside:
                raise CheckFailed(f"the worker on {worker.device} is set aside: {worker.set_aside}")

    def _environment(self, token: str) -> dict[str, str]:
        own = {
            "TUNEFLEET_HOME": str(self._home),
            "TUNEFLEET_TOKEN": token,
            "OMP_NUM_THREADS": str(self.devices[0].threads),
        }
        if not self._parks_runs:
            own["TUNEFLEET_LIVE_BUDGET"] = "0"
        if not self.devices[0].pin:
            own["CUDA_VISIBLE_DEVICES"] = ""
        return os.environ | own

    def _train(self, api: Api, spec: Spec) -> TrainedSweep:
        earlier_failures = len(self._failure_causes())
        with stage(load_spec(spec), api.catalog()) as staged:
            api.upload(staged.uploads.values())
            name = api.submit(staged.spec, "selftest").name
        if not wait_until(lambda: _is_over(api.sweep(name)), progress=lambda: _steps(api.sweep(name))):
            sweep = api.sweep(name)
            cause = sweep.paused or " ".join(sweep.warnings) or last_words(self._log("workers"))
            raise CheckFailed(f"the sweep made no progress for {LIMIT_SECONDS} s: {cause}")
        sweep = api.sweep(name, history=True)
        logs = {run.id: api.log(sweep, run.id) for run in sweep.runs}
        return TrainedSweep(sweep.runs, logs, self._failure_causes()[earlier_failures:])

    def _failure_causes(self) -> list[str]:
        return re.findall(r"A task failed, with the cause '(\w+)'", self._log("controller").read_text(errors="replace"))

    def _log(self, service: str) -> Path:
        return self._home / "logs" / f"{service}.log"


def _steps(sweep: SweepView) -> list[int]:
    return [run.step for run in sweep.runs]


def _is_over(sweep: SweepView) -> bool:
    return not sweep.active and not any(run.saving for run in sweep.runs)
