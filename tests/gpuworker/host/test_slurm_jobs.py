"""How a supervisor in a Slurm job shares its node and its home, and when it gives the node back."""

import os
import threading
from types import SimpleNamespace

import pytest

from tunefleet import InputError
from tunefleet_common.system.devices import Device
from tunefleet_common.system.nvidia_driver import Gpu
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host import idle_limit, supervisor
from tunefleet_gpuworker.host.idle_limit import BusyMark, IdleLimit, idle_seconds
from tunefleet_gpuworker.host.shared_memory import Membership


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Joins as a job on a node. All nodes have one home, and each has its own shared memory at the same path."""

    def join(job, node="a"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setattr("socket.gethostname", lambda: node)
        return Membership(Settings(home=tmp_path / "home", shm_dir=tmp_path / "shm"))

    return join


def test_two_jobs_on_a_node_each_have_a_gpu_0_and_share_no_group(join):
    (first,), (second,) = (supervisor._identify(Device("0", "GPU 0", 1), join(job), "a") for job in "12")
    assert first.host != second.host


@pytest.mark.parametrize("job", ["1", ""])
def test_nodes_with_one_home_are_different_hosts_and_keep_their_ids_when_the_memory_is_wiped(join, job):
    hosts = []
    for node in "aba":
        hosts.append((membership := join(job, node)).host)
        membership.remove()
    assert hosts[0] == hosts[2] != hosts[1]


def test_a_job_frees_the_memory_of_a_killed_job_but_not_of_a_running_one(join):
    wiped, killed, running = join("1"), join("2"), join("3")
    wiped.remove()
    wiped.renew()
    os.close(killed._descriptor)
    new = join("4")
    assert set(new.folder.root.parent.iterdir()) == {each.folder.root for each in (wiped, running, new)}


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, 16),
        ({"SLURM_CPUS_ON_NODE": "8"}, 2),
        ({"SLURM_CPUS_ON_NODE": "1"}, 1),
        ({"SLURM_CPUS_ON_NODE": "128"}, 16),
        ({"SLURM_CPUS_ON_NODE": "8", "OMP_NUM_THREADS": "3"}, 3),
    ],
)
def test_the_workers_divide_the_jobs_cpus_and_not_the_nodes(monkeypatch, variables, threads):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "1,3"} | variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(supervisor, "find_gpus", lambda: [Gpu(str(n), f"GPU-{n}", "card") for n in range(4)])
    devices = supervisor._devices(None, "all", slots=2)
    assert [(device.uuid, device.threads) for device in devices] == [("GPU-1", threads), ("GPU-3", threads)]


@pytest.mark.parametrize(("seconds", "stops"), [(10, [False, False, False, True]), (0, [False] * 4)])
def test_a_host_leaves_once_none_of_its_workers_has_had_a_task_for_the_limit(tmp_path, monkeypatch, seconds, stops):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(idle_limit, "time", clock)
    marks, stopping = [BusyMark(tmp_path, session) for session in "ab"], threading.Event()
    limit, seen = IdleLimit(seconds, marks, stopping), []
    for now, busy in ((9, marks), (20, marks[1:]), (29, []), (31, [])):
        clock.monotonic = lambda now=now: now
        for mark in busy:
            mark.set()
        limit.look()
        seen.append(stopping.is_set())
    assert seen == stops


@pytest.mark.parametrize("text", ["-1", "10m"])
def test_an_idle_limit_that_is_no_number_of_seconds_is_refused(monkeypatch, text):
    monkeypatch.setenv("TUNEFLEET_IDLE_SECONDS", text)
    with pytest.raises(InputError, match="must be a whole number"):
        idle_seconds()
