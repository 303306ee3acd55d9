"""Starts, restarts and stops child processes, which also die when their parent dies."""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from tunefleet_common.errors import InputError, TunefleetError
from tunefleet_common.system.installation import require_whole_package

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_RESTART_SECONDS = 2


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs `module` here. `-P` keeps files in the current folder from shadowing imports."""
    require_whole_package("This command")
    return [sys.executable, "-P", "-m", module, *arguments]


def worker_program(name: str, *arguments: str) -> list[str]:
    """The command that runs a module of the worker package, which alone may import the training stack."""
    return python_module("tunefleet_gpuworker.process.fast_imports", name, *arguments)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _kill_session(leader: int) -> None:
    """Kills a whole session. Descendants stay in the session even if orphaned or in a new process group."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def on_parents_death(number: signal.Signals) -> None:
    """Asks the kernel to send this process the signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_end(processes: Sequence[psutil.Process]) -> None:
    while any(map(is_running, processes)):
        time.sleep(0.02)


def termination_event() -> threading.Event:
    """An event that SIGTERM, SIGINT and SIGHUP set."""
    event = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # The handler may interrupt a wait that holds the event's lock, so another thread sets the event.
        signal.signal(number, lambda *_: threading.Thread(target=event.set).start())
    return event


def run_service(main: Callable[[], None]) -> None:
    """Runs a service's `main` with logging, and exits as the command line does on errors."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("tunefleet", "tunefleet_common", "tunefleet_controller", "tunefleet_gpuworker", "__main__"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        main()
    except TunefleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


class Child:
    """A child process in its own session, so that Ctrl-C reaches only the parent. Use from the main thread."""

    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log_file: Path | None = None
    ) -> None:
        self.name, self.log_file = name, log_file
        self._command, self._environment = command, environment
        self._start()

    def _start(self) -> None:
        with self.log_file.open("ab") if self.log_file else contextlib.nullcontext() as output:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: on_parents_death(signal.SIGKILL),
            )
        self._started_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def keep_alive(self) -> None:
        if not self.alive and time.monotonic() - self._started_at > _RESTART_SECONDS:
            log.warning("%s ended with status %s; starting it again", self.name, self._process.returncode)
            _kill_session(self._process.pid)
            self._start()

    def kill(self) -> None:
        """May be called from any thread. `keep_alive` starts the process anew."""
        self._process.kill()

    def stop(self, seconds: float) -> int:
        """Gives the process `seconds` to exit, then kills it and its descendants. Returns the exit status."""
        descendants: list[psutil.Process] = []
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(self._process.pid).children(recursive=True) if self.alive else []
        if seconds:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        _kill_session(self._process.pid)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for_end(descendants)
        return self._process.wait()


def supervise(children: Iterable[Child], until: threading.Event, chore: Callable[[], None] = lambda: None) -> None:
    while not until.wait(0.2):
        chore()
        for child in children:
            child.keep_alive()
