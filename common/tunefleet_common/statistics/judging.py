"""Finds which of a sweep's runs tie with the best, and says what the intervals leave out."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.statistics import wording
from tunefleet_common.statistics.differences import Difference, differences_to
from tunefleet_common.statistics.findings import finding
from tunefleet_common.statistics.logged_scores import about_gap, material_gap
from tunefleet_common.statistics.measurements import Measurement
from tunefleet_common.statistics.resampling import Estimate
from tunefleet_common.statistics.verdicts import Basis, Mark, Verdict
from tunefleet_common.statistics.wording import runs_named

Measure = Callable[[RunView], Measurement | None]
"""Returns None for a run whose eval rows' results were not kept, if the cause is not known."""

_OTHER_ROWS = "the eval rows are not the best run's, or not in its order"
_SPREAD_OF_OTHERS = "A configuration with one seed is assumed to vary between seeds as the others do."
_FEWER_STEPS = "Runs that have not completed are judged as they stand, and might do better with more steps."
_FEWER_PROMPTS = "Runs that have not completed are scored on only the prompts that they have answered."


@dataclass
class _Contestant:
    """A configuration: one run, or one for each seed."""

    runs: list[RunView]
    """The runs whose scores count, the best first."""
    measurements: list[Measurement | None]
    has_best_runs_prompts: bool

    @property
    def id(self) -> int:
        return self.runs[0].id

    @property
    def is_baseline(self) -> bool:
        return self.runs[0].is_baseline

    @property
    def estimates(self) -> list[Estimate]:
        return [each.estimate for each in self.measurements if each and each.estimate]

    def obstacle(self, best: Measurement) -> str | None:
        """Why this configuration has no difference to the best."""
        if best.is_users and not self.has_best_runs_prompts:  # The value may be a total, which grows with the prompts.
            return "the value of metrics.function is not of the prompts that the best run has answered"
        for each in self.measurements:
            if each is None:
                return "the results of the eval rows were not kept"
            if each.pairing and each.pairing != best.pairing:
                return _OTHER_ROWS
            if each.estimate is None or each.metric != best.metric:
                return each.problem or f"{best.metric} cannot be worked out from the rows' results"
            if each.is_users != best.is_users:
                return f"{best.metric} comes from metrics.function in only one of the two. Try `tunefleet compare`"
        return None


def judge(sweep: SweepView, measure: Measure) -> Verdict:
    verdict = Verdict(Basis.of(sweep))
    if sweep.best is None:
        return verdict
    counted = [[run for run in each.counted if run.is_scored] for each in sweep.standings() if not each.has_diverged]
    counted = sorted(filter(None, counted), key=lambda runs: runs[0].is_baseline)
    if not counted or sweep.best not in [run.id for run in counted[0]]:
        return verdict
    best = measure(best_run := sweep.run(sweep.best))
    if best is None or not (best.estimate or best.needs_resampling):
        verdict.notes = [_why_none(sweep, best)] if len(counted) > 1 else []
        return verdict
    contestants = [
        _Contestant(runs, list(map(measure, runs)), all(sweep.has_same_prompts(run, best_run) for run in runs))
        for runs in counted
    ]
    if unresampled := _unresampled(contestants):
        verdict.unresampled = [] if sweep.active else unresampled
        verdict.notes = [f"A worker resamples {sweep.metric} once the runs have ended. The intervals come after that."]
        return verdict
    _judge_contestants(sweep, contestants, best, verdict)
    return verdict


def judge_evaluation(scoring: SweepView, measure: Measure) -> Verdict:
    """For the temporary sweep of `tunefleet evaluate`. The sentences name the runs that were scored, by their own ids.

    `scoring` must have its runs in the order of those ids, by which equal scores are ranked.
    """
    by_parent = {run.parent or 0: run for run in scoring.runs}
    runs = [run.model_copy(update={"id": parent}) for parent, run in by_parent.items()]
    best = scoring.best and scoring.run(scoring.best).parent
    verdict = judge(scoring.model_copy(update={"runs": runs, "best": best}), lambda run: measure(by_parent[run.id]))
    notes = [wording.NO_ROWS if note == wording.NO_ROWS_KEPT else note for note in verdict.notes]
    has_rivals = len(scoring.standings()) > 1  # `compare` cannot use an evaluation's resamples later.
    return replace(
        verdict,
        basis=Basis.of(scoring),
        marks={by_parent[id].id: mark for id, mark in verdict.marks.items()},
        notes=[note for note in notes if has_rivals and note != wording.SCORE_ON_SAME_ROWS],
        unresampled=[by_parent[id].id for id in verdict.unresampled if has_rivals],
    )


def _unresampled(contestants: list[_Contestant]) -> list[int]:
    pairs = [pair for each in contestants for pair in zip(each.runs, each.measurements, strict=True)]
    return [run.id for run, measurement in pairs if measurement and measurement.needs_resampling]


def _why_none(sweep: SweepView, best: Measurement | None) -> str:
    if not sweep.metric.startswith("eval_"):
        return f"There are no intervals, because {sweep.metric} is not measured on eval rows."
    if best is None:
        return wording.NO_ROWS_KEPT
    reason = best.problem or f"{sweep.metric} cannot be worked out from the rows' results"
    return f"There are no intervals, because {reason}."


def _judge_contestants(sweep: SweepView, contestants: list[_Contestant], best: Measurement, verdict: Verdict) -> None:
    """`contestants` begins with the best and ends with the baselines."""
    leader, *others = contestants
    if obstacle := leader.obstacle(best):
        verdict.notes = [f"There are no intervals, because for a seed of the best configuration {obstacle}."]
        return
    rivals = [each for each in others if not each.obstacle(best)]
    differences = differences_to(
        leader.estimates,
        [each.estimates for each in rivals if not each.is_baseline],
        [each.estimates[0] for each in rivals if each.is_baseline],
    )
    verdict.compared_metric = best.metric
    for contestant, each in zip([leader, *rivals], [Difference(0.0, 0.0), *differences], strict=True):
        verdict.marks |= {run.id: Mark(each.is_tie, each.value, each.interval) for run in contestant.runs}
    if rivals:
        has_all_prompts = sweep.trains or leader.runs[0].state == "completed"
        verdict.warnings = wording.few_prompts(leader.estimates[0].prompts) if has_all_prompts else []
        verdict.notes = _caveats(sweep, [leader, *rivals], best.metric)
    verdict.notes += _left_out(others, best)
    if rivals and not sweep.active:
        by_id = {rival.id: each for rival, each in zip(rivals, differences, strict=True)}
        is_partial = any(each.id not in by_id and not each.is_baseline for each in others)
        verdict.finding = finding(sweep, best.metric, by_id, is_partial)


def _caveats(sweep: SweepView, contestants: list[_Contestant], metric: str) -> list[str]:
    runs = [run for each in contestants for run in each.runs]
    measurements = [measurement for each in contestants for measurement in each.measurements if measurement]
    measured = list(zip(runs, measurements, strict=True))
    notes = []
    if metric != sweep.metric:
        notes.append(wording.judged_per_token(sweep.metric, metric))
    furthest, measurement = max(measured, key=lambda pair: material_gap(pair[0].score, pair[1]))
    if material_gap(furthest.score, measurement):
        notes.append(about_gap(f"Run {furthest.id}", sweep.metric, furthest.score, measurement))
    elif metric == sweep.metric and not all(_is_as_logged(*pair) for pair in measured):
        notes.append(f"Differences count each eval row alike, so they are not quite those of TRL's logged {metric}.")
    if len(sweep.objective) > 1:
        notes.append(f"Ties are judged on the first objective alone, {sweep.metric}.")
    seeds = [len(each.runs) for each in contestants if not each.is_baseline]
    if sweep.trains and min(seeds) == 1:
        notes.append(wording.ONE_SEED if max(seeds) == 1 else _SPREAD_OF_OTHERS)
    if any(run.state != "completed" for run in runs):
        notes.append(_FEWER_STEPS if sweep.trains else _FEWER_PROMPTS)
    if any(run.selected_step is not None for run in runs):
        notes.append("Each run's best step was chosen on these same rows, which the intervals do not allow for.")
    return notes


def _is_as_logged(run: RunView, measurement: Measurement) -> bool:
    if measurement.is_users or measurement.estimate is None:
        return True
    return math.isclose(run.score or 0, measurement.estimate.score, rel_tol=1e-3, abs_tol=1e-5)


def _left_out(contestants: list[_Contestant], best: Measurement) -> list[str]:
    by_obstacle = defaultdict[str, list[int]](list)
    for each in contestants:
        if obstacle := each.obstacle(best):
            by_obstacle[obstacle] += [run.id for run in each.runs]
    notes = [f"No interval for {runs_named(sorted(ids))}: {obstacle}." for obstacle, ids in by_obstacle.items()]
    return [*notes, wording.SCORE_ON_SAME_ROWS] if _OTHER_ROWS in by_obstacle else notes
