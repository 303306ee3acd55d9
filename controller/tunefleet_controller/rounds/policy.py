"""Chooses the configurations of the next round.

A plan gives each stage a quota of configurations, and fills the stages from the lowest up. Only its first round is
carried out. The next plan is made afresh, with what that round has shown, so a configuration can be chosen at any time.
"""

import bisect
import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence

from tunefleet_common.spec.looks import LOOKS, STAGES, WIDTH, Quotas, default_quotas, scaled_quotas
from tunefleet_controller.rounds.contenders import Contender
from tunefleet_controller.rounds.forecast import by_promise
from tunefleet_controller.rounds.limits import Limit, Move, Round

_FEWEST_BETWEEN_DRAWS = 4
_SCALE_STEP = 1.05


def next_round(contenders: Sequence[Contender], limit: Limit | None, is_auto: bool, concurrent: int) -> Round:
    """Empty if the sweep is over, or if the limit leaves no room for another configuration to complete.

    Without `is_auto`, the plan uses all of the limit that it can.
    """
    seen = [each for each in contenders if each.may_win and each.stage]
    ranked = [*by_promise(seen, contenders), *unseen(contenders)]
    if limit:
        ranked = [each for each in ranked if each.stage == 1 or limit.fits([[Move(each, each.stage, 1)]])]
    quotas = _quotas(contenders, ranked, limit, is_auto)
    plan = _plan(ranked, quotas)
    if not plan[-1] and not (plan[0] and limit is None):
        return []
    if limit and not limit.fits(plan):  # Even the smallest plan is too large, for its stops on the way.
        return [Move(plan[-1][0].contender, plan[-1][0].contender.stage, 1)]
    moves = _between_draws(ranked, quotas, plan) or next(filter(None, plan))
    width = concurrent if moves[0].end == LOOKS[0] else max(WIDTH, math.ceil(quotas[moves[0].end] / 3))
    return moves[: min(width, concurrent)]


def unseen(contenders: Sequence[Contender]) -> list[Contender]:
    """Shuffled, since a budget may cut the first looks short, and a grid's first configurations are much alike."""
    waiting = [each for each in contenders if each.may_win and not each.stage]
    return sorted(waiting, key=lambda each: (each.config is None, random.Random(each.id).random()))


def _plan(ranked: Sequence[Contender], quotas: Quotas) -> list[Round]:
    """For each stage, the moves that fill its quota. Those that are nearest to the stage go first."""
    reached, plan = {each: each.stage for each in ranked}, list[Round]()
    for stage in STAGES:
        below = sorted((each for each in ranked if reached[each] < stage), key=lambda each: -reached[each])
        lacking = max(0, quotas[stage] - (len(ranked) - len(below)))
        plan.append([Move(each, reached[each], stage) for each in below[:lacking]])
        reached |= dict.fromkeys(below[:lacking], stage)
    return plan


def _quotas(contenders: Sequence[Contender], ranked: Sequence[Contender], limit: Limit | None, is_auto: bool) -> Quotas:
    """The largest quotas that fit the limit. Configurations that are added later bring quotas of their own."""
    count = len(contenders)
    cohorts = list(map(default_quotas, Counter(each.cohort for each in contenders).values()))
    most = {stage: sum(each[stage] for each in cohorts) if is_auto else count for stage in STAGES}
    if limit is None or limit.fits(_plan(ranked, most)):
        return most
    growing = (_SCALE_STEP**power / 256 for power in itertools.count())
    fewest = 1 + sum(each.stage == 1 for each in ranked)  # Steps are of use only if another configuration completes.
    choices = [
        {stage: min(max(quota, fewest), most[stage]) for stage, quota in scaled_quotas(scale, count).items()}
        for scale in itertools.takewhile(lambda scale: scale < count, growing)
    ]
    too_large = bisect.bisect_left(choices, True, key=lambda quotas: not limit.fits(_plan(ranked, quotas)))
    return choices[max(0, too_large - 1)]


def _between_draws(ranked: Sequence[Contender], quotas: Quotas, plan: list[Round]) -> Round:
    """Second looks that are due before a search draws again, so that it learns from more than the first steps."""
    if not plan[0] or plan[0][0].contender.config is not None:
        return []
    seen = [each for each in ranked if each.stage]
    due = quotas[LOOKS[1]] * len(seen) // quotas[LOOKS[0]] - sum(each.stage >= LOOKS[1] for each in seen)
    moves = [Move(each, each.stage, LOOKS[1]) for each in seen if each.stage < LOOKS[1]]
    return moves[:due] if due >= _FEWEST_BETWEEN_DRAWS else []
