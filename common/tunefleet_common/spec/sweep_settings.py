"""The keys of a spec that hold for the whole sweep."""

from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from tunefleet_common.limits import MAX_CHUNKS, MAX_NAME_LENGTH
from tunefleet_common.spec import baselines, seeds
from tunefleet_common.spec.budgets import Budget
from tunefleet_common.spec.config import Baseline
from tunefleet_common.spec.policies import Cadence, Direction, Priority, Prune, Search, Select, TrackerName
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import Strict
from tunefleet_common.spec.team_settings import Tags, VariableName
from tunefleet_common.spec.trainers import TrainerName


class SweepSettings(Strict):
    name: str
    trainer: TrainerName
    chunks: PositiveInt = 8
    objective: Annotated[dict[str, Direction], Field(min_length=1)] | None = None
    configs: Annotated[list[Tree], Field(min_length=1)] | None = None
    search: Search = Search()
    seeds: list[int] = Field(default=[])
    select: Select = "last"
    baselines: list[Baseline] = Field(default=[])
    prune: Prune | None = None
    budget: Budget | None = None
    fail_fast: bool = False
    cadence: Cadence = Cadence()
    trackers: list[TrackerName] = Field(default=["mlflow"])
    priority: Priority | None = None
    """None leaves an existing sweep's priority as it is."""
    tags: Tags = Field(default=[])
    notify: VariableName | None = None

    @field_validator("name")
    @classmethod
    def _usable(cls, name: str) -> str:
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or "/" in name or name[0] in ".- ":
            raise ValueError(
                f"use 1 to {MAX_NAME_LENGTH} printable characters, with no slash and no leading dot or dash"
            )
        return name

    @field_validator("seeds", mode="before")
    @classmethod
    def _distinct_numbers(cls, listed: object) -> object:
        seeds.require_usable(listed)
        return listed

    @field_validator("baselines", mode="before")
    @classmethod
    def _known_kinds(cls, listed: object) -> list[Baseline]:
        return baselines.in_long_form(listed)

    @property
    def runs_per_configuration(self) -> int:
        return len(self.seeds) or 1

    @field_validator("chunks")
    @classmethod
    def _within_limit(cls, chunks: int) -> int:
        if chunks > MAX_CHUNKS:
            raise ValueError(f"the limit is {MAX_CHUNKS:,}, so ask for fewer")
        return chunks
