"""Real fleets for tests, each with a home and a shared-memory folder of its own."""

import functools
import glob
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

from tunefleet import Client
from tunefleet.fleet.local_record import socket_folder
from tunefleet_common.system.processes import is_running

TUNEFLEET = str(Path(sys.executable).with_name("tunefleet"))


def wait_until(condition, seconds=120, pause=0.05):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(pause)
    return value


def found(folder, pattern):
    """Unlike pathlib's, this search does not raise if a folder is removed meanwhile."""
    return sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Fleet:
    """A home. Its fleet starts with the first command that needs one."""

    def __init__(self, home, fields, workers=1, shm=None, gpus=None, program=TUNEFLEET, **variables):
        self.home, self.workers, self.gpus, self.program = Path(home), workers, gpus, str(program)
        self.shm = shm or Path(tempfile.mkdtemp(prefix="tunefleet-test-", dir="/dev/shm"))
        if fields:  # Reading them anew takes seconds.
            shutil.copytree(fields, self.home / "cache" / "fields")
        self.env = os.environ | {
            "TUNEFLEET_HOME": str(self.home),
            "TUNEFLEET_SHM_DIR": str(self.shm),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        self.env = {name: value for name, value in (self.env | variables).items() if value is not None}

    @contextmanager
    def environment(self):
        with mock.patch.dict(os.environ, self.env, clear=True):
            yield

    def client(self):
        with self.environment():
            return Client(workers=self.workers, gpus=self.gpus)

    @functools.cached_property
    def _connection(self):
        return self.client()._connection

    def start(self):
        with self.environment():
            self._connection.controller()
        return self

    def submit(self, spec):
        with self.environment():
            return self.client().submit(spec)

    def train(self, spec, seconds=600):
        """Submits and waits, and returns the sweep as `status --json --history` has it."""
        return self.sweep(self.submit(spec).wait(timeout=seconds).name)

    def sweep(self, name, history=True):
        return json.loads(self._connection.reader().sweep(name, history).to_json())

    def reader(self):
        return self._connection.reader()

    def status(self):
        return self._connection.reader().status().model_dump()

    def wait_for_workers(self):
        """Each of them has a `pid`, which matters: `psutil.Process(None)` is the caller's own process."""

        def ready():
            workers = [worker for worker in self.status()["workers"] if worker["pid"]]
            return len(workers) == self.workers and workers

        return wait_until(ready)

    @contextmanager
    def with_another_worker(self):
        """A second supervisor joins this host with one worker, which is quicker than starting a larger fleet."""
        redis = {"TUNEFLEET_REDIS_URL": f"unix://{socket_folder(self.home)}/redis.sock"}
        with (self.home / "logs" / "another worker.log").open("a") as log:
            supervisor = self.spawn("worker", "--workers", 1, env=self.env | redis, stdout=log, stderr=log)
        self.workers += 1
        try:
            self.wait_for_workers()
            yield self
        finally:
            self.workers -= 1
            supervisor.terminate()
            supervisor.wait(120)
            wait_until(lambda: len(self.status()["workers"]) == self.workers)

    def cli(self, *arguments, expect=0, cwd=None, seconds=600):
        command = [self.program, *map(str, arguments)]
        result = subprocess.run(command, env=self.env, cwd=cwd, capture_output=True, text=True, timeout=seconds)
        assert result.returncode == expect, f"{command}\n{result.stdout}\n{result.stderr}"
        assert "Traceback" not in result.stderr
        return result

    def spawn(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell starts background jobs with Ctrl-C ignored, and the tests may be one.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([self.program, *map(str, arguments)], **{"env": self.env} | pipes | options)

    def processes(self):
        """Every process that has this home, other than the tests' own."""
        own = []
        for process in psutil.process_iter():
            try:
                is_redis = "redis" in process.name() and process.cwd() == str(self.home / "redis")
                if is_redis or process.environ().get("TUNEFLEET_HOME") == str(self.home):
                    own.append(process)
            except psutil.Error:
                continue
        return [process for process in own if process.pid != os.getpid() and is_running(process)]

    def snapshots(self):
        return found(self.shm, "**/*.safetensors")

    def assert_nothing_left(self):
        assert [process.cmdline() for process in self.processes()] == []
        assert list(self.shm.iterdir()) == []

    def close(self):
        try:
            self.cli("down")
            self.assert_nothing_left()
        finally:
            shutil.rmtree(self.shm, ignore_errors=True)


def write_spec(folder, spec, name="sweep"):
    """Writes a spec as a file, with its rows in files beside it."""
    data = dict(spec["data"])
    for key in ("train", "eval"):
        if isinstance(data.get(key), list):
            (folder / f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data[key]))
            data[key] = f"{key}.jsonl"
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps(spec | {"data": data}, indent=1))
    return path
