"""What `export --bundle` adds to a spec, so that another fleet trains the same weights."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from tunefleet_common.errors import KeyPath
from tunefleet_common.spec import key_paths
from tunefleet_common.spec.strict import Sha256, Strict

MAX_THREADS = 1024

REMOVED = "<removed>"
"""What an export writes in a secret's place."""


class RecordedPins(Strict):
    """The worker's `Pins`, as a model's `tunefleet.json` has them. None where an earlier release recorded none."""

    dtype: str
    bf16: bool | None = None
    threads: Annotated[int, Field(gt=0, le=MAX_THREADS)] | None = None
    swaps_layers: bool | None = None
    kernels: dict[str, str | None] = Field(default={})
    adds_dropped_tokens: bool = False
    repairs_chats: bool = False


class Original(Strict):
    """The run that a bundle's spec trains again."""

    step: PositiveInt
    weights: str
    """The checksum of its weights at `step`."""
    data: dict[str, list[Sha256]]
    """The hashes of its uploaded rows, by "train" and "eval"."""
    pins: RecordedPins
    environment: dict[str, str] = Field(default={})
    """The versions of its worker's libraries, and the kind of device."""


def removed_secrets(values: Any) -> Iterator[KeyPath]:
    """The paths in a run's values at which an export has removed a secret."""
    return (path for path, value in key_paths.walk(values) if isinstance(value, str) and REMOVED in value)
