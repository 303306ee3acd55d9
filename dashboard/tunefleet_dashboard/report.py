"""Builds a sweep's report: the dashboard's page, with the data that it would fetch from the controller embedded."""

from collections.abc import Callable
from datetime import UTC, datetime

from tunefleet_common.protocol import curves
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import RunChunk, RunHistory, SweepView
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.statistics.importance import importance_of
from tunefleet_dashboard import page
from tunefleet_dashboard.answers import Answers, excerpts

# Budgets that are divided among the runs, so that the file stays small enough to send.
_POINTS_PER_METRIC = 20_000
_LOG_BYTES = 4 << 20
_SAMPLES = 2000

_RUNS_WITH_ANSWERS = 10
_BASELINES_WITH_ANSWERS = 4
_ROWS_OF_ANSWERS = 100
_LONGEST_ANSWER = 1000


def report_page(
    sweep: SweepView,
    configs: dict[int, RunConfig],
    history_of: Callable[[RunKey], RunHistory],
    log_of: Callable[[RunKey, int], str],
    predictions_at: Callable[[str], Predictions | None],
) -> bytes:
    """`log_of(run, size)` returns the last `size` bytes of the run's log."""
    count = max(1, len(sweep.runs))
    lines: dict[str, list[curves.Curve]] = {}
    chunks, runs = [], {}
    for run in sweep.runs:
        key = RunKey(sweep.id, run.id)
        history = history_of(key)
        for metric, packed in curves.pack(history.rows).items():
            lines.setdefault(metric, []).append(curves.thinned(run.id, packed, max(50, _POINTS_PER_METRIC // count)))
        chunks += [RunChunk(run=run.id, **dict(chunk)) for chunk in history.chunks]
        runs[run.id] = {
            "config": configs[run.id],
            "log": log_of(key, min(1 << 18, _LOG_BYTES // count)),
            "samples": history.samples[-max(4, _SAMPLES // count) :],
        }
    data = {
        "sweep": sweep,
        "curves": lines,
        "chunks": chunks,
        "runs": runs,
        "importance": importance_of(sweep),
        "answers": _answers(sweep, predictions_at),
        "written_at": datetime.now(UTC),
    }
    return page.report(data).encode()


def _answers(sweep: SweepView, predictions_at: Callable[[str], Predictions | None]) -> dict[int, Answers]:
    """Of the leading runs and baselines. With seeds, each configuration's best run comes before any second seed."""
    ranking = [run for run in sweep.ranking() if run.predictions]
    best_seeds = {run.configuration or run.id: run.id for run in reversed(ranking)}
    ranking.sort(key=lambda run: best_seeds[run.configuration or run.id] != run.id)
    chosen = [run for run in ranking if not run.is_baseline][:_RUNS_WITH_ANSWERS]
    chosen += [run for run in ranking if run.is_baseline][:_BASELINES_WITH_ANSWERS]
    found = {run.id: predictions_at(run.predictions or "") for run in chosen}
    leaders = {run: predictions for run, predictions in found.items() if predictions}
    return excerpts(leaders, sweep.compared_metric or sweep.metric, _ROWS_OF_ANSWERS, _LONGEST_ANSWER)
