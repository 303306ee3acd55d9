"""What is known about a sweep's ties, and the state of the sweep for which that holds."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.statistics.wording import FEW_PROMPTS_WARNING


def _scored(run: RunView) -> object:
    """A value that changes whenever the run's score or its place in a mean does."""
    state = "waiting" if run.state == "running" else run.state
    return run.predictions, run.score, run.mean, run.configuration, state


class Basis(NamedTuple):
    """All of a sweep that its ties depend on."""

    best: int | None
    is_active: bool
    runs: dict[int, object]

    @classmethod
    def of(cls, sweep: SweepView) -> Self:
        return cls(sweep.best, sweep.active, {run.id: _scored(run) for run in sweep.runs})


class Mark(NamedTuple):
    tied: bool
    difference: float | None
    interval: tuple[float, float] | None


@dataclass
class Verdict:
    basis: Basis
    compared_metric: str | None = None
    marks: dict[int, Mark] = field(default_factory=dict)
    finding: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unresampled: list[int] = field(default_factory=list)
    """The runs of an ended sweep whose metric a worker has yet to resample."""

    @classmethod
    def shown_in(cls, sweep: SweepView) -> Self:
        """Reads a verdict back from a sweep that it was applied to."""
        marks = {run.id: Mark(run.tied, run.difference, run.interval) for run in sweep.runs if run.tied is not None}
        warnings = [each for each in sweep.warnings if each.startswith(FEW_PROMPTS_WARNING)]
        return cls(Basis.of(sweep), sweep.compared_metric, marks, sweep.finding, sweep.interval_notes, warnings)

    def apply(self, sweep: SweepView, basis: Basis) -> None:
        """`basis` is the sweep's. If it has moved on, only the runs that have not changed get their marks."""
        is_current = basis == self.basis
        sweep.intervals_pending = not is_current or bool(self.unresampled)
        if not is_current and not (basis.is_active and self._has_same_best(basis)):
            return
        sweep.compared_metric, sweep.interval_notes = self.compared_metric, list(self.notes)
        sweep.finding = self.finding if is_current else None
        sweep.warnings += self.warnings
        for run in sweep.runs:
            if run.id in self.marks and (is_current or basis.runs[run.id] == self.basis.runs[run.id]):
                run.tied, run.difference, run.interval = self.marks[run.id]

    def _has_same_best(self, basis: Basis) -> bool:
        best = basis.best
        return best is not None and best == self.basis.best and basis.runs[best] == self.basis.runs[best]
