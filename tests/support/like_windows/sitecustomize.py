"""With this folder on PYTHONPATH, Python lacks the modules and functions that Windows lacks, and has its file rules.

It is only a likeness: paths keep their slashes, and the libraries are Linux's builds.
"""

import contextlib
import csv
import os
import shutil
import signal
import subprocess  # noqa: F401 - This and the next two have code of their own for Windows, so they keep what they import.
import sys
from pathlib import Path

import psutil  # noqa: F401
from filelock import FileLock, lock_descriptor  # noqa: F401

MODULES = "fcntl grp pty pwd resource termios tty"
OS_NAMES = (
    "O_DIRECTORY chown fdatasync fork getpgid getsid getuid killpg mkfifo posix_fallocate pread pwrite "
    "sched_getaffinity setsid"
)
SIGNALS = "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm"
LINUX_FOLDERS = ("/proc/", "/sys/", "/dev/shm")

sys.modules |= dict.fromkeys(MODULES.split())
for module, names in ((os, OS_NAMES), (signal, SIGNALS)):
    for name in names.split():
        delattr(module, name)
shutil._use_fd_functions = False


def field_size_limit(limit, real=csv.field_size_limit):
    if limit >= 2**31:
        raise OverflowError("Python int too large to convert to C long")
    return real(limit)


def is_called_by_tunefleet():
    """Whether the nearest caller outside the standard library is tunefleet, and not a library."""
    frame = sys._getframe()
    while frame and "site-packages" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith("tunefleet")


def is_open(path):
    """Whether this process has the file open, or a file in that folder."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink().is_relative_to(os.path.realpath(path)):
                return True
    return False


def refuse_as_windows_does(event, arguments):
    if event not in ("open", "os.remove", "os.rename", "os.symlink") or not is_called_by_tunefleet():
        return
    path = arguments[0]
    if event == "os.symlink":
        raise PermissionError(13, "A required privilege is not held by the client", path)
    if event != "open":
        if is_open(path):
            raise PermissionError(13, "The file is being used by another process", path)
    elif str(path).startswith(LINUX_FOLDERS):
        raise FileNotFoundError(2, "No such file or directory", path)
    elif not arguments[2] & (os.O_RDWR | os.O_WRONLY) and os.path.isdir(path):  # noqa: PTH112
        raise PermissionError(13, "Permission denied", path)


csv.field_size_limit = field_size_limit
sys.addaudithook(refuse_as_windows_does)
