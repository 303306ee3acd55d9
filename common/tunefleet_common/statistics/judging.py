"""Finds which of a sweep's runs tie with the best, and puts the finding into words."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tunefleet_common.protocol.views import RunView, SweepView, badness
from tunefleet_common.statistics import wording
from tunefleet_common.statistics.differences import Difference, differences_to
from tunefleet_common.statistics.measurements import Measurement
from tunefleet_common.statistics.resampling import Estimate
from tunefleet_common.statistics.verdicts import Basis, Mark, Verdict
from tunefleet_common.statistics.wording import capitalized, give_or_take, runs_named

Measure = Callable[[RunView], Measurement | None]
"""Returns None for a run whose eval rows' results were not kept."""


@dataclass
class _Contestant:
    """A configuration: one run, or one for each seed."""

    runs: list[RunView]
    """The runs whose scores count, the best first."""
    measurements: list[Measurement | None]

    @property
    def id(self) -> int:
        return self.runs[0].id

    @property
    def estimates(self) -> list[Estimate]:
        return [each.estimate for each in self.measurements if each and each.estimate]

    def obstacle(self, best: Measurement) -> str | None:
        """Why this configuration has no difference to the best."""
        for each in self.measurements:
            if each is None:
                return "the results of the eval rows were not kept"
            if each.pairing != best.pairing:
                return "the eval rows are not the best run's, or not in its order. Try `tunefleet compare`"
            if each.estimate is None or each.metric != best.metric:
                return each.problem or f"{best.metric} cannot be worked out from the rows' results"
        return None


def judge(sweep: SweepView, measure: Measure) -> Verdict:
    verdict = Verdict(Basis.of(sweep))
    if sweep.best is None:
        return verdict
    counted = [[run for run in each.counted if run.may_win] for each in sweep.standings() if not each.has_diverged]
    counted = [runs for runs in counted if runs]
    if not counted or sweep.best not in [run.id for run in counted[0]]:
        return verdict
    best = measure(sweep.run(sweep.best))
    if best is None or not (best.estimate or best.needs_resampling):
        verdict.notes = [_why_none(sweep, best)] if len(counted) > 1 else []
        return verdict
    contestants = [_Contestant(runs, list(map(measure, runs))) for runs in counted]
    if unresampled := _unresampled(contestants):
        verdict.unresampled = [] if sweep.active else unresampled
        verdict.notes = [f"A worker resamples {sweep.metric} once the runs have ended. The intervals come after that."]
        return verdict
    _judge_contestants(sweep, contestants, best, verdict)
    return verdict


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
    leader, *others = contestants
    if obstacle := leader.obstacle(best):
        verdict.notes = [f"There are no intervals, because for a seed of the best configuration {obstacle}."]
        return
    rivals = [each for each in others if not each.obstacle(best)]
    differences = differences_to(leader.estimates, [each.estimates for each in rivals])
    verdict.compared_metric = best.metric
    for contestant, each in zip([leader, *rivals], [Difference(0.0, 0.0), *differences], strict=True):
        verdict.marks |= {run.id: Mark(each.is_tie, each.value, each.interval) for run in contestant.runs}
    if rivals:
        verdict.warnings = wording.few_prompts(leader.estimates[0].prompts)
        verdict.notes = _caveats(sweep, [leader, *rivals], best.metric)
    verdict.notes += _left_out(others, best)
    if rivals and not sweep.active:
        by_id = {rival.id: each for rival, each in zip(rivals, differences, strict=True)}
        verdict.finding = _finding(sweep, best.metric, by_id, is_partial=len(rivals) < len(others))


def _caveats(sweep: SweepView, contestants: list[_Contestant], metric: str) -> list[str]:
    runs = [run for each in contestants for run in each.runs]
    scores = [estimate.score for each in contestants for estimate in each.estimates]
    notes = []
    if metric != sweep.metric:
        notes.append(wording.judged_per_token(sweep.metric, metric))
    elif not all(
        math.isclose(run.score or 0, s, rel_tol=1e-3, abs_tol=1e-5) for run, s in zip(runs, scores, strict=True)
    ):
        notes.append(f"Differences count each eval row alike, so they are not quite those of TRL's logged {metric}.")
    if len(sweep.objective) > 1:
        notes.append(f"Ties are judged on the first objective alone, {sweep.metric}.")
    if len(runs) == len(contestants):
        notes.append(wording.ONE_SEED)
    elif any(len(each.runs) == 1 for each in contestants):
        notes.append("A configuration with one seed is assumed to vary between seeds as the others do.")
    if any(run.state != "completed" for run in runs):
        notes.append("Runs that have not completed are judged as they stand, and might do better with more steps.")
    if any(run.selected_step is not None for run in runs):
        notes.append("Each run's best step was chosen on these same rows, which the intervals do not allow for.")
    return notes


def _left_out(contestants: list[_Contestant], best: Measurement) -> list[str]:
    by_obstacle = defaultdict[str, list[int]](list)
    for each in contestants:
        if obstacle := each.obstacle(best):
            by_obstacle[obstacle] += [run.id for run in each.runs]
    return [f"No interval for {runs_named(sorted(ids))}: {obstacle}." for obstacle, ids in by_obstacle.items()]


def _finding(sweep: SweepView, metric: str, differences: dict[int, Difference], is_partial: bool) -> str:
    """`differences` has each other configuration under the id of its best run."""
    assert sweep.best is not None
    leads = {id: badness(each.value, sweep.objective[sweep.metric]) for id, each in differences.items()}
    closest_first = sorted(leads, key=leads.__getitem__)
    ahead = [id for id in closest_first if leads[id] < 0 and not differences[id].is_tie]
    tied = [id for id in closest_first if differences[id].is_tie]
    rival = (ahead or tied or closest_first)[0]
    amount = give_or_take(differences[rival].value, differences[rival].margin, metric)

    def named(*ids: int) -> str:
        has_seeds = sweep.run(ids[0]).configuration is not None
        return f"the configuration{'s' * (len(ids) > 1)} of {runs_named(ids)}" if has_seeds else runs_named(ids)

    best = named(sweep.best)
    if ahead:
        sentence = f"{best} ranks first, but {named(rival)} is better by {amount}."
    elif tied:
        gap = wording.lead(leads[rival], differences[rival].margin, metric, f"run {rival}" if len(tied) > 1 else None)
        sentence = f"{best} ranks first, but the data cannot tell it from {named(*tied)}: {gap}."
    else:
        sentence = f"{best} wins: it beats the next best, {named(rival)}, by {amount}."
    return f"Of the runs that have intervals, {sentence}" if is_partial else capitalized(sentence)
