"""What users are told about the rounds: why a run was set aside, and why a budget is too small."""

import bisect
from collections.abc import Sequence
from datetime import timedelta

from tunefleet_common.spec.looks import LOOKS
from tunefleet_controller.rounds.contenders import Contender
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.seed_pruning import shown

_GO_ON = "Submit the spec again with a larger budget to go on."
_NO_RUN_FITS = "Not even one run fits the budget"
OUT_OF_TIME = f"The budget's time ran out before any run had completed. {_GO_ON}"


def too_few_steps(left: int, needed: int) -> str:
    return f"{_NO_RUN_FITS}: completing one takes {needed:,} more steps, and {max(0, left):,} are left. {_GO_ON}"


def too_little_time(left: float, needed: float) -> str:
    takes, has = (timedelta(seconds=round(seconds)) for seconds in (needed, left))
    return (
        f"{_NO_RUN_FITS} at the speed so far: completing one takes about {takes}, and {has} is left. One run is "
        "trained for as long as the budget lasts. Submit the spec again with a larger budget, or with fewer steps."
    )


def about_unlike_rows(contenders: Sequence[Contender]) -> list[str]:
    for look in LOOKS:
        if len({each.rows[look] for each in contenders if look in each.rows and each.stage < 1}) > 1:
            return [
                "At the same look, some runs were scored on a part of their eval rows and others on all, so the wrong "
                "runs may have been set aside. Give all runs the same eval rows and the same packing."
            ]
    return []


def for_setting_aside(
    sweep: Sweep, contenders: Sequence[Contender], losers: Sequence[Contender], is_last: bool
) -> dict[Contender, str]:
    costs = {look: sorted(each.costs[look] for each in contenders if look in each.costs) for look in LOOKS}
    return {each: _reason(sweep, each, costs.get(each.stage, []), is_last) for each in losers}


def _reason(sweep: Sweep, loser: Contender, costs: list[float], is_last: bool) -> str:
    if loser.has_diverged:
        return "another seed of its configuration has diverged"
    if not costs:
        return "the budget had no room for a first look at it"
    look, rows = loser.stage, loser.rows[loser.stage]
    whose = f"the mean {sweep.metric} of its seeds" if len(loser.seeds) > 1 else f"its {sweep.metric}"
    place = bisect.bisect_left(costs, loser.costs[look]) + 1
    why = "the budget had no room to complete it" if sweep.budget and is_last else "other runs were more likely to win"
    return (
        f"at {look:.1%} of its steps {whose}{f' on {rows} eval rows' if rows else ''} was {shown(loser.scores[look])}, "
        f"in place {place} of {len(costs)}, and {why}"
    )
