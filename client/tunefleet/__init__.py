"""Fine-tune many LLM configurations at once on the GPUs you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunefleet.values import choice, loguniform, randint, uniform
from tunefleet_common.errors import FleetError, InputError, NotFoundError, TunefleetError

if TYPE_CHECKING:
    from tunefleet.client import Client
    from tunefleet.sweep import Run, Sweep

__all__ = [
    "Client",
    "FleetError",
    "InputError",
    "NotFoundError",
    "Run",
    "Sweep",
    "TunefleetError",
    "choice",
    "loguniform",
    "randint",
    "uniform",
]

# These classes are imported on first use, so that `tunefleet --help` does not wait for their modules.
_LAZY = {"Client": "tunefleet.client", "Run": "tunefleet.sweep", "Sweep": "tunefleet.sweep"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tunefleet' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
