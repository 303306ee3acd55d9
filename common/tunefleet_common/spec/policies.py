"""A spec's sweep-wide settings: the search, the pruning, and the cadence of evaluations and saves."""

import math
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Tag

from tunefleet_common.spec.strict import Strict

Direction = Literal["min", "max"]
TrackerName = Literal["mlflow", "tensorboard", "wandb"]
Priority = Literal["low", "normal", "high"]
PRIORITIES: tuple[Priority, ...] = ("low", "normal", "high")
Select = Literal["last", "best"]
Share = Annotated[float, Field(gt=0, lt=1)]

DEFAULT_CONCURRENT = 64


def is_above(priority: Priority, other: Priority) -> bool:
    return PRIORITIES.index(priority) > PRIORITIES.index(other)


class Search(Strict):
    method: Literal["grid", "random", "tpe"] = "grid"
    trials: PositiveInt | None = None
    concurrent: PositiveInt | None = None
    seed: NonNegativeInt = 0


class Auto(Strict):
    """Gives every run a first look, and the further steps to the runs that are most likely to win."""

    method: Literal["auto"] = "auto"


class Halving(Strict):
    method: Literal["halving"] = "halving"
    at: Annotated[list[Share], Field(min_length=1)] = Field(default=[0.125, 0.25])
    keep: Share = 0.25


class Plateau(Strict):
    method: Literal["plateau"] = "plateau"
    patience: PositiveInt = 3
    min_delta: NonNegativeFloat = 0


class Racing(Strict):
    """With `trainer: none`: drops a run once it has clearly lost on the prompts that it has answered."""

    method: Literal["racing"] = "racing"


def _method(value: Any) -> str:
    return f"<{value.get('method') if isinstance(value, dict) else getattr(value, 'method', None)}>"


Prune = Annotated[
    Annotated[Auto, Tag("<auto>")]
    | Annotated[Halving, Tag("<halving>")]
    | Annotated[Plateau, Tag("<plateau>")]
    | Annotated[Racing, Tag("<racing>")],
    Discriminator(
        _method,
        custom_error_type="method",
        custom_error_message="expected the method 'auto', 'halving' or 'plateau', or with trainer: none 'racing'",
    ),
]


def rung_step(share: float, total_steps: int) -> int:
    return math.ceil(share * total_steps - 1e-9)


class Every(Strict):
    """At each multiple of `chunks`, `steps` or `epochs`, and `seconds` after the last time."""

    chunks: PositiveInt | None = None
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    seconds: PositiveFloat | None = None


class Cadence(Strict):
    """How often to evaluate, checkpoint and write a model. None means only at a run's end."""

    evaluate: Every | None = Every()
    """An empty `Every` means after each chunk, unless the run's `args` have TRL evaluate."""
    checkpoint: Every | None = Every(seconds=300)
    model: Every | None = None
