"""What `tunefleet ls` and `tunefleet gc` ask of the controller, and what they get back."""

from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from tunefleet_common.protocol.views import SweepState
from tunefleet_common.spec.policies import Priority

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class SweepFilter(BaseModel):
    since: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """Only the sweeps that were submitted at this Unix time or later."""
    owner: str | None = None
    tag: list[str] = []
    """Only the sweeps that have all of these tags."""


class ListedSweep(BaseModel):
    id: str
    name: str
    state: SweepState
    owner: str
    priority: Priority
    tags: list[str]
    submitted_at: float | None
    """In Unix time. For a sweep from before format 4, when its first step began, or None if it took none."""
    runs: int
    failed_runs: int
    metric: str
    best: int | None
    best_score: float | None
    """With seeds, the best configuration's mean."""
    device_hours: float
    bytes: int
    """The sweep's size in the store, without its uploads."""


class GcRequest(BaseModel):
    user: str
    sweeps: list[str] | None = None
    """By name. With null, all the sweeps of `user`."""
    keep_top: PositiveInt | None = None
    """How many configurations keep their files. With null: three, and those that cannot be told from the best."""
    older_than: Seconds = 0
    """Only the sweeps that have not trained for this many seconds."""
    dry_run: bool = False
    confirmed: dict[str, list[int]] | None = None
    """By a sweep's name, the runs that a user has agreed to free. If given, no other run is freed."""


class CollectedSweep(BaseModel):
    name: str
    owner: str
    freed_runs: list[int] = []
    kept_runs: list[int] = []
    """The runs that still have a checkpoint or a model."""
    bytes: int = 0
    skipped: str | None = None
    """Why the sweep is left as it is."""


class GcReport(BaseModel):
    dry_run: bool
    sweeps: list[CollectedSweep]
    cache_bytes: int
    """The tokenized data on the controller's host. Other hosts free theirs too, which is not counted."""

    @property
    def bytes(self) -> int:
        return self.cache_bytes + sum(sweep.bytes for sweep in self.sweeps)
