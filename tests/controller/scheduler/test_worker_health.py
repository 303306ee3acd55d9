"""A worker whose device does not work fails no run, is set aside, and is tried again."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from support.fleets import wait_until
from support.gates import at_each_step
from support.plain import assert_same
from support.simulation import LEASE_SECONDS, Simulation
from tunefleet import choice
from tunefleet_common.protocol.messages import Heartbeat
from tunefleet_gpuworker.process import device_check


def train_with_broken(sim, broken, cause):
    """The broken workers fail at once, as often as they get a task, before any other has finished a chunk."""
    failures = 0
    while sim.tasks or any(run.saves.checkpoint_wanted for run in sim.fleet.in_shm.values()):
        while failing := sorted(sim.tasks.keys() & broken):
            sim.fail(failing[0], cause)
            failures += 1
        for worker in list(sim.tasks)[:1]:
            sim.finish_chunk(worker)
        sim.run_janitors()
    return failures


@pytest.mark.parametrize("cause", ["device", "crash", "memory", "stall"])
@pytest.mark.parametrize("broken", [{"a0"}, {"a0", "a1", "b0"}], ids=["one", "three of four"])
def test_workers_that_fail_every_task_fail_no_run_and_are_set_aside(cause, broken):
    sim = Simulation().join("a0").join("a1").join("b0").join("b1").submit("s", steps=[4] * 12, chunks=2)
    train_with_broken(sim, broken, cause)
    assert {run.state for run in sim.fleet.runs["s"].values()} == {"completed"}
    aside = {name: worker.set_aside for name, worker in sim.fleet.workers.items() if worker.set_aside}
    assert "a0" in aside.keys() <= broken
    assert "it broke" in aside["a0"]


def test_a_worker_is_tried_again_after_pauses_that_grow_until_it_succeeds():
    sim = Simulation().join("a0").join("a1").submit("s", steps=[50] * 3, chunks=50)
    worker, pauses = sim.fleet.workers["a0"], []
    for _ in range(3):
        while not worker.set_aside:
            sim.fail("a0", "device") if "a0" in sim.tasks else sim.finish_chunk("a1")
        pauses.append(worker.pause.until - sim.now)
        sim.pass_time(pauses[-1] - 1)
        assert "a0" not in sim.tasks
        sim.pass_time(1)
        assert (worker.set_aside, "a0" in sim.tasks) == (None, True)
    assert pauses == [2 * LEASE_SECONDS, 4 * LEASE_SECONDS, 8 * LEASE_SECONDS]
    sim.finish_chunk("a0")
    assert (worker.failures, worker.pause.count) == (0, 0)


@pytest.mark.parametrize("cause", ["device", "crash", "memory", "stall"])
def test_runs_that_fail_everywhere_set_no_worker_aside(cause):
    sim = Simulation().join("a0").join("a1").submit("s", steps=[4] * 5)
    train_with_broken(sim, {"a0", "a1"}, cause)
    assert {run.state for run in sim.fleet.runs["s"].values()} == {"failed"}
    assert len(sim.fleet.free) == 2


def test_a_small_gpu_is_not_set_aside_for_runs_that_need_a_larger_one():
    sim = Simulation().join("a0", memory=16).join("a1", memory=80).submit("s", steps=[4] * 6)
    assert train_with_broken(sim, {"a0"}, "memory") > 3
    assert len(sim.fleet.free) == 2


def test_a_worker_takes_work_once_its_device_has_passed_the_proof():
    sim = Simulation().join("a0")
    info = sim.fleet.workers["a0"].info
    sim.apply(Heartbeat(worker=info, pid=None, problem="no CUDA"))
    sim.submit("s", steps=[4])
    assert (sim.fleet.workers["a0"].set_aside, sim.tasks) == ("no CUDA", {})
    sim.apply(Heartbeat(worker=info, pid=7))
    assert (sim.fleet.workers["a0"].set_aside, list(sim.tasks)) == (None, ["a0"])


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (lambda: None, None),
        (lambda: torch.ones(2) @ torch.ones(3), "inconsistent tensor size"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashed"),
        (lambda: time.sleep(600), "no answer"),
    ],
    ids=["works", "raises", "crashes", "hangs"],
)
def test_the_proof_says_what_happened(monkeypatch, compute, problem):
    monkeypatch.setattr(device_check, "_compute", compute)
    if problem == "no answer":
        monkeypatch.setattr(device_check, "_ANSWER_SECONDS", 0.2)
    found = device_check.device_problem()
    assert found is None if problem is None else problem in found


def test_the_proof_is_repeated_until_the_gpu_computes(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setattr(device_check, "_compute", (tmp_path / "mended").stat)
    problems = []
    device_check.wait_for_device(lambda problem: (problems.append(problem), (tmp_path / "mended").touch()))
    assert ["cannot compute on GPU 5" in problem for problem in problems] == [True]


def test_a_real_worker_that_keeps_failing_is_shown_and_comes_back(new_fleet, spec, expected, tmp_path):
    def fails_on_one_worker(args, step):
        (marker := tmp_path / "broken").touch()
        with marker.open("r+") as file:  # The first worker to take a step is the broken one.
            broken = file.read() or (file.write(str(os.getppid())) and str(os.getppid()))
        if broken == str(os.getppid()) and not (tmp_path / "mended").exists():
            raise torch.AcceleratorError("CUDA error: unspecified launch failure")
        time.sleep(0.2 * (not (tmp_path / "mended").exists()))

    def set_aside():
        return [worker for worker in fleet.status()["workers"] if worker["set_aside"]]

    fleet = new_fleet(workers=2, TUNEFLEET_LEASE_SECONDS="4").start()
    fleet.wait_for_workers()
    spec["args"] |= {"max_steps": 40}
    runs = {"args": spec["args"] | {"seed": choice(1, 2, 3)}, "trainer_kwargs": at_each_step(fails_on_one_worker)}
    sweep = fleet.submit(spec | runs | {"chunks": 10})
    (worker,) = wait_until(set_aside)
    assert "unspecified launch failure" in worker["set_aside"]
    assert any(f"{worker['name']} is set aside" in warning for warning in fleet.sweep(sweep.name)["warnings"])
    (tmp_path / "mended").touch()
    for seed, run in enumerate(fleet.sweep(sweep.wait().name)["runs"], 1):
        assert_same(run["model"], run["history"], expected(spec | {"args": spec["args"] | {"seed": seed}}))
    wait_until(lambda: not set_aside())
    later = fleet.train(spec | runs | {"name": "later"})["runs"]
    assert worker["name"] in {chunk["worker"] for run in later for chunk in run["chunks"]}


@pytest.mark.gpu
def test_a_real_gpu_passes_the_proof_and_an_absent_one_does_not():
    code = "from tunefleet_gpuworker.process.device_check import device_problem; print(device_problem())"
    answers = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True).strip()
        for variables in ({}, {"CUDA_VISIBLE_DEVICES": "GPU-00000000"})
    ]
    assert answers[0] == "None" != answers[1]
