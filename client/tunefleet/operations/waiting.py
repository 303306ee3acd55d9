"""Follows sweeps to their end: with a live table on a terminal, and with plain lines elsewhere."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.console import Group
from rich.live import Live

from tunefleet.display import notebook, tables
from tunefleet.display.terminal import notify
from tunefleet.fleet.api import Api, Unreachable
from tunefleet.fleet.connection import Connection
from tunefleet.operations.room_for_groups import RoomWatch, awaits_a_group
from tunefleet_common.errors import FleetError
from tunefleet_common.protocol.views import RunView, SweepView, WorkerView

POLL_SECONDS = 0.25
_UNREACHABLE_SECONDS = 120
"""How long a controller that has answered before may be unreachable."""
_NO_WORKER_SECONDS = 10
_QUIET_SECONDS = 3
_INTERVALS_SECONDS = 300
"""How long to wait for the intervals of sweeps that have ended."""

Show = Callable[[list[SweepView]], None]


def follow(
    connection: Connection, names: Sequence[str], timeout: float | None = None, show: Show | None = None
) -> list[SweepView]:
    """Polls the sweeps until none is active and their ties are known, and returns them.

    `show`, if given, replaces the progress display.
    """
    began = time.monotonic()
    answered_at = ended_at = None
    warned_of_no_workers = told_of_intervals = False
    active, room = list(names), RoomWatch()
    with nullcontext(show) if show else _display() as show:
        while True:
            reader = connection.reader()
            try:
                sweeps = [reader.sweep(name) for name in names]
                names, answered_at = [sweep.reference for sweep in sweeps], time.monotonic()
                is_late = answered_at - began > _NO_WORKER_SECONDS
                if not warned_of_no_workers and is_late and sweeps[0].state == "waiting":
                    warned_of_no_workers = not reader.status().workers
                    if warned_of_no_workers:
                        notify("No worker has joined this fleet. Start one with `tunefleet worker`.")
                if connection.started_fleet and any(sweep.paused for sweep in sweeps):
                    _require_a_device(reader.status().workers)
                if connection.started_fleet and awaits_a_group(sweeps):
                    room.look(sweeps, reader.status().workers)
            except Unreachable:
                if answered_at is None or time.monotonic() - answered_at > _UNREACHABLE_SECONDS:
                    raise
            else:
                show(sweeps)
                for sweep in sweeps:
                    connection.warn(sweep)
                if not (active := [sweep.name for sweep in sweeps if sweep.active]):
                    ended_at = ended_at or time.monotonic()
                    deadline = min(ended_at + _INTERVALS_SECONDS, math.inf if timeout is None else began + timeout)
                    is_pending = isinstance(reader, Api) and any(sweep.intervals_pending for sweep in sweeps)
                    if not is_pending or time.monotonic() > deadline:
                        return sweeps
                    if not told_of_intervals and time.monotonic() - ended_at > _QUIET_SECONDS:
                        told_of_intervals = True
                        notify("The runs have ended. Working out which of them tie with the best...")
                elif not isinstance(reader, Api):
                    advice = "`tunefleet up` resumes training."
                    raise FleetError(f"The fleet is down, and {active[0]} has not finished. {advice}")
            if active and timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{', '.join(active)} did not finish in {timeout} s, and is still running.")
            time.sleep(POLL_SECONDS)


def _require_a_device(workers: list[WorkerView]) -> None:
    """Raises if no worker's GPU computes. A fleet that was started for this command would otherwise wait forever."""
    if workers and all(worker.set_aside and not worker.pid for worker in workers):
        raise FleetError(f"No worker can train. {workers[0].set_aside}")


@contextmanager
def _display() -> Iterator[Show]:
    console = tables.console(stderr=True)
    if notebook.in_notebook() or not console.is_terminal:
        yield notebook.live_output() if notebook.in_notebook() else _PlainLines()
        return
    with Live(console=console, transient=True, auto_refresh=False) as live:

        def show(sweeps: list[SweepView]) -> None:
            most_rows = max(3, (console.height - 2) // len(sweeps) // 2 - 2)  # A row may wrap once.
            live.update(
                Group(*(tables.progress_table(sweep, most_rows, console.width) for sweep in sweeps)), refresh=True
            )

        yield show


def _progress(sweep: SweepView, run: RunView) -> list[str]:
    if run.total_steps:
        return [f"step {tables.steps(run)}" if sweep.trains else f"{tables.steps(run)} prompts"]
    if run.state not in ("waiting", "running"):
        return []
    return ["scoring" if tables.is_scored_at_once(sweep, run) else "starting"]


class _PlainLines:
    """Prints a line when a run has a new score or has ended, and otherwise a line a minute while it is running."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], tuple[object, float]] = {}

    def __call__(self, sweeps: list[SweepView]) -> None:
        for sweep in sweeps:
            for run in sweep.runs:
                ended = tables.state_of(run) if run.state not in ("waiting", "running") else None
                news = (run.partial_score if run.has_only_partial_score else run.score, ended)
                known, printed_at = self._last.setdefault((sweep.id, run.id), ((None, None), time.monotonic()))
                if news == known and (run.state != "running" or time.monotonic() - printed_at < 60):
                    continue
                self._last[sweep.id, run.id] = (news, time.monotonic())
                values = {"loss": run.metrics.get("loss"), sweep.metric: run.score}
                parts = _progress(sweep, run)
                parts += [f"{name} {tables.number(value)}" for name, value in values.items() if value is not None]
                parts += [f"{sweep.metric} {tables.score(run)}"] if run.has_only_partial_score else []
                parts += [f"{speed:,.0f} tokens/s"] if (speed := run.throughput.get("tokens_per_second")) else []
                parts += [ended] if ended else []
                notify(f"{sweep.name} run {run.id}{f' ({run.label})' if run.label else ''}: {', '.join(parts)}")
