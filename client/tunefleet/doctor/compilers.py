"""Checks for the compilers and headers that torch and Triton need while a run trains."""

import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet_common.system.settings import Settings

_TRITON = "Triton builds the kernels that TRL's SFT loss needs on a GPU"


def check_torch_compile(settings: Settings) -> Iterator[Finding]:
    compiler = settings.environment().get("CXX", "g++")
    if path := shutil.which(compiler):
        yield ok(f"args.torch_compile would use {path}.")
    else:
        yield warning(f"There is no {compiler}, which args.torch_compile needs.", "Install g++, or set CXX.")


def check_triton(environment: Mapping[str, str]) -> Iterator[Finding]:
    if not (environment.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield problem(f"There is no C compiler, with which {_TRITON}.", "Install gcc, or set CC.")
    if not (header := _python_header()).exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        yield problem(
            f"There is no {header}, with which {_TRITON}.",
            f"Install Python's headers, as with `sudo apt-get install {package}`.",
        )


def _python_header() -> Path:
    """Returns where Triton looks for `Python.h`. Triton avoids Debian's own scheme, which points under /usr/local."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_path("include", scheme), "Python.h")
