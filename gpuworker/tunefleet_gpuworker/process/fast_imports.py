"""Imports the training stack. As a program, it does that for the module that it is given, and calls its `main`."""

import gc
import importlib
import sys

from tunefleet_gpuworker.process.frame_tuning import with_room

_TRACKERS = ("mlflow", "wandb")


def load(module: str) -> None:
    """Imports `module`, which imports TRL, without the trackers that TRL would import if it saw them.

    They take a quarter of the time, and TRL uses them only under `report_to`, which the fleet turns off. Users'
    functions can still import them.
    """
    hidden = [name for name in _TRACKERS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # It would walk all that has been imported again and again, and find next to nothing.
    try:
        with_room(importlib.import_module, module)
    finally:
        gc.freeze()  # Building a trainer collects garbage too.
        gc.enable()
        for name in hidden:
            del sys.modules[name]


if __name__ == "__main__":
    _, program, *arguments = sys.argv
    load(name := f"tunefleet_gpuworker.{program}")
    with_room(sys.modules[name].main, *arguments)
