"""Experiment trackers, fed from the recorded history. Each imports its library only when a sweep uses it."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from tunefleet_common.errors import Fault, SpecError
from tunefleet_common.spec.policies import TrackerName
from tunefleet_controller.trackers.base import Tracker
from tunefleet_controller.trackers.mlflow import MlflowTracker
from tunefleet_controller.trackers.tensorboard import TensorBoardTracker
from tunefleet_controller.trackers.wandb import WandbTracker

TRACKERS: dict[TrackerName, Callable[[Path], Tracker]] = {
    "mlflow": MlflowTracker,
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
}
"""Each factory takes the home folder. A tracker's name is also the import name of its library."""


def require_installed(names: Iterable[TrackerName]) -> None:
    fix = "Install tunefleet with its extra `{0}` where the controller runs."
    if missing := [name for name in names if find_spec(name) is None]:
        raise SpecError(Fault(("trackers",), f"{name} is not installed. {fix.format(name)}") for name in missing)
