"""Renders sweeps as HTML tables, for notebooks."""

import sys
from collections.abc import Callable, Sequence
from html import escape

from tunefleet.display import tables, ties
from tunefleet_common.protocol.views import RunView, SweepView


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def as_html(sweep: SweepView, runs: Sequence[RunView] | None = None) -> str:
    """Renders the sweep's ranking, or only `runs` if given. Users' text is escaped."""
    devices, uncertainty = tables.devices_column(sweep), tables.uncertainty_columns(sweep)
    losses, start = ["loss"] * sweep.trains, tables.start_column(sweep)
    speeds = tables.THROUGHPUT if sweep.trains else []
    header = [
        "run",
        "configuration",
        "state",
        *devices,
        tables.steps_heading(sweep),
        *losses,
        *sweep.objective,
        *uncertainty,
        *start,
        *speeds,
        "note",
    ]
    rows = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    for run in sweep.ranking() if runs is None else runs:
        loss = f"{tables.number(run.metrics.get('loss'))} {tables.sparkline(run.curve)}"
        bar = f'<progress value="{run.step}" max="{run.total_steps or 1}"></progress> {tables.steps(run)}'
        if tables.is_scored_at_once(sweep, run):
            bar = tables.steps(run)
        before = [str(run.id), tables.describe(run), tables.state_of(run), *(str(run.devices) for _ in devices)]
        after = [*(loss for _ in losses), *tables.scores(run)]
        after += [*(cell(run) for cell in uncertainty.values()), *(tables.score_at_start(run) for _ in start)]
        after += [tables.throughput(run)[name] for name in speeds]
        after.append(run.error or run.reason or ("Pareto front" if run.pareto else tables.duration(run.seconds_left)))
        style = ' style="font-weight: bold"' if run.id == sweep.best else ""
        rows.append("".join(f"<td{style}>{cell}</td>" for cell in (*map(escape, before), bar, *map(escape, after))))
    sentences = [f"{tables.heading(sweep).plain}.", tables.savings(sweep), *ties.remarks(sweep), *sweep.notices]
    caption = escape(" ".join(filter(None, sentences)))
    return f"<table><caption>{caption}</caption>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def live_output() -> Callable[[list[SweepView]], None]:
    """Returns a function that redraws one output of the running notebook cell."""
    from IPython.display import HTML, display

    handle, shown = display(HTML(""), display_id=True), ""

    def show(sweeps: list[SweepView]) -> None:
        nonlocal shown
        if shown != (shown := "".join(map(as_html, sweeps))):
            handle.update(HTML(shown))

    return show
