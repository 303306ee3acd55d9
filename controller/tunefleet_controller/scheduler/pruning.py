"""Prunes unpromising runs, by successive halving or when their score stops improving."""

import math

from tunefleet_common.protocol.views import badness
from tunefleet_common.spec.objectives import LOGGED_LATE
from tunefleet_common.spec.policies import Halving, Plateau, rung_step
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


def _shown(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.4g}"


def note_rungs(sweep: Sweep, run: Run) -> None:
    """Records the run's score at each rung that it has reached. Called when the run has committed a state.

    A run that completes early reaches every rung with its last score.
    """
    total = run.progress.total_steps
    for rung in sweep.rungs:
        if run.state == "completed" or (total and run.step >= rung_step(rung, total)):
            run.pruning.rung_scores.setdefault(rung, run.score(sweep.metric))


def adopt_rungs(sweep: Sweep, run: Run) -> None:
    """Brings the run's scores in line with the rungs of a spec that was submitted again.

    The run may already be past a new rung. A run that has lost its state may also lack a new rung's score, and yet
    have a later rung's. That run earns both by training again: held at the later rung, it would block the new one.
    """
    if run.step:
        note_rungs(sweep, run)
    record = run.pruning
    unscored = [rung for rung in sweep.rungs if rung > record.cleared_rung and rung not in record.rung_scores]
    for rung in [rung for rung in record.rung_scores if unscored and rung > unscored[0]]:
        del record.rung_scores[rung]
    record.is_held &= _rung_reached(sweep, run) is not None


def note_score(sweep: Sweep, run: Run, step: int, score: float | None) -> None:
    """Called with each new value of the objective. A step that is trained again counts once."""
    record = run.pruning
    if not isinstance(sweep.prune, Plateau) or step <= record.scored_step:
        return
    record.scored_step, direction = step, sweep.objective[sweep.metric]
    if badness(score, direction) < badness(record.best_score, direction) - sweep.prune.min_delta:
        record.best_score, record.scores_since_best = score, 0
        return
    record.scores_since_best += 1
    if record.scores_since_best >= sweep.prune.patience and run.active and not record.is_exempt:
        run.state = "pruned"
        best, tries = _shown(record.best_score), record.scores_since_best
        run.reason = f"{sweep.metric} did not improve on {best} in {tries} tries"


def review(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Holds each run that has reached a rung, and judges the run once the rest of its cohort has arrived or ended."""
    numbers = {run.key.run for run in changed if run.pruning.is_held or _rung_reached(sweep, run) is not None}
    has_left_cohort = any(run.pruning.is_exempt or not run.active or fleet.is_oversized(run) for run in changed)
    if numbers or has_left_cohort:  # The held runs may have been waiting for the changed runs.
        numbers |= fleet.held[sweep.id]
    bars: dict[tuple[int, float], tuple[float | None, int] | None] = {}
    for run in [
        fleet.runs[sweep.id][number] for number in sorted(numbers) if number in fleet.admitted.get(sweep.id, ())
    ]:
        rung = _rung_reached(sweep, run)
        if rung is not None and (run.pruning.cohort, rung) not in bars:
            bars[run.pruning.cohort, rung] = _bar(fleet, sweep, run.pruning.cohort, rung)
        bar = None if rung is None else bars[run.pruning.cohort, rung]
        held = rung is not None and bar is None
        if rung is not None and bar is not None:
            direction = sweep.objective[sweep.metric]
            if (badness(run.pruning.rung_scores[rung], direction), run.key.run) <= (badness(bar[0], direction), bar[1]):
                run.pruning.cleared_rung = rung
            else:
                run.state = "pruned"
                run.reason = (
                    f"at {rung:.1%} of its steps its {sweep.metric} was {_shown(run.pruning.rung_scores[rung])}, "
                    f"and the last run to be kept had {_shown(bar[0])}"
                )
        if bar is not None or held != run.pruning.is_held:
            run.pruning.is_held = held
            fleet.touch(run)
    _require_objectives(fleet, sweep, changed)


def _rung_reached(sweep: Sweep, run: Run) -> float | None:
    """The first rung at which the run has yet to be judged."""
    if run.pruning.is_exempt:
        return None
    reached = (rung for rung in sweep.rungs if rung in run.pruning.rung_scores)
    return next((rung for rung in reached if rung > run.pruning.cleared_rung), None)


def _is_before(sweep: Sweep, run: Run, rung: float) -> bool:
    """Whether the run has yet to arrive at the rung."""
    return run.active and run.pruning.cleared_rung < rung and _rung_reached(sweep, run) != rung


def _bar(fleet: Fleet, sweep: Sweep, cohort: int, rung: float) -> tuple[float | None, int] | None:
    """The score and run id that a run must match to pass the rung, or None while the cohort has yet to arrive.

    The threshold is set once, so a run that is resumed later is judged by the same threshold.
    """
    assert isinstance(sweep.prune, Halving)
    if (key := f"{cohort}/{rung}") not in sweep.bars:
        members = fleet.cohorts[sweep.id, cohort].values()
        if cohort == sweep.cohort and len(members) < sweep.concurrent and sweep.trials_left and not sweep.stopped:
            return None
        rivals = [run for run in members if not run.pruning.is_exempt and (run.active or run.state == "completed")]
        # A run that no host can hold is not waited for. It is judged by this threshold if it ever arrives.
        rivals = [run for run in rivals if not (fleet.is_oversized(run) and _is_before(sweep, run, rung))]
        if any(_is_before(sweep, run, rung) for run in rivals):
            return None
        direction = sweep.objective[sweep.metric]
        scores = [(run.pruning.rung_scores.get(rung, run.score(sweep.metric)), run.key.run) for run in rivals]
        scores.sort(key=lambda pair: (badness(pair[0], direction), pair[1]))
        sweep.bars[key] = scores[max(1, math.ceil(len(scores) * sweep.prune.keep - 1e-9)) - 1]
        fleet.touch_sweep(sweep)
    return sweep.bars[key]


def _require_objectives(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Fails a sweep as soon as its runs show that no run logs an objective. Users' functions may decide that.

    Runs with the same `start` have the same functions, so one such run is evidence for all of them.
    """
    admitted = fleet.admitted.get(sweep.id, {}).values()
    for metric in sweep.objective.keys() - LOGGED_LATE if admitted else ():
        if not any(_lacks(run, metric) for run in changed):
            continue
        lacking = {run.start for run in (*changed, *admitted) if _lacks(run, metric)}
        if all(run.start in lacking for run in admitted):
            runs = fleet.runs[sweep.id].values()
            logged = sorted({name for run in runs for name in (*run.progress.metrics, *run.progress.means)})
            if metric not in logged:
                sweep.trials_left, sweep.misnamed_objective = 0, True
                fleet.touch_sweep(sweep)
                for run in [run for run in runs if run.active]:
                    run.state, run.failures.is_bad_input = "failed", True
                    run.failures.error = f"No run logs the objective '{metric}'. The runs log: {', '.join(logged)}."
                    fleet.touch(run)
                return


def _lacks(run: Run, metric: str) -> bool:
    could_have = "eval_loss" in run.progress.metrics if metric.startswith("eval_") else bool(run.progress.means)
    return could_have and metric not in run.progress.metrics and metric not in run.progress.means
