"""The job script on a real Slurm, with CPU workers. The runs wait at gates, so most of the time is spent asleep."""

import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support.fleets import Fleet, free_port, wait_until
from support.gates import at_each_step
from support.plain import assert_same
from support.servers import running_redis
from support.slurm import running_cluster
from tunefleet import FleetError, choice

pytestmark = pytest.mark.slurm

PASSWORD = "the-password"
ON_A_CPU = ("--gres=none", "--cpus-per-task=1")
ONE_WORKER = ["--workers=1"]


@pytest.fixture(scope="module")
def running():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, running_cluster(Path(folder)) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.cancel_all()
    for log in running.folder.glob("tunefleet-*.log"):
        print(log.name, text := log.read_text(), sep="\n")
        log.unlink()
        assert PASSWORD not in text


def answers(fleet):
    try:
        return fleet.status()
    except FleetError:
        return None


@pytest.fixture(scope="module")
def fleet(running, tmp_path_factory, fields):
    """A controller without workers. The jobs reach its Redis through a socket."""
    home, port = tmp_path_factory.mktemp("home"), free_port()
    with running_redis(home, "--requirepass", PASSWORD) as (url, _):
        variables = {
            "TUNEFLEET_REDIS_URL": url.replace("//", f"//:{PASSWORD}@", 1),
            "TUNEFLEET_URL": f"http://127.0.0.1:{port}",
            "TUNEFLEET_TOKEN": "the-token",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": None,  # A job's one CPU must decide.
        }
        fleet = Fleet(home, fields, **variables)
        with (home / "controller.log").open("w") as log:
            controller = fleet.spawn("controller", "--host", "127.0.0.1", "--port", port, stdout=log, stderr=log)
        try:
            wait_until(lambda: answers(fleet), pause=0.5)
            yield fleet
        finally:
            controller.terminate()
            controller.wait()
            fleet.shm.rmdir()  # Fails if a job has left anything in the shared memory.


class SlowSweep:
    """Runs of one chunk, which stay in step 5 until their job is told to end. So only that end can save the step."""

    def __init__(self, fleet, cluster, spec, folder, seeds):
        self._fleet, self._spec, self._seeds, self._folder = fleet, spec, seeds, folder
        logs = cluster.folder

        def hold(args, step):
            with (folder / f"steps{args.seed}").open("a") as file:
                print(step, file=file)
            log = logs / f"tunefleet-{os.environ['SLURM_JOB_ID']}.log"
            if step == 5 and not (folder / f"reached{args.seed}").exists():
                (folder / f"reached{args.seed}").write_text(os.environ["SLURM_JOB_ID"])
                while "Checkpointing." not in log.read_text():
                    time.sleep(0.2)
            if step >= 5 and log.read_text().rpartition(" starts on ")[2].count("Checkpointing."):
                time.sleep(2)  # Slow steps, so that the stop arrives before the run's end.

        more = {"chunks": 1, "args": spec["args"] | {"seed": choice(*seeds)}, "trainer_kwargs": at_each_step(hold)}
        self._sweep = fleet.submit(spec | more)

    def job_of(self, seed):
        """Waits until the run is in step 5."""
        path = self._folder / f"reached{seed}"
        return wait_until(lambda: path.exists() and path.read_text(), 300, pause=0.2)

    def assert_exact(self, expected):
        """Also that each run was interrupted, and trained no step twice."""
        runs = self._fleet.sweep(self._sweep.wait(timeout=400).name)["runs"]
        for run, seed in zip(runs, self._seeds, strict=True):
            assert (run["state"], len(run["chunks"])) == ("completed", 2)
            assert (self._folder / f"steps{seed}").read_text().split() == [str(step) for step in range(1, 13)]
            alone = self._spec | {"args": self._spec["args"] | {"seed": seed}}
            assert_same(run["model"], run["history"], expected(alone))


def test_a_sweep_goes_through_a_time_limit_and_the_job_ends_when_idle(cluster, fleet, spec, expected, tmp_path):
    sweep = SlowSweep(fleet, cluster, spec, tmp_path, seeds=[1])
    env = fleet.env | {"TUNEFLEET_IDLE_SECONDS": "55"}
    job = cluster.submit(env, *ON_A_CPU, "--time=3", "--signal=B:USR1@30", arguments=ONE_WORKER)
    assert sweep.job_of(1) == job
    sweep.assert_exact(expected)
    assert cluster.wait_for_end(job) == ("COMPLETED", 0, 1)
    for line in ("on CPU (1 thread)", "The time limit is near", "after 1 requeues", "has had a task for 55 s"):
        assert line in cluster.log(job)
    assert fleet.status()["workers"] == []


def test_of_two_jobs_on_a_node_the_cancelled_one_stays_away_and_the_preempted_one_returns(
    cluster, fleet, spec, expected, tmp_path
):
    sweep = SlowSweep(fleet, cluster, spec, tmp_path, seeds=[1, 2])
    jobs = {cluster.submit(fleet.env, *ON_A_CPU, arguments=ONE_WORKER) for _ in range(2)}
    cancelled, preempted = sweep.job_of(1), sweep.job_of(2)
    assert {cancelled, preempted} == jobs
    cluster.run("scancel", cancelled)
    state, _, requeues = cluster.wait_for_end(cancelled)
    assert (state, requeues) == ("CANCELLED", 0)
    cluster.run("sbatch", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
    sweep.assert_exact(expected)
    assert cluster.show(preempted)["Restarts"] == "1"
    for job in jobs:
        assert "The worker ended with status 0" in cluster.log(job)


def test_a_job_with_a_wrong_redis_or_store_fails_and_is_not_requeued(cluster, fleet, tmp_path):
    for wrong, status, complaint in (
        ({"TUNEFLEET_REDIS_URL": f"unix://:{PASSWORD}@{tmp_path}/absent"}, 1, "Cannot reach Redis"),
        ({"TUNEFLEET_STORE": str(tmp_path)}, 2, "is not this fleet's store"),
    ):
        job = cluster.submit(fleet.env | wrong, *ON_A_CPU)
        assert cluster.wait_for_end(job) == ("FAILED", status, 0)
        assert complaint in cluster.log(job)


def test_each_job_is_given_only_its_own_gpus(cluster, tmp_path):
    (program := tmp_path / "tunefleet").write_text('#!/bin/sh\necho "$* on [$CUDA_VISIBLE_DEVICES]"\nexec sleep 600\n')
    program.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    for options, line in (
        (["--cpus-per-task=1"], "worker --gpus=all on [0]"),
        (["--cpus-per-task=1"], "worker --gpus=all on [1]"),
        (ON_A_CPU, "worker on []"),
    ):
        job = cluster.submit(env, *options)
        wait_until(lambda job=job: " on [" in cluster.log(job), pause=0.2)
        assert line in cluster.log(job)


def test_a_job_of_an_array_is_requeued_or_ended_alone(cluster, tmp_path):
    (program := tmp_path / "tunefleet").write_text('#!/bin/sh\necho "on duty"\nexec sleep 600\n')
    program.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SECONDS": "3600"}  # Bash's clock starts at this value.
    last = cluster.submit(env, *ON_A_CPU, "--array=1-2")  # The last job of an array has the id of the whole array.
    first = str(int(last) + 1)
    wait_until(lambda: all("on duty" in cluster.log(job) for job in (first, last)), pause=0.2)
    cluster.run("scancel", "--batch", "--signal=USR1", f"{last}_2")
    wait_until(lambda: "after 1 requeues" in cluster.log(last), pause=0.2)
    assert cluster.show(first)["Restarts"] == "0"
    cluster.run("scancel", "--batch", "--signal=TERM", f"{last}_1")
    assert cluster.wait_for_end(first) == ("FAILED", 143, 0)  # The stand-in dies of the signal.
