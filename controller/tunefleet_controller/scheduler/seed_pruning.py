"""Judges the seeds of a configuration together, by their mean. `pruning.py` calls on this for runs that have seeds.

The seeds wait for each other before each verdict, so no verdict depends on timing. A seed that comes late, because it
was stopped or added in between, gets the verdict that the others got.
"""

from tunefleet_common.protocol.ranking import badness, mean_of
from tunefleet_common.spec.policies import Plateau
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run, SharedPlateau


def shown(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.4g}"


def _has_diverged(run: Run) -> bool:
    """Such a seed counts as a score that is not finite. The mean of the others would flatter the configuration."""
    return run.state == "diverged" and not run.pruning.is_exempt


def mean_at_rung(sweep: Sweep, seeds: list[Run], arrived: list[Run], rung: float) -> float | None:
    if any(map(_has_diverged, seeds)):
        return None
    return mean_of([run.pruning.rung_scores.get(rung, run.score(sweep.metric)) for run in arrived])


def review_plateau(fleet: Fleet, sweep: Sweep, policy: Plateau, seeds: list[Run]) -> None:
    """Judges each evaluation that all the seeds have made, and holds the seeds that are ahead of the others."""
    before = list(map(_as_it_stands, seeds))
    judged = [run for run in seeds if not run.pruning.is_exempt and run.state != "deleted"]
    plateau = max((run.pruning.shared_plateau for run in seeds), key=lambda each: each.step)
    _share(plateau, judged)
    while not plateau.is_reached and _all_have_scored(fleet, judged):
        plateau = _after_next_scores(plateau, judged, policy, sweep.objective[sweep.metric])
        _share(plateau, judged)
    for run in judged:
        if run.active and plateau.is_reached and run.pruning.scored_step >= plateau.step:
            run.state = "pruned"
            best, tries = shown(plateau.best_mean), plateau.means_since_best
            run.reason = f"the mean {sweep.metric} of its seeds did not improve on {best} in {tries} tries"
    for run, was in zip(seeds, before, strict=True):
        run.pruning.is_held = run.active and not run.pruning.is_exempt and bool(run.pruning.unjudged_scores)
        if _as_it_stands(run) != was:
            fleet.touch(run)


def _as_it_stands(run: Run) -> object:
    return run.state, run.pruning.is_held, run.pruning.shared_plateau, len(run.pruning.unjudged_scores)


def _share(plateau: SharedPlateau, seeds: list[Run]) -> None:
    for record in [run.pruning for run in seeds]:
        record.shared_plateau = plateau
        record.unjudged_scores = {step: score for step, score in record.unjudged_scores.items() if step > plateau.step}


def _all_have_scored(fleet: Fleet, seeds: list[Run]) -> bool:
    """A seed that no host can hold is not waited for."""
    active = [run for run in seeds if run.active and (run.pruning.unjudged_scores or not fleet.is_oversized(run))]
    return bool(active) and all(run.pruning.unjudged_scores for run in active)


def _after_next_scores(plateau: SharedPlateau, seeds: list[Run], policy: Plateau, direction: str) -> SharedPlateau:
    """The seeds' scores are of one step, unless the cadence of evaluations is in seconds."""
    firsts = [min(run.pruning.unjudged_scores.items()) for run in seeds if run.pruning.unjudged_scores]
    lost = [None for run in seeds if _has_diverged(run) and not run.pruning.unjudged_scores]
    step, mean = max(step for step, _ in firsts), mean_of([*(score for _, score in firsts), *lost])
    if badness(mean, direction) < badness(plateau.best_mean, direction) - policy.min_delta:
        return SharedPlateau(step, mean)
    tries = plateau.means_since_best + 1
    return SharedPlateau(step, plateau.best_mean, tries, is_reached=tries >= policy.patience)
