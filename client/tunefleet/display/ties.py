"""Shows which runs tie with the best, in the cells of a table or a DataFrame."""

from typing import Any

from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.statistics.wording import rounded


def has_intervals(sweep: SweepView) -> bool:
    """Whether any configuration has been compared with the best."""
    return len({run.configuration or run.id for run in sweep.runs if run.tied is not None}) > 1


def tied_cell(run: RunView) -> str:
    return {True: "yes", False: "no", None: "-"}[run.tied]


def difference_cell(best: RunView, run: RunView) -> str:
    if run.difference is None:
        return "-"
    if (run.configuration or run.id) == (best.configuration or best.id):
        return "best"
    return plus_or_minus(run.difference, run.interval)


def plus_or_minus(difference: float, interval: tuple[float, float] | None) -> str:
    """Such as "+0.120 ± 0.034"."""
    if interval is None:
        return rounded(difference, None)[0]
    return " ± ".join(rounded(difference, (interval[1] - interval[0]) / 2))


def remarks(sweep: SweepView) -> list[str]:
    """The finding, and then what it leaves out."""
    is_late = sweep.intervals_pending and not sweep.active
    late = ["The intervals are not ready yet. They are worked out while the fleet is up."] if is_late else []
    return [*filter(None, [sweep.finding]), *sweep.interval_notes, *late]


def frame_columns(run: RunView) -> dict[str, Any]:
    """The run's columns of `Sweep.results`. Those for seeds and for the best step are there only where they apply."""
    columns: dict[str, Any] = {}
    if run.selected_step is not None:
        columns["selected_step"] = run.selected_step
    if run.configuration is not None:
        columns |= {"configuration": run.configuration, "seeds": run.seeds, "mean": run.mean, "spread": run.spread}
    low, high = run.interval or (None, None)
    return columns | {"tied": run.tied, "difference": run.difference, "interval_low": low, "interval_high": high}
