"""Keeps track of a run's best evaluation and, where the spec asks for that, of the model from there.

A run that loses its state keeps its best: the model is in the store, and training again arrives at the same weights.
"""

from tunefleet_common.protocol.messages import Logged, Progress
from tunefleet_common.protocol.views import badness
from tunefleet_common.spec.policies import Direction
from tunefleet_controller.scheduler.events import Command, RemoveFromStore
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import BestModel, Run


def note_evaluation(sweep: Sweep, run: Run, step: int, score: float | None) -> None:
    _, best = run.progress.best_evaluation or (0, None)
    direction = sweep.objective[sweep.metric]
    if step and score is not None and badness(score, direction) < badness(best, direction):
        run.progress.best_evaluation = (step, score)


def on_best_model(sweep: Sweep, run: Run, report: Progress) -> list[Command]:
    """Call this once the report's rows are in the run's record."""
    if report.best_model is None:
        return []
    logged = Logged(
        metrics=dict(run.progress.metrics), evaluated_step=report.step, predictions=run.progress.predictions
    )
    old, run.best = run.best, BestModel(report.step, report.best_model, logged, objective_of(sweep, run))
    return [RemoveFromStore(run.key, location) for location in sorted(old.locations - run.locations)] if old else []


def objective_of(sweep: Sweep, run: Run) -> tuple[str, Direction] | None:
    """The objective by which the fleet chooses the run's model, if it does."""
    if sweep.select != "best" or run.loads_best_model:
        return None
    return sweep.metric, sweep.objective[sweep.metric]
