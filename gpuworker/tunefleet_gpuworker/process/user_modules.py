"""Tracks which of this process's modules are users' own, and whether an imported file has been edited."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from huggingface_hub.constants import HF_HOME

FOLDER = "users-code"
"""The folder in the cache into which uploaded code is unpacked."""
names: set[str] = set()
"""The name of every module in every bundle that this process has loaded."""


def is_uploaded(file: str) -> bool:
    return f"/{FOLDER}/" in file


def loaded() -> dict[str, ModuleType]:
    """The uploaded modules that are imported now."""
    modules = {name: sys.modules[name] for name in names if name in sys.modules}
    return {name: module for name, module in modules.items() if is_uploaded(_location(module))}


def _location(module: ModuleType) -> str:
    return getattr(module, "__file__", None) or str(getattr(module, "__path__", ""))


class Imports:
    """Detects edited modules. Python imports a module once, so a process would keep running the old code."""

    def __init__(self) -> None:
        self._since, self._inherited = time.time(), set(sys.modules)

    def are_stale(self) -> bool:
        """Whether the file of a module that a task has imported has changed since this process began."""
        for name in sys.modules.keys() - self._inherited:
            module = sys.modules.get(name)
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            # These folders are written while the process runs, under names that follow from their contents.
            if file and not is_uploaded(file) and not file.startswith(HF_HOME):
                with suppress(OSError):
                    if Path(file).stat().st_ctime > self._since:
                        return True
        return False
