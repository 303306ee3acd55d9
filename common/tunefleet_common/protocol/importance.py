"""What mattered in a sweep, as the API returns it."""

from typing import Literal

from pydantic import BaseModel

Basis = Literal["score", "rank"]


class Share(BaseModel):
    parameter: str
    """A dotted key. Keys that only changed together are joined by ` + `."""
    importance: float
    """The share of the variance that the parameter explains alone. The rest is interactions and noise."""


class Importance(BaseModel):
    metric: str
    basis: Basis = "score"
    """Whether the variance is that of the runs' scores, or of their places in the ranking."""
    configurations: int = 0
    shares: list[Share] = []
    """The largest first."""
    notes: list[str] = []
    refusal: str | None = None
    """Why there are no shares."""
