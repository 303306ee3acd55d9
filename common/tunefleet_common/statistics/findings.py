"""Puts a sweep's result into words: which run won, by how much, and whether it beats the baselines."""

from tunefleet_common.protocol.views import SweepView, badness
from tunefleet_common.statistics.differences import Difference
from tunefleet_common.statistics.wording import capitalized, give_or_take, lead, runs_named


def finding(sweep: SweepView, metric: str, differences: dict[int, Difference], is_partial: bool) -> str:
    """`differences` has each baseline, and each other configuration under the id of its best run.

    `is_partial` says that some configurations have no difference.
    """
    assert sweep.best is not None
    closest_first = sorted(differences.items(), key=lambda item: _lead_over(sweep, item[1]))
    rivals = {id: difference for id, difference in closest_first if not sweep.run(id).is_baseline}
    sentences = []
    if rivals:
        sentence = _against_rivals(sweep, metric, rivals)
        sentences.append(f"Of the runs that have intervals, {sentence}" if is_partial else sentence)
    strongest: dict[str, int] = {}  # A sweep over several models has each kind of baseline several times.
    for id in [id for id, _ in closest_first if id not in rivals]:
        strongest.setdefault(sweep.run(id).params["baseline"], id)
    for kind, id in strongest.items():
        baseline = "the untuned model" if kind == "untuned" else f"{kind} prompting"
        best = "it" if sentences else _named(sweep, sweep.best)
        sentences.append(_against_baseline(sweep, metric, best, f"{baseline} (run {id})", differences[id]))
    return " ".join(map(capitalized, sentences))


def _lead_over(sweep: SweepView, difference: Difference) -> float:
    """Above 0 if the best run is ahead."""
    return badness(difference.value, sweep.objective[sweep.metric])


def _named(sweep: SweepView, *ids: int) -> str:
    has_seeds = sweep.run(ids[0]).configuration is not None
    return f"the configuration{'s' * (len(ids) > 1)} of {runs_named(ids)}" if has_seeds else runs_named(ids)


def _against_rivals(sweep: SweepView, metric: str, closest_first: dict[int, Difference]) -> str:
    assert sweep.best is not None
    ahead = [id for id, each in closest_first.items() if _lead_over(sweep, each) < 0 and not each.is_tie]
    tied = [id for id, each in closest_first.items() if each.is_tie]
    rival = next(iter(ahead or tied or closest_first))
    best, difference = _named(sweep, sweep.best), closest_first[rival]
    amount = give_or_take(difference.value, difference.margin, metric)
    if ahead:
        return f"{best} ranks first, but {_named(sweep, rival)} is better by {amount}."
    if tied:
        gap = lead(_lead_over(sweep, difference), difference.margin, metric, f"run {rival}" if len(tied) > 1 else None)
        return f"{best} ranks first, but the data cannot tell it from {_named(sweep, *tied)}: {gap}."
    if sweep.trains and (other := sweep.run(rival)).state != "completed" and other.step != other.total_steps:
        stands = f"{_named(sweep, rival)} as it stands at step {other.step} of {other.total_steps}"
        return f"{best} ranks first: it is ahead of {stands}, by {amount}."
    return f"{best} wins: it beats the next best, {_named(sweep, rival)}, by {amount}."


def _against_baseline(sweep: SweepView, metric: str, best: str, baseline: str, difference: Difference) -> str:
    ahead_by = _lead_over(sweep, difference)
    if difference.is_tie:
        return f"the data cannot tell {best} from {baseline}: {lead(ahead_by, difference.margin, metric)}."
    amount = give_or_take(difference.value, difference.margin, metric)
    return f"{best} is {'better' if ahead_by > 0 else 'worse'} than {baseline} by {amount}."
