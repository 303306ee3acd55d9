"""The local fleet's daemon: starts the fleet's processes, restarts any that die, and stops them in order."""

import argparse
import fcntl
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from redis import RedisError

from tunefleet.fleet.api import Api, Unreachable
from tunefleet.fleet.local_control import redis_server
from tunefleet.fleet.local_record import FleetRecord, lock_path, record_path, socket_folder
from tunefleet_common.errors import FleetError
from tunefleet_common.protocol import broker
from tunefleet_common.store import formats
from tunefleet_common.system.capacity import disk_room
from tunefleet_common.system.files import write_atomically
from tunefleet_common.system.processes import Child, python_module, run_service, supervise, termination_event
from tunefleet_common.system.settings import Settings, load_settings

_START_SECONDS = 120
_RESERVE_BYTES = 32 << 20


def _free_port(home: Path, service: str) -> str:
    """Picks a port. Prefers the service's previous port, so that open browser tabs reconnect after a restart."""
    path = home / "ports" / service
    try:
        probe = socket.create_server(("127.0.0.1", int(path.read_text())))
    except (OSError, ValueError):
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        port = str(probe.getsockname()[1])
    write_atomically(path, port.encode())
    return port


@contextmanager
def _socket_folder(home: Path) -> Iterator[Path]:
    folder = socket_folder(home)
    shutil.rmtree(folder, ignore_errors=True)  # A crash may have left the folder behind.
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _Daemon:
    def __init__(self, settings: Settings, stack: ExitStack, stopping: threading.Event) -> None:
        self.children: list[Child] = []
        self._settings, self._stack, self._stopping = settings, stack, stopping
        self._environment = settings.environment()
        self._reserve: Path | None = None

    def _start(self, name: str, command: list[str], stop_seconds: float) -> None:
        """Children are stopped in the reverse order of their start."""
        child = Child(name, command, self._environment, self._settings.home / "logs" / f"{name}.log")
        self._stack.callback(self._stop, child, stop_seconds)
        self.children.append(child)

    def _stop(self, child: Child, seconds: float) -> None:
        """Stops a child. If it fails to end cleanly, repeats the error in its log's last line for `tunefleet down`."""
        if child.stop(seconds) == 1 and child.log_file:
            last = child.log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            if last.startswith("error: "):
                print(last, flush=True)

    def _await(self, what: str, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._stopping.wait(0.02):
            for child in self.children:
                if not child.alive and child.log_file:
                    tail = "\n".join(child.log_file.read_text(errors="replace").splitlines()[-5:])
                    raise FleetError(f"{child.name} ended while starting. {child.log_file} ends with:\n{tail}")
            try:
                if ready():
                    return
            except (RedisError, Unreachable) as error:
                if time.monotonic() > deadline:
                    raise FleetError(f"{what} did not answer in {_START_SECONDS} s: {error}") from None
        raise FleetError("The fleet was stopped while it started.")

    def start_redis(self) -> None:
        url = self._settings.redis_url
        if url is None:
            path = self._stack.enter_context(_socket_folder(self._settings.home)) / "redis.sock"
            data = self._settings.home / "redis"
            data.mkdir(mode=0o700, exist_ok=True)
            self._reserve = data / "reserve"
            self._stack.callback(self._reserve.unlink, missing_ok=True)
            self.keep_reserve()
            options = ["--port", "0", "--unixsocket", str(path), "--dir", str(data), "--save", ""]
            # Older Redis or Valkey may be on PATH next time. Both can read plain commands, but not an RDB dump.
            options += ["--appendonly", "yes", "--appendfsync", "always", "--aof-use-rdb-preamble", "no"]
            self._start("redis", [redis_server(), *options], 30)
            url = self._environment["TUNEFLEET_REDIS_URL"] = f"unix://{path}"
        redis = broker.connect(url)
        self._await("Redis", lambda: broker.ping(redis))
        formats.check_records(redis)

    def keep_reserve(self) -> None:
        """Reserves disk space in a file, and frees it when the disk is full, because Redis exits if it cannot write."""
        if self._reserve is None:
            return
        with suppress(OSError):
            if shutil.disk_usage(self._reserve.parent).free < _RESERVE_BYTES // 8:
                self._reserve.unlink(missing_ok=True)
            elif not self._reserve.exists() and disk_room(self._reserve.parent) > 2 * _RESERVE_BYTES:
                with self._reserve.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    def start_services(self, worker_options: list[str], workers: int) -> str:
        port = _free_port(self._settings.home, "controller")
        self._start("controller", python_module("tunefleet_controller", "127.0.0.1", port), 150)
        self._start("workers", python_module("tunefleet_gpuworker", *worker_options), 1800)
        api = Api(f"http://127.0.0.1:{port}", self._settings.api_token(), local=True)
        self._await("The controller", lambda: len(api.status().workers) >= workers)
        api.close()
        return api.url

    def start_mlflow(self) -> str:
        return self._environment.get("MLFLOW_TRACKING_URI") or self.start_pages("mlflow", "trackers.mlflow_ui")

    def start_pages(self, name: str, module: str) -> str:
        port = _free_port(self._settings.home, name)
        self._start(name, python_module(f"tunefleet_controller.{module}", "127.0.0.1", port), 5)
        return f"http://127.0.0.1:{port}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", action="append")
    parser.add_argument("--slots", type=int, default=1)
    parser.add_argument("--pages", action="store_true")
    options, worker_options = parser.parse_known_args()
    settings, stopping = load_settings(), termination_event()
    # Only the process's exit releases the lock, so a client that waits for the lock waits for the whole shutdown.
    lock = os.open(lock_path(settings.home), os.O_RDWR | os.O_CREAT, 0o600)
    record_path(settings.home).unlink(missing_ok=True)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with ExitStack() as stack:
        daemon = _Daemon(settings, stack, stopping)
        daemon.start_redis()
        url = daemon.start_services([*worker_options, f"--slots={options.slots}"], len(options.device) * options.slots)
        record = FleetRecord(pid=os.getpid(), url=url, devices=options.device, slots=options.slots)
        if options.pages:
            record.mlflow_url, record.flower_url = daemon.start_mlflow(), daemon.start_pages("flower", "flower_ui")
        write_atomically(record_path(settings.home), record.model_dump_json().encode())
        stack.callback(record_path(settings.home).unlink, missing_ok=True)
        supervise(daemon.children, until=stopping, chore=daemon.keep_reserve)


if __name__ == "__main__":
    run_service(main)
