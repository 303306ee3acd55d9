"""Imports the training stack quickly. As a program, imports the module that is named and calls its `main`."""

import gc
import importlib
import sys

from tunefleet_gpuworker.process.call_frames import with_room

_TRACKERS = ("mlflow", "wandb")


def load(module: str) -> None:
    """Imports `module`, which imports TRL, without the trackers that TRL would import if it saw them.

    The trackers take a quarter of the import time, and TRL uses them only under `report_to`, which the fleet turns
    off. Users' functions can still import them.
    """
    hidden = [name for name in _TRACKERS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()  # The collector would walk all imported objects again and again, and free next to nothing.
    try:
        with_room(importlib.import_module, module)
    finally:
        gc.freeze()  # Later collections skip the imported objects too. Building a trainer runs a collection.
        gc.enable()
        for name in hidden:
            del sys.modules[name]


if __name__ == "__main__":
    _, program, *arguments = sys.argv
    load(name := f"tunefleet_gpuworker.{program}")
    with_room(sys.modules[name].main, *arguments)
