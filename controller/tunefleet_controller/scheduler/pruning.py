"""Prunes unpromising runs, by successive halving, when their score stops improving, or by racing."""

import math
from functools import partial
from typing import NamedTuple

from tunefleet_common.protocol.views import badness
from tunefleet_common.spec.objectives import LOGGED_LATE
from tunefleet_common.spec.policies import Halving, Plateau, Racing, rung_step
from tunefleet_controller.scheduler import racing, rounds, seed_pruning
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.seed_pruning import shown

Place = tuple[float | None, int]
"""A configuration's score at a rung, and its id, which breaks ties."""


class _Verdict(NamedTuple):
    passes: bool
    reason: str | None = None


def note_rungs(sweep: Sweep, run: Run) -> None:
    """Records the run's score at each rung that it has reached. Called when the run has committed a state.

    A run that completes early reaches every rung with its last score.
    """
    total = run.progress.total_steps
    for rung in sweep.rungs:
        if run.state == "completed" or (total and run.step >= rung_step(rung, total)):
            score = rounds.score_at(sweep, run, rung) if sweep.has_rounds else run.score(sweep.metric)
            run.pruning.rung_scores.setdefault(rung, score)


def adopt_rungs(sweep: Sweep, run: Run) -> None:
    """Brings the run's scores in line with the rungs of a spec that was submitted again.

    The run may already be past a new rung. A run that has lost its state may also lack a new rung's score, and yet
    have a later rung's. That run earns both by training again: held at the later rung, it would block the new one.
    """
    if run.step:
        note_rungs(sweep, run)
    if sweep.has_rounds:
        return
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
    if run.configuration:  # `review` judges the score, together with those of the other seeds.
        if not record.is_exempt:
            record.unjudged_scores[step] = score
        return
    if badness(score, direction) < badness(record.best_score, direction) - sweep.prune.min_delta:
        record.best_score, record.scores_since_best = score, 0
        return
    record.scores_since_best += 1
    if record.scores_since_best >= sweep.prune.patience and run.active and not record.is_exempt:
        run.state = "pruned"
        best, tries = shown(record.best_score), record.scores_since_best
        run.reason = f"{sweep.metric} did not improve on {best} in {tries} tries"


def review(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    """Holds each run that must wait for others before it can be judged, and judges it once they have come or ended."""
    if isinstance(sweep.prune, Plateau):
        for run in {run.configuration: run for run in changed if run.configuration}.values():
            seed_pruning.review_plateau(fleet, sweep, sweep.prune, fleet.seeds_of(run))
    if isinstance(sweep.prune, Racing):
        racing.review(fleet, sweep, changed)
    if sweep.has_rounds:
        rounds.review(fleet, changed)
    else:
        _review_rungs(fleet, sweep, changed)
    _require_objectives(fleet, sweep, changed)


def _review_rungs(fleet: Fleet, sweep: Sweep, changed: list[Run]) -> None:
    if isinstance(sweep.prune, Plateau):  # Only an earlier spec can have left a run without seeds held.
        numbers = {run.key.run for run in changed if run.pruning.is_held and not run.configuration}
    else:
        numbers = {run.key.run for run in changed if run.pruning.is_held or _rung_reached(sweep, run) is not None}
        has_left_cohort = any(run.pruning.is_exempt or not run.active or fleet.is_oversized(run) for run in changed)
        if numbers or has_left_cohort:  # The held runs may have been waiting for the changed runs.
            numbers |= fleet.held[sweep.id]
    bars: dict[tuple[int, float], Place | None] = {}
    verdicts: dict[tuple[int, float], _Verdict | None] = {}
    for run in [
        fleet.runs[sweep.id][number] for number in sorted(numbers) if number in fleet.admitted.get(sweep.id, ())
    ]:
        rung, verdict = _rung_reached(sweep, run), None
        if rung is not None:
            if (cohort := (run.pruning.cohort, rung)) not in bars:
                bars[cohort] = _bar(fleet, sweep, *cohort)
            if (configuration := (run.configuration_or_number, rung)) not in verdicts:
                verdicts[configuration] = _verdict(fleet, sweep, run, rung, bars[cohort])
            verdict = verdicts[configuration]
            if verdict and verdict.passes:
                run.pruning.cleared_rung = rung
            elif verdict:
                run.state, run.reason, run.pruning.lost_rung = "pruned", verdict.reason, rung
        held = rung is not None and verdict is None
        if verdict or held != run.pruning.is_held:
            run.pruning.is_held = held
            fleet.touch(run)


def _verdict(fleet: Fleet, sweep: Sweep, run: Run, rung: float, bar: Place | None) -> _Verdict | None:
    """The verdict on the run's configuration, or None while there are runs to wait for."""
    others = [each.pruning for each in fleet.seeds_of(run) if each is not run]
    if any(record.cleared_rung >= rung for record in others):
        return _Verdict(passes=True)
    if any(record.lost_rung is not None and record.lost_rung <= rung for record in others):
        return _Verdict(False, f"by {rung:.1%} of their steps its configuration's other seeds had been pruned")
    rivals = _rivals(fleet, sweep, run, rung)
    if bar is None or any(_is_before(sweep, each, rung) for each in rivals):
        return None
    place = _place(fleet, sweep, rivals, rung)
    whose = f"the mean {sweep.metric} of its seeds" if others else f"its {sweep.metric}"
    return _Verdict(
        _order(sweep, place) <= _order(sweep, bar),
        f"at {rung:.1%} of its steps {whose} was {shown(place[0])}, "
        f"and the last {'configuration' if others else 'run'} to be kept had {shown(bar[0])}",
    )


def _rung_reached(sweep: Sweep, run: Run) -> float | None:
    """The first rung at which the run has yet to be judged."""
    if run.pruning.is_exempt:
        return None
    reached = (rung for rung in sweep.rungs if rung in run.pruning.rung_scores)
    return next((rung for rung in reached if rung > run.pruning.cleared_rung), None)


def _is_before(sweep: Sweep, run: Run, rung: float) -> bool:
    """Whether the run has yet to arrive at the rung."""
    return run.active and run.pruning.cleared_rung < rung and _rung_reached(sweep, run) != rung


def _rivals(fleet: Fleet, sweep: Sweep, run: Run, rung: float) -> list[Run]:
    """The seeds of the run's configuration that count at the rung."""
    seeds = [each for each in fleet.seeds_of(run) if each.active or each.state == "completed"]
    # A run that no host can hold is not waited for. It is judged by the same threshold if it ever arrives.
    seeds = [each for each in seeds if not (fleet.is_oversized(each) and _is_before(sweep, each, rung))]
    return [each for each in seeds if not each.pruning.is_exempt]


def _place(fleet: Fleet, sweep: Sweep, rivals: list[Run], rung: float) -> Place:
    mean = seed_pruning.mean_at_rung(sweep, fleet.seeds_of(rivals[0]), rivals, rung)
    return mean, rivals[0].configuration_or_number


def _order(sweep: Sweep, place: Place) -> tuple[float, int]:
    return badness(place[0], sweep.objective[sweep.metric]), place[1]


def _bar(fleet: Fleet, sweep: Sweep, cohort: int, rung: float) -> Place | None:
    """The place that a configuration must match to pass the rung, or None while the cohort has yet to arrive.

    The threshold is set once, so a run that is resumed later is judged by the same threshold.
    """
    assert isinstance(sweep.prune, Halving)
    if (key := f"{cohort}/{rung}") not in sweep.bars:
        members = fleet.cohorts[sweep.id, cohort].values()
        if cohort == sweep.cohort and len(members) < sweep.concurrent and sweep.trials_left and not sweep.stopped:
            return None
        configurations = []
        for member in members:
            rivals = _rivals(fleet, sweep, member, rung)
            if any(_is_before(sweep, run, rung) for run in rivals):
                return None
            configurations.append(rivals)
        places = [_place(fleet, sweep, rivals, rung) for rivals in configurations if rivals]
        places.sort(key=partial(_order, sweep))
        sweep.bars[key] = places[max(1, math.ceil(len(places) * sweep.prune.keep - 1e-9)) - 1]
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
                sweep.trials_left, sweep.misnamed_objective, sweep.rounds_are_over = 0, True, True
                fleet.touch_sweep(sweep)
                for run in [run for run in runs if run.active]:
                    run.state, run.failures.is_bad_input = "failed", True
                    run.failures.error = f"No run logs the objective '{metric}'. The runs log: {', '.join(logged)}."
                    fleet.touch(run)
                return


def _lacks(run: Run, metric: str) -> bool:
    is_evaluated = "eval_loss" in run.progress.metrics if run.trains else bool(run.progress.metrics)
    could_have = is_evaluated if metric.startswith("eval_") else bool(run.progress.means)
    return could_have and metric not in run.progress.metrics and metric not in run.progress.means
