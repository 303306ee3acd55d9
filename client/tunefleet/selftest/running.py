"""Runs the selftest's jobs side by side, under a time limit, and passes their results on as they come."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping

from pydantic import TypeAdapter

from tunefleet.selftest.failures import last_words
from tunefleet.selftest.job import Job
from tunefleet.selftest.report import Check, Timing
from tunefleet_common.system.processes import Child, python_module

JOB_SECONDS = 1800
_KILL_SECONDS = 30
_RESULT: TypeAdapter[Check | Timing] = TypeAdapter(Check | Timing)


class _RunningJob:
    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        self._job, self._results_read = job, 0
        self._log_file = job.results_file.with_suffix(".log")
        job.results_file.touch()
        command = python_module("tunefleet.selftest.job", job.model_dump_json())
        self.child = Child(job.label, command, environment, self._log_file)

    def new_results(self) -> Iterator[Check | Timing]:
        *whole_lines, _ = self._job.results_file.read_bytes().split(b"\n")
        for line in whole_lines[self._results_read :]:
            self._results_read += 1
            yield _RESULT.validate_json(line)

    def failure(self) -> Check | None:
        """Returns a failed check if the job did not get through all its checks, and otherwise None."""
        if self.child.alive:
            detail = f"the remaining checks did not end in {JOB_SECONDS} s"
        elif status := self.child.stop(seconds=0):
            detail = f"the checks broke off with status {status}: {last_words(self._log_file)}"
        else:
            return None
        return Check(device=self._job.label, name="selftest", status="failed", detail=detail)

    def kill(self) -> None:
        """Kills the job. The wait is limited, since a process that is stuck in a GPU's driver outlives SIGKILL."""
        killing = threading.Thread(target=self.child.stop, args=[0], daemon=True)
        killing.start()
        killing.join(_KILL_SECONDS)


def run_jobs(
    jobs: list[Job],
    environment: Mapping[str, str],
    record: Callable[[Check | Timing], None],
    interrupted: threading.Event,
) -> None:
    """Leaves no process behind. Raises KeyboardInterrupt once `interrupted` is set."""
    running, deadline = list[_RunningJob](), time.monotonic() + JOB_SECONDS
    try:
        for job in jobs:
            running.append(_RunningJob(job, environment))
        is_over = False
        while not is_over:
            if interrupted.wait(0.2):
                raise KeyboardInterrupt
            is_over = time.monotonic() > deadline or not any(each.child.alive for each in running)
            for each in running:
                for result in each.new_results():
                    record(result)
        for each in running:
            if failure := each.failure():
                record(failure)
    finally:
        for each in running:
            each.kill()
