"""The job script's signals and refusals, against stand-ins for `tunefleet` and `scontrol`."""

import signal
import subprocess

import pytest

from support.fleets import wait_until
from support.slurm import SCRIPT

# The worker takes until the file `written` exists to checkpoint, and then exits with $STATUS.
WORKER = """#!/bin/sh
leave() {
    touch stopping
    until [ -e written ]; do sleep 0.01; done
    echo checkpointed >> events
    exit "$STATUS"
}
trap leave TERM
echo "$* on [$CUDA_VISIBLE_DEVICES], idle for $TUNEFLEET_IDLE_SECONDS" > started.part && mv started.part started
until [ -e exit ]; do sleep 0.01; done
exit "$STATUS"
"""
SCONTROL = """#!/bin/sh
if [ "$1" = show ]; then echo "JobId=12 PreemptTime=$PREEMPTED_AT"; else echo "$*" >> events; fi
"""
REQUEUED = ["checkpointed", "requeue Incomplete 12"]


class Job:
    def __init__(self, folder, arguments, variables):
        self._folder = folder
        env = {"PATH": f"{folder}:/usr/bin:/bin", "SLURM_JOB_ID": "12", "STATUS": "0", "PREEMPTED_AT": "None"}
        env["SECONDS"] = "3600"  # Bash's clock starts at this value.
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [SCRIPT, *arguments], cwd=folder, env=env | variables, stdout=log, stderr=log
            )

    def read(self, name):
        return (self._folder / name).read_text()

    def signal(self, *numbers):
        """Sends the signals while the worker checkpoints, and returns as `end` does."""
        wait_until((self._folder / "started").exists, 30)
        for count, number in enumerate(numbers, 1):
            self.process.send_signal(number)
            wait_until(lambda count=count: self.read("log").count("Checkpointing.") == count, 30)
            wait_until((self._folder / "stopping").exists, 30)
        return self.end("written")

    def end(self, flag="exit"):
        """The script's exit status, and what the stand-ins did."""
        (self._folder / flag).touch()
        return self.process.wait(30), list(dict.fromkeys(self.read("events").splitlines()))


@pytest.fixture
def start(tmp_path):
    for name, text in (("tunefleet", WORKER), ("scontrol", SCONTROL), ("events", "")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    jobs = []

    def start(*arguments, **variables):
        jobs.append(Job(tmp_path, arguments, variables))
        return jobs[-1]

    yield start
    for job in jobs:
        (tmp_path / "written").touch()
        job.end()


@pytest.mark.parametrize("status", ["0", "1"])
def test_the_warning_requeues_the_job_once_the_worker_has_ended(start, status):
    assert start(STATUS=status).signal(signal.SIGUSR1) == (0, REQUEUED)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGUSR1, signal.SIGTERM]])
def test_a_job_that_slurm_ends_waits_for_the_checkpoints_and_does_not_requeue_itself(start, signals):
    assert start(STATUS="1").signal(*signals) == (1, ["checkpointed"])


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_worker_that_ends_by_itself_ends_the_job(start, status):
    assert start(STATUS=str(status)).end() == (status, [])


def test_a_job_of_an_array_requeues_only_itself(start):
    job = start(SLURM_ARRAY_JOB_ID="12", SLURM_ARRAY_TASK_ID="3")
    assert job.signal(signal.SIGUSR1) == (0, ["checkpointed", "requeue Incomplete 12_3"])


def test_a_time_limit_that_is_too_short_does_not_requeue_for_ever(start):
    job = start(SECONDS="500")
    assert job.signal(signal.SIGUSR1) == (2, ["checkpointed"])
    assert "needs 660 s to be requeued. Raise --time" in job.read("log")


def test_an_early_warning_of_preemption_requeues(start):
    assert start(SECONDS="5", PREEMPTED_AT="2026-01-01T00:00:00").signal(signal.SIGUSR1) == (0, REQUEUED)


@pytest.mark.parametrize(
    ("variables", "started"),
    [
        ({"SLURM_JOB_GPUS": "2,3"}, "worker --gpus=all --slots 2 on [0,1], idle for 600\n"),
        ({"TUNEFLEET_IDLE_SECONDS": "0"}, "worker --slots 2 on [], idle for 0\n"),
    ],
)
def test_the_worker_gets_the_scripts_options_and_only_the_jobs_gpus(start, variables, started):
    job = start("--slots", "2", CUDA_VISIBLE_DEVICES="0,1", **variables)
    assert (job.end(), job.read("started")) == ((0, []), started)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"SLURM_JOB_ID": ""}, "Start it with: sbatch"),
        ({"SLURM_JOB_NUM_NODES": "2"}, "A job uses one node"),
        ({"PATH": "/absent"}, "tunefleet is not on the PATH"),
        ({"TUNEFLEET_IDLE_SECONDS": "10m"}, "must be a whole number"),
        ({"SLURM_JOB_GPUS": "0"}, "did not name them in CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_job_that_cannot_work_says_why(start, variables, complaint):
    job = start(**variables)
    assert job.end() == (2, [])
    assert complaint in job.read("log")
