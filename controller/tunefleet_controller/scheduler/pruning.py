"""Ends the runs that are not worth their steps."""

import math

from tunefleet_common.protocol.results import badness
from tunefleet_common.spec.objectives import LOGGED_LATE
from tunefleet_common.spec.policies import Halving, Plateau, rung_step
from tunefleet_controller.scheduler.fleet import Fleet
from tunefleet_controller.scheduler.records import Run, Sweep


def _shown(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.4g}"


def note_rungs(sweep: Sweep, run: Run) -> None:
    """Called when the run has committed a state. One that has ended early comes to every rung as it stands."""
    for rung in sweep.rungs:
        if run.state == "completed" or (run.total_steps and run.step >= rung_step(rung, run.total_steps)):
            run.rungs.setdefault(rung, run.score(sweep.metric))


def note_score(sweep: Sweep, run: Run, step: int, score: float | None) -> None:
    """Called with each new value of the objective. A step that is trained again counts once."""
    if not isinstance(sweep.prune, Plateau) or step <= run.scored_step:
        return
    run.scored_step, direction = step, sweep.objective[sweep.metric]
    if badness(score, direction) < badness(run.best_score, direction) - sweep.prune.min_delta:
        run.best_score, run.scores_since_best = score, 0
        return
    run.scores_since_best += 1
    if run.scores_since_best >= sweep.prune.patience and run.active and not run.spared:
        run.state = "pruned"
        run.reason = f"{sweep.metric} did not improve on {_shown(run.best_score)} in {run.scores_since_best} tries"


def review(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Holds each run that has come to a rung, or judges it if all of its cohort that can still arrive has."""
    numbers = {run.key.run for run in changed if run.held or _rung_reached(sweep, run) is not None}
    if numbers or any(run.spared or not run.active for run in changed):  # The others may have waited for these.
        numbers |= fleet.held[sweep.id]
    bars: dict[tuple[int, float], tuple[float | None, int] | None] = {}
    for run in [
        fleet.runs[sweep.id][number] for number in sorted(numbers) if number in fleet.admitted.get(sweep.id, ())
    ]:
        rung = _rung_reached(sweep, run)
        if rung is not None and (run.cohort, rung) not in bars:
            bars[run.cohort, rung] = _bar(fleet, sweep, run.cohort, rung)
        bar = None if rung is None else bars[run.cohort, rung]
        held = rung is not None and bar is None
        if rung is not None and bar is not None:
            direction = sweep.objective[sweep.metric]
            if (badness(run.rungs[rung], direction), run.key.run) <= (badness(bar[0], direction), bar[1]):
                run.cleared = rung
            else:
                run.state = "pruned"
                run.reason = (
                    f"at {rung:.1%} of its steps its {sweep.metric} was {_shown(run.rungs[rung])}, "
                    f"and the last run to be kept had {_shown(bar[0])}"
                )
        if bar is not None or held != run.held:
            run.held = held
            fleet.touch(run)
    _require_objectives(fleet, sweep, changed)


def _rung_reached(sweep: Sweep, run: Run) -> float | None:
    return (
        None if run.spared else next((rung for rung in sweep.rungs if rung > run.cleared and rung in run.rungs), None)
    )


def _bar(fleet: Fleet, sweep: Sweep, cohort: int, rung: float) -> tuple[float | None, int] | None:
    """What a run must match to go on. It is set once, so a run that is resumed later is held to the same."""
    assert isinstance(sweep.prune, Halving)
    if (key := f"{cohort}/{rung}") not in sweep.bars:
        members = fleet.cohorts[sweep.id, cohort].values()
        if cohort == sweep.cohort and len(members) < sweep.concurrent and sweep.trials_left and not sweep.stopped:
            return None
        rivals = [run for run in members if not run.spared and (run.active or run.state == "completed")]
        if any(run.active and run.cleared < rung and _rung_reached(sweep, run) != rung for run in rivals):
            return None
        direction = sweep.objective[sweep.metric]
        scores = [(run.rungs.get(rung, run.score(sweep.metric)), run.key.run) for run in rivals]
        scores.sort(key=lambda pair: (badness(pair[0], direction), pair[1]))
        sweep.bars[key] = scores[max(1, math.ceil(len(scores) * sweep.prune.keep - 1e-9)) - 1]
        fleet.touch_sweep(sweep)
    return sweep.bars[key]


def _require_objectives(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Fails a sweep as soon as its runs show that none logs an objective, which users' functions may decide.

    Runs with the same start have the same functions, so one of them shows it for all.
    """
    admitted = fleet.admitted.get(sweep.id, {}).values()
    for metric in sweep.objective.keys() - LOGGED_LATE if admitted else ():
        if not any(_lacks(run, metric) for run in changed):
            continue
        lacking = {run.start for run in (*changed, *admitted) if _lacks(run, metric)}
        if all(run.start in lacking for run in admitted):
            runs = fleet.runs[sweep.id].values()
            logged = sorted({name for run in runs for name in (*run.metrics, *run.means)})
            if metric not in logged:
                sweep.trials_left, sweep.misnamed_objective = 0, True
                fleet.touch_sweep(sweep)
                for run in [run for run in runs if run.active]:
                    run.state, run.bad_input = "failed", True
                    run.error = f"No run logs the objective '{metric}'. The runs log: {', '.join(logged)}."
                    fleet.touch(run)
                return


def _lacks(run: Run, metric: str) -> bool:
    could_have = "eval_loss" in run.metrics if metric.startswith("eval_") else bool(run.means)
    return could_have and metric not in run.metrics and metric not in run.means
