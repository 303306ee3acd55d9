"""Keeps the scores of `tunefleet evaluate` with the sweep whose runs were scored."""

import time

from tunefleet_common.protocol.evaluations import EvaluatedRun, EvaluationView
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import RunView
from tunefleet_common.spec.strict import digest
from tunefleet_common.statistics.verdicts import Verdict
from tunefleet_common.store import layout
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import RunsAdded
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.views import Views

_TIES_SECONDS = 60
_UNFINISHED = "The evaluation was ended before its intervals were worked out."


def keep_scores(controller: Controller, views: Views, run_creator: RunCreator, name: str) -> None:
    """Call this before a sweep is deleted. It does nothing unless that is an evaluation that has scored a run."""
    scoring = views.named(name)
    owner = controller.definitions.sweeps[scoring.id].evaluated_sweep
    if owner is None or not any(run.state == "completed" for run in scoring.runs):
        return
    views.ties.mark(scoring, _TIES_SECONDS)
    data = controller.definitions.runs[RunKey(scoring.id, scoring.runs[0].id)].config.data.sources["eval"]
    with run_creator.lock, controller.reading() as fleet:
        if owner not in fleet.sweeps or fleet.sweeps[owner].deleted:
            return
        evaluation = EvaluationView(
            data=data.name,
            data_key=digest(data),
            at=time.time(),
            objective=scoring.objective,
            compared_metric=scoring.compared_metric,
            finding=scoring.finding,
            interval_notes=[_UNFINISHED] if scoring.intervals_pending else scoring.interval_notes,
            warnings=Verdict.shown_in(scoring).warnings,
            runs=[
                _as_evaluated(run, fleet.run(RunKey(scoring.id, run.id)).model_to_score)
                for run in scoring.ranking()
                if run.state == "completed" or run.error
            ],
        )
        definition = controller.definitions.sweeps[owner]
        earlier = [each for each in definition.evaluations if not _supersedes(evaluation, each)]
        changed = definition.model_copy(update={"evaluations": [*earlier, evaluation]})
        controller.apply([RunsAdded(owner, [])], Definitions(sweeps={owner: changed}))  # The event marks the sweep.


def _as_evaluated(run: RunView, model: str | None) -> EvaluatedRun:
    return EvaluatedRun(
        id=run.parent or 0,
        step=layout.step_of_model(model) if model else 0,
        metrics=run.metrics,
        error=run.error,
        tied=run.tied,
        difference=run.difference,
        interval=run.interval,
        mean=run.mean,
        seeds=run.seeds,
        spread=run.spread,
    )


def _supersedes(new: EvaluationView, old: EvaluationView) -> bool:
    """Whether `new` has scored all the models that `old` has scored, on the same data."""

    def scored(evaluation: EvaluationView) -> set[tuple[int, int]]:
        return {(run.id, run.step) for run in evaluation.runs if not run.error}

    return new.data_key == old.data_key and scored(new) >= scored(old)
