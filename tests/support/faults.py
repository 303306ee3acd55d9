"""Faults for a real local fleet of two workers, and the checks that it has lost nothing to them."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import psutil
from mlflow import MlflowClient

from support.fleets import Fleet, found, free_port, wait_until
from tunefleet import FleetError
from tunefleet_common.protocol import broker
from tunefleet_common.system.processes import is_running

LEASE_SECONDS = 4


class FaultyFleet(Fleet):
    """Its tracker is an MLflow server of its own, which is down until `start_tracker`."""

    def __init__(self, home, fields):
        self._tracker_port, self._tracker = free_port(), None
        uri = f"http://127.0.0.1:{self._tracker_port}"
        variables = {"MLFLOW_TRACKING_URI": uri, "NO_PROXY": "127.0.0.1", "TUNEFLEET_LEASE_SECONDS": str(LEASE_SECONDS)}
        super().__init__(home, fields, workers=2, **variables)

    def start_tracker(self):
        if self._tracker is None:
            command = [sys.executable, "-m", "mlflow", "server", "--port", str(self._tracker_port), "--workers", "1"]
            command += ["--backend-store-uri", f"sqlite:///{self.home}/tracker.db"]
            environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            self._tracker = subprocess.Popen(
                command, cwd=self.home, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def close(self):
        try:
            super().close()
        finally:
            if self._tracker:
                self._tracker.terminate()
                self._tracker.wait()

    def find(self, module):
        return [process for process in self.processes() if module in _command(process)]

    def redis_url(self):
        return self.find("tunefleet_gpuworker")[0].environ()["TUNEFLEET_REDIS_URL"]

    def children(self):
        """The training processes, busy ones first."""
        workers = sorted(self.wait_for_workers(), key=lambda worker: worker["run"] is None)
        return [psutil.Process(worker["pid"]) for worker in workers]

    def wait_until_whole(self):
        """Returns the ids of the training processes, once each worker has a living one."""

        def living():
            with contextlib.suppress(FleetError, psutil.NoSuchProcess):
                pids = {worker["pid"] for worker in self.status()["workers"]} - {None}
                return len(pids) == self.workers and all(is_running(psutil.Process(pid)) for pid in pids) and pids

        return wait_until(living)

    def assert_tracked_once(self, sweep):
        wait_until(lambda: _answers(self._tracker_port))
        mlflow = MlflowClient(self.env["MLFLOW_TRACKING_URI"])
        experiment = wait_until(lambda: mlflow.get_experiment_by_name(sweep["name"])).experiment_id
        wait_until(lambda: len(mlflow.search_runs([experiment], "status = 'FINISHED'")) == len(sweep["runs"]))
        for tracked, run in zip(mlflow.search_runs([experiment], order_by=["run_name"]), sweep["runs"], strict=True):
            for metric in ("loss", "eval_loss", "eval_runtime"):
                points = sorted(
                    (each.step, each.value) for each in mlflow.get_metric_history(tracked.info.run_id, metric)
                )
                wanted = [(row["step"], row[metric]) for row in run["history"] if metric in row]
                if sweep["has_rounds"] and metric != "loss":
                    # A run that loses its state and is then resumed by its id evaluates at other steps than before.
                    assert len(dict(points)) == len(points)
                    shared = dict(points).keys() & dict(wanted).keys()
                    points, wanted = ([each for each in curve if each[0] in shared] for curve in (points, wanted))
                    assert points[-1][0] == run["step"]
                assert [step for step, _ in points] == [step for step, _ in wanted], (sweep["name"], metric)
                assert points == wanted or metric == "eval_runtime"

    def assert_tidy(self, sweep):
        """Each run has its model and at most its last checkpoint, unless it is freed. Each service runs once."""

        def extra_files():
            folder = self.home / "store" / "sweeps" / sweep["id"]
            kept = [run for run in sweep["runs"] if not run["is_freed"]]
            last = {f"{run['id']}/step{run['step']}" for run in kept}
            checkpoints = found(folder, "runs/*/checkpoints/*")
            extra = [path for path in checkpoints if f"{path.parts[-3]}/{path.stem.rpartition('-')[2]}" not in last]
            extra += checkpoints[len(kept) :]
            extra += set(found(folder, "runs/*/models/*")) - {Path(run["model"]) for run in kept}
            return [*extra, *self.snapshots(), *found(folder, "**/.partial*")]

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not extra_files(), seconds=30)
        assert extra_files() == []
        self.wait_until_whole()
        counts = [len(self.find(name)) for name in ("tunefleet_controller", "tunefleet_gpuworker", _NODE)]
        assert counts == [1, 1, 2 * self.workers]


_NODE = "tunefleet_gpuworker.process.celery_worker"


def _command(process):
    with contextlib.suppress(psutil.Error):
        return [process.name(), *process.cmdline()]
    return []


def _answers(port):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_running, processes)))


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def damage(paths):
    """Changes a byte among each file's tensors, and leaves its size."""
    for path in paths:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            file.seek(path.stat().st_size * 3 // 4)
            byte = file.read(1)
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([byte[0] ^ 0x40]))


def _wipe(fleet):
    for folder in fleet.shm.iterdir():
        shutil.rmtree(folder, ignore_errors=True)


# Each fault takes the fleet, and a function that lets runs go on which a test holds at a step.


def child_killed(fleet, go_on):
    kill(fleet.children()[:1])


def celery_parent_killed(fleet, go_on):
    child = fleet.children()[0]
    kill([child.parent()])
    wait_until(lambda: not is_running(child))


def supervisor_killed(fleet, go_on):
    """Its restart takes longer than the tests' leases, so the host is silent for a while."""
    children = fleet.children()
    kill(fleet.find("tunefleet_gpuworker"))
    wait_until(lambda: not any(map(is_running, children)))
    wait_until(lambda: len(fleet.find(_NODE)) == 2 * fleet.workers, pause=0.5)


def controller_killed(fleet, go_on):
    kill(fleet.find("tunefleet_controller"))


def controller_frozen(fleet, go_on):
    """For longer than a lease, but not so long that it loses its lock."""
    with frozen(*fleet.find("tunefleet_controller")):
        time.sleep(LEASE_SECONDS + 2)
    time.sleep(1)


def redis_killed(fleet, go_on):
    kill([process for process in fleet.processes() if "redis" in process.name() or "valkey" in process.name()])


def everything_killed(fleet, go_on):
    kill(fleet.processes())
    fleet.cli("up", "--workers", fleet.workers)


def rebooted(fleet, go_on):
    """Only the daemon is killed, which must take all the others along."""
    kill(fleet.find("tunefleet.fleet.local_daemon"))
    wait_until(lambda: not fleet.processes())
    _wipe(fleet)
    fleet.cli("up", "--workers", fleet.workers)


def worker_frozen(fleet, go_on):
    """Its supervisor is frozen too, which would otherwise kill it before it could wake."""
    child = fleet.children()[0]
    parent = child.parent()
    with frozen(parent.parent(), parent):
        with frozen(child):
            wait_until(lambda: child.pid not in [worker["pid"] for worker in fleet.status()["workers"]])
            go_on()
        wait_until(lambda: child.cpu_percent(0.2) == 0)
    wait_until(lambda: not is_running(child))


def _with_a_queued_task(fleet, go_on, tamper):
    """A task stays in its queue only while the Celery parent does not fetch it."""
    redis, deadline = broker.connect(fleet.redis_url()), time.monotonic() + 60

    def catch():
        return next(
            ((queue, task) for queue in redis.keys(broker.queue_name("*")) if (task := redis.rpop(queue))), None
        )

    while time.monotonic() < deadline:
        with frozen(fleet.children()[0].parent()):
            for client in redis.client_list():  # A parent waits for its next task even while its child is busy.
                if client["cmd"] == "brpop":
                    redis.client_unblock(client["id"])
            go_on()
            with contextlib.suppress(AssertionError):
                return tamper(redis, *wait_until(catch, seconds=LEASE_SECONDS, pause=0.01))
        time.sleep(1)
    raise AssertionError("no task was caught")


def task_lost(fleet, go_on):
    _with_a_queued_task(fleet, go_on, lambda redis, queue, task: None)


def task_delivered_twice(fleet, go_on):
    def repeat(redis, queue, task):
        for each in redis.keys(f"_kombu.binding.{broker.queue_name('*')}"):
            redis.rpush(each.removeprefix("_kombu.binding."), task)
        redis.rpush(queue, task)

    _with_a_queued_task(fleet, go_on, repeat)


def second_controller(fleet, go_on):
    """It takes over from the first, which is frozen. The first then wakes beside it, and outlives it."""
    (first,), port = fleet.find("tunefleet_controller"), free_port()
    redis = broker.connect(fleet.redis_url())
    holder = redis.get(broker.CONTROLLER_LOCK)
    environment = fleet.env | {"TUNEFLEET_REDIS_URL": fleet.redis_url()}
    second = fleet.spawn("controller", "--port", port, env=environment)
    try:
        with frozen(first):
            wait_until(lambda: "Another controller holds the lock" in second.stderr.readline())
            wait_until(lambda: redis.get(broker.CONTROLLER_LOCK) not in (None, holder))
            go_on()
            issued = int(redis.get("tunefleet:leases-issued"))
            wait_until(lambda: int(redis.get("tunefleet:leases-issued")) > issued)
        time.sleep(0.5)  # Both are awake.
    finally:
        second.kill()
        second.communicate()


def shared_memory_wiped(fleet, go_on):
    _wipe(fleet)


def shared_memory_wiped_and_children_killed(fleet, go_on):
    children = fleet.children()
    _wipe(fleet)
    kill(children)


def snapshots_damaged(fleet, go_on):
    """The children are killed too, since a live run does not read its snapshot."""
    children = fleet.children()
    damage(fleet.snapshots())
    kill(children)


def checkpoints_damaged(fleet, go_on):
    damage(fleet.home.glob("store/sweeps/*/runs/*/checkpoints/*.safetensors"))
    snapshots_damaged(fleet, go_on)


FAULTS = {
    child_killed: 6,
    celery_parent_killed: 2,
    supervisor_killed: 1,
    controller_killed: 4,
    controller_frozen: 1,
    redis_killed: 4,
    everything_killed: 1,
    rebooted: 1,
    worker_frozen: 1,
    task_lost: 2,
    task_delivered_twice: 3,
    second_controller: 1,
    shared_memory_wiped: 3,
    shared_memory_wiped_and_children_killed: 3,
    snapshots_damaged: 3,
    checkpoints_damaged: 2,
}
"""Each with how often a random run draws it. The slow ones come less often."""
