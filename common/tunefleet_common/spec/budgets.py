"""A spec's `budget`: the time or the steps within which a sweep must end."""

import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import Annotated, Self

from pydantic import AwareDatetime, Field, PositiveInt, field_validator, model_validator

from tunefleet_common.errors import Fault
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Auto, Prune
from tunefleet_common.spec.strict import Strict

_MOST_HOURS = 24 * 366
_HOW_TO_WRITE = 'give one of hours, until and steps, as in {hours: 8}, {until: "09:00"} or {steps: 5000}'


class Budget(Strict):
    hours: Annotated[float, Field(gt=0, le=_MOST_HOURS)] | None = None
    until: str | None = None
    steps: PositiveInt | None = None
    ends_at: Annotated[AwareDatetime, Field(strict=False)] | None = None
    """The moment that `until` stands for. The client fills it in, since the controller may be in another time zone."""

    @model_validator(mode="before")
    @classmethod
    def _a_mapping(cls, budget: object) -> object:
        if not isinstance(budget, dict | Budget):
            raise ValueError(_HOW_TO_WRITE)
        return budget

    @field_validator("until", mode="before")
    @classmethod
    def _time_of_day(cls, until: object) -> object:
        if until is not None and not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", str(until)):
            raise ValueError('write a time of day from "00:00" to "23:59", in quotes')
        return until and str(until).zfill(len("09:00"))

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if [self.hours, self.until, self.steps].count(None) != 2:
            raise ValueError(_HOW_TO_WRITE)
        if self.ends_at and not self.until:
            raise ValueError('ends_at is filled in for until. Write the end as {until: "09:00"}')
        return self

    def is_written_as(self, other: "Budget | None") -> bool:
        return other is not None and (self.hours, self.until, self.steps) == (other.hours, other.until, other.steps)

    def deadline(self, submitted_at: float) -> float | None:
        """In seconds since the epoch. None for a budget of steps."""
        if self.until:
            return (self.ends_at or next_time_of_day(self.until, submitted_at)).timestamp()
        return submitted_at + self.hours * 3600 if self.hours else None


def next_time_of_day(time_of_day: str, after: float) -> datetime:
    """When this machine's clock next shows that time, even if the clocks are changed before then."""
    now = datetime.fromtimestamp(after)
    today = datetime.combine(now.date(), time.fromisoformat(time_of_day))
    return (today if today > now else today + timedelta(days=1)).astimezone()


def stated_steps(config: RunConfig) -> int | None:
    """A run's steps, if its configuration says so. Otherwise they are known once the run has been built."""
    steps = config.args.get("max_steps")
    return steps if type(steps) is int and steps > 0 else None


def faults(budget: Budget, prune: Prune | None, runs: list[RunConfig], seeds: int) -> Iterator[Fault]:
    if not runs[0].trainer_info.trains:
        yield Fault(("budget",), "trainer: none trains nothing, so remove this.")
    elif prune and not isinstance(prune, Auto):
        yield Fault(("prune",), f"a budget decides which runs go on, so remove {prune.method}, or write auto.")
    elif budget.steps and (fewest := seeds * min(stated_steps(run) or 0 for run in runs)) > budget.steps:
        needs = f"a configuration's {seeds} seeds take" if seeds > 1 else "a run takes"
        problem = f"not even one run fits: {needs} at least {fewest:,} steps. Raise this, or lower args.max_steps."
        yield Fault(("budget", "steps"), problem)
