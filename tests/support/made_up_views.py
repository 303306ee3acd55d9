"""Views of sweeps that never ran, and their reports, for tests of what is worked out from a view or shown of it."""

from collections import defaultdict

from tunefleet_common.protocol.predictions import Predictions, RowStatistics
from tunefleet_common.protocol.views import RunHistory, RunView, SweepView
from tunefleet_dashboard.report import report_page


def made_up_run(id, params, score, **more):
    scores = {"eval_loss": score}
    known = {"state": "completed", "step": 100, "total_steps": 100, "metrics": scores, "scores": scores, "curve": []}
    absent = dict.fromkeys(("baseline", "seconds_left", "worker", "reason", "error", "model"))
    quiet = {"retries": 0, "bad_input": False, "models": {}, "saving": False}
    return RunView(id=id, params=params, score=score, **known | absent | quiet | more)


def made_up_sweep(runs, **more):
    known = {"id": "id", "name": "made-up", "state": "finished", "owner": "owner", "objective": {"eval_loss": "min"}}
    sweep = SweepView(runs=runs, warnings=[], trials_left=0, **known | more)
    sweep.mark_leaders()
    return sweep


def made_up_predictions(losses, texts=None, **more):
    """Each row has two tokens. A row whose loss is None is left out."""
    statistics = RowStatistics(values=[[0, 0] if loss is None else [2 * loss, 2] for loss in losses])
    rows = range(1, len(losses) + 1)
    known = {
        "step": 100,
        "rows_key": "rows",
        "prompts": [f"prompt {row}" for row in rows],
        "references": [f"reference {row}" for row in rows],
        "statistics": {"eval_loss": statistics},
    }
    return Predictions(texts=texts, **known | more)


def write_made_up_report(path, sweep, predictions=None):
    """`predictions` is by the locations that the runs name. Returns the report's address."""
    page = report_page(sweep, defaultdict(dict), lambda _: RunHistory(), lambda *_: "", (predictions or {}).get)
    path.write_bytes(page)
    return path.as_uri()
