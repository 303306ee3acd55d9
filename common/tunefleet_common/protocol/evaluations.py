"""The scores of `tunefleet evaluate`, which are kept with the sweep whose runs were scored."""

from typing import Literal

from pydantic import BaseModel

from tunefleet_common.protocol.messages import Values


class EvaluatedRun(BaseModel):
    id: int
    """The run's id in its own sweep. The run may have been deleted since."""
    step: int
    """The step of the model that was scored. It is 0 for a run that does not train."""
    metrics: Values
    error: str | None = None
    tied: bool | None = None
    """This and the following fields are as in `RunView`, but on this evaluation's rows."""
    difference: float | None = None
    interval: tuple[float, float] | None = None
    mean: float | None = None
    """Set only if the evaluation has scored several seeds of some configuration."""
    seeds: int | None = None
    spread: float | None = None


class EvaluationView(BaseModel):
    data: str
    """The name of the file or the Hub dataset."""
    data_key: str
    """Equal for evaluations on the same data."""
    at: float
    objective: dict[str, Literal["min", "max"]]
    compared_metric: str | None = None
    finding: str | None = None
    interval_notes: list[str] = []
    warnings: list[str] = []
    """The warning that there are too few eval rows, if it is due."""
    runs: list[EvaluatedRun]
    """The best run comes first. With seeds, that is the best seed of the configuration with the best mean."""
