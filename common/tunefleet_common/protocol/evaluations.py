"""The scores of `tunefleet evaluate`, which are kept with the sweep whose runs were scored."""

from typing import Literal

from pydantic import BaseModel

from tunefleet_common.protocol.messages import Values


class EvaluatedRun(BaseModel):
    id: int
    """The run's id in its own sweep. The run may have been deleted since."""
    step: int
    """The step of the model that was scored."""
    metrics: Values
    error: str | None = None
    tied: bool | None = None
    """This and the next two fields are as in `RunView`, but on this evaluation's rows."""
    difference: float | None = None
    interval: tuple[float, float] | None = None


class EvaluationView(BaseModel):
    data: str
    """The name of the file or the Hub dataset."""
    data_key: str
    """Equal for evaluations on the same data."""
    at: float
    objective: dict[str, Literal["min", "max"]]
    compared_metric: str | None = None
    runs: list[EvaluatedRun]
    """The best run comes first."""
