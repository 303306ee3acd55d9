"""Renders sweeps and the fleet as terminal tables. Users' text goes in as `Text`, so it is never read as markup."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tunefleet.display import ties
from tunefleet.display.terminal import notify
from tunefleet_common.protocol.housekeeping import ListedSweep
from tunefleet_common.protocol.views import FleetView, RunView, SweepBrief, SweepView, WorkerView
from tunefleet_common.system.capacity import shown

THROUGHPUT = ["tok/s", "TFLOP/s", "memory"]
_BLOCKS = "▁▂▃▄▅▆▇█"
_STYLES = {
    "running": "cyan",
    "completed": "green",
    "failed": "red",
    "diverged": "red",
    "pruned": "yellow",
    "stopped": "yellow",
}


def console(stderr: bool = False) -> Console:
    """Returns a console. If the output is not a terminal, rows never wrap, so each row stays one line of a log."""
    result = Console(stderr=stderr, highlight=False)
    if not result.is_terminal:
        result.width = 1000
    return result


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e5 else f"{value:.3g}"


def score(run: RunView) -> str:
    """The first objective. A score on only a part of the eval rows is marked."""
    if not run.has_only_partial_score:
        return number(run.score)
    is_earlier = run.partial_step != run.step and run.state not in ("waiting", "running")
    return f"~{number(run.partial_score)} ({run.partial_rows} rows{f', step {run.partial_step}' * is_earlier})"


def scores(run: RunView) -> list[str]:
    return [score(run), *map(number, list(run.scores.values())[1:])]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def sparkline(values: Sequence[float], width: int = 12) -> str:
    if len(values) > width:
        values = [values[index * (len(values) - 1) // (width - 1)] for index in range(width)]
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_BLOCKS[round((value - low) / ((high - low) or 1) * (len(_BLOCKS) - 1))] for value in values)


def steps(run: RunView) -> str:
    if not run.total_steps:
        return "-"
    selected = "" if run.selected_step in (None, run.step) else f" (best {run.selected_step})"
    return f"{run.step}/{run.total_steps}{selected}"


def steps_heading(sweep: SweepView) -> str:
    return "step" if sweep.trains else "prompts"


def start_column(sweep: SweepView) -> list[str]:
    """The heading of the column with each run's score before training, if the sweep trains."""
    return ["at step 0"] if sweep.trains else []


def score_at_start(run: RunView) -> str:
    return number(None if run.is_baseline else run.baseline)


def is_scored_at_once(sweep: SweepView, run: RunView) -> bool:
    """Whether the run has no progress to show. With `trainer: none`, a baseline counts its prompts as any run does."""
    return run.is_baseline and sweep.trains


def uncertainty_columns(sweep: SweepView) -> dict[str, Callable[[RunView], str]]:
    """By heading, the columns for seeds and ties that have something to show."""
    columns: dict[str, Callable[[RunView], str]] = {}
    if any(run.configuration is not None for run in sweep.runs):
        columns |= {"mean": lambda run: number(run.mean), "spread": lambda run: number(run.spread)}
    if ties.has_intervals(sweep):
        columns |= {"tied": ties.tied_cell, "vs best": partial(ties.difference_cell, sweep.run(sweep.best or 0))}
    return columns


def describe(run: RunView) -> str:
    kind = "clone" if run.start == "fresh" else f"{run.start} clone"
    return f"{run.label} ({kind} of {run.parent})".strip() if run.parent else run.label


def devices_column(sweep: SweepView) -> list[str]:
    """The heading of the column that counts each run's devices, if there are groups that the labels do not show."""
    return ["devices"] if any(run.devices > 1 and "devices_per_run" not in run.params for run in sweep.runs) else []


def savings(sweep: SweepView) -> str | None:
    if not sweep.steps_saved:
        return None
    total = sum(run.total_steps or 0 for run in sweep.runs)
    unit = "steps" if sweep.trains else "prompts"
    return f"Ending runs early saved {sweep.steps_saved:,} of {total:,} {unit} ({sweep.steps_saved / total:.0%})."


def throughput(run: RunView) -> dict[str, str]:
    """Formats the throughput of the run's latest chunk, keyed by column heading."""
    if not run.throughput:
        return dict.fromkeys(THROUGHPUT, "")
    speed, tflops, memory = (
        run.throughput[name] or 0 for name in ("tokens_per_second", "tflops_per_second", "peak_memory")
    )
    return dict(zip(THROUGHPUT, (f"{speed:,.0f}", f"{tflops:.3g}", shown(memory)), strict=True))


def _throughput_columns(sweep: SweepView, width: int) -> list[str]:
    """Returns the throughput columns that fit beside the other columns in a terminal of this width."""
    if not sweep.trains:
        return []
    return THROUGHPUT[: 1 if width < 110 else None]


def plain_table(*columns: str | Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def fixed(header: str, right: bool = True) -> Column:
    return Column(Text(header), justify="right" if right else "left", no_wrap=True)


def state_of(run: RunView) -> str:
    return "set aside" if run.is_set_aside else run.state


def _state(run: RunView) -> Text:
    return Text(state_of(run), style=_STYLES.get(run.state, "dim"))


def heading(sweep: SweepView) -> Text:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(map(state_of, sweep.runs)).items())
    to_come = f", {sweep.trials_left} to be drawn" if sweep.trials_left else ""
    state = f"waiting for {', '.join(sweep.waits_for)}" if sweep.waits_for and sweep.state == "waiting" else sweep.state
    title = Text.assemble((sweep.name, "bold"), f": {'paused' if sweep.paused else state} ({counts}{to_come})")
    if sweep.deadline and sweep.active:
        title.append(f", {duration(max(0, sweep.deadline - time.time()))} of its budget left")
    return title


def progress_table(sweep: SweepView, most_rows: int, width: int) -> RenderableType:
    """Builds a sweep's live table. If not all runs fit, running runs are chosen first, and then the best-ranked."""
    listed = sorted(sweep.ranking(), key=lambda run: run.state != "running")[:most_rows]
    devices, losses, speeds = devices_column(sweep), ["loss"] * sweep.trains, _throughput_columns(sweep, width)
    table = plain_table(
        fixed("run"),
        Column("configuration", overflow="fold"),
        fixed("state", right=False),
        *map(fixed, devices),
        Column("progress", width=8),
        fixed(steps_heading(sweep)),
        *(fixed(name, right=False) for name in losses),
        fixed(sweep.metric if sweep.metric != "loss" else "chunk loss"),
        *map(fixed, [*speeds, "left"]),
    )
    for run in sorted(listed, key=lambda run: run.id):
        bar = ProgressBar(total=run.total_steps or 1, completed=run.step, complete_style="cyan")
        table.add_row(
            str(run.id),
            Text(describe(run)),
            _state(run),
            *(str(run.devices) for _ in devices),
            "" if is_scored_at_once(sweep, run) else bar,
            steps(run),
            *(f"{number(run.metrics.get('loss'))} {sparkline(run.curve, 8)}" for _ in losses),
            Text(score(run), style="bold" if run.id == sweep.best else ""),
            *map(throughput(run).get, speeds),
            duration(run.seconds_left),
        )
    title = heading(sweep)
    if (seconds := sweep.seconds_left) is not None:
        title.append(f", about {duration(seconds)} left")
    hidden = len(sweep.runs) - len(listed)
    more = [Text(f"and {hidden} more", style="dim")] if hidden else []
    return Group(title, table, *more, *map(Text, sweep.notices))


def _parent(run: RunView) -> str | None:
    return f"run {run.starts_from.run} of {run.starts_from.sweep}" if run.starts_from else None


def _grouped(sweep: SweepView, remark: Callable[[RunView], str | None]) -> list[tuple[str, str]]:
    """Groups the runs by their remark. Returns each remark with a label for its runs, such as "Runs 1, 2"."""
    groups: dict[str, list[str]] = {}
    for run in sweep.runs:
        if text := remark(run):
            groups.setdefault(text, []).append(str(run.id))
    return [(text, f"Run{'s' * (len(ids) > 1)} {', '.join(ids)}") for text, ids in groups.items()]


def print_ranking(sweep: SweepView) -> None:
    fronts, devices = ["Pareto"] * (len(sweep.objective) > 1), devices_column(sweep)
    uncertainty, left = uncertainty_columns(sweep), ["left"] * sweep.active
    width = console().width
    speeds = [] if uncertainty and width < 100 + 12 * len(uncertainty) else _throughput_columns(sweep, width)
    start = start_column(sweep)
    table = plain_table(
        fixed("rank"),
        fixed("run"),
        Column("configuration", overflow="fold"),
        fixed("state", right=False),
        *map(fixed, [*devices, steps_heading(sweep), *sweep.objective, *uncertainty, *fronts, *start, *speeds, *left]),
    )
    for rank, run in enumerate(sweep.ranking(), 1):
        values = [
            *(str(run.devices) for _ in devices),
            steps(run),
            *scores(run),
            *(cell(run) for cell in uncertainty.values()),
            *("*" * run.pareto for _ in fronts),
            *(score_at_start(run) for _ in start),
            *(throughput(run)[name] for name in speeds),
            *(duration(run.seconds_left) for _ in left),
        ]
        style = "bold" if run.id == sweep.best else ""
        table.add_row(str(rank), str(run.id), Text(describe(run)), _state(run), *values, style=style)
    console().print(heading(sweep), table)
    for run in sweep.runs:
        if run.reason:
            print(f"Run {run.id} {'diverged' if run.state == 'diverged' else f'was {state_of(run)}'}: {run.reason}.")
    for parent, runs in _grouped(sweep, _parent):
        print(f"{runs} started from {parent}.")
    for _, runs in _grouped(sweep, lambda run: "freed" if run.is_freed else None):
        print(f"{runs}: `tunefleet gc` has freed the checkpoints and models.")
    if saved := savings(sweep):
        print(saved)
    for error, runs in _grouped(sweep, lambda run: run.error):
        print(f"{runs} failed: {error}")
    sys.stdout.flush()  # In a log of both streams, the remarks follow the table.
    for remark in ties.remarks(sweep):
        notify(remark)
    for notice in sweep.notices:
        print(notice)
    if sweep.best and (model := sweep.run(sweep.best).model):
        print(f"Best model (run {sweep.best}): {model}")


def device_of(worker: WorkerView) -> str:
    return worker.device if worker.slots == 1 else f"{worker.device}, 1 of {worker.slots} slots"


def state_or_failures(sweep: SweepBrief | ListedSweep) -> str:
    """A sweep's state for a list, where "finished" alone would hide that runs have failed."""
    if sweep.state != "finished" or not sweep.failed_runs:
        return sweep.state
    return "failed" if sweep.failed_runs == sweep.runs else f"{sweep.failed_runs} failed"


def fleet_tables(fleet: FleetView) -> RenderableType:
    workers = plain_table("worker", "device", "pid", "training")
    sweeps = plain_table("sweep", "state", "owner", "priority", "waits behind")
    for worker in fleet.workers:
        workers.add_row(Text(worker.name), Text(device_of(worker)), str(worker.pid or "-"), Text(worker.activity))
    for sweep in fleet.sweeps:
        rivals = ", ".join(rival.name for rival in sweep.waits_behind)
        state, owner = state_or_failures(sweep), sweep.owner or "-"
        sweeps.add_row(Text(sweep.name), state, Text(owner), sweep.priority, Text(rivals))
    return Group(workers if fleet.workers else "No workers.", "", sweeps if fleet.sweeps else "No sweeps.")
