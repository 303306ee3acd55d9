"""Tells whether one run has clearly lost to another, on the eval prompts that both have answered so far.

A worker deals the prompts into groups, and scores them once without each group. This jackknife gives a standard error
for any metric, a user's too, from a few numbers that fit into a report.
"""

import math
import statistics

from scipy import special

from tunefleet_common.protocol.messages import Look
from tunefleet_common.protocol.ranking import badness

GROUPS = 20
_WRONGLY_DROPPED = 0.025
"""The most that may be the chance of dropping a given run that is as good as any, over all its looks and rivals."""


def deficit(look: Look, rival: Look, direction: str, comparisons: int) -> tuple[float, float] | None:
    """How far `look` is behind `rival`, and the margin. None unless it is behind by more than the margin.

    `comparisons` is how many such questions may be asked about the run in all.
    """
    if look.rows != rival.rows:
        return None
    behind = badness(look.score, direction) - badness(rival.score, direction)
    differences = [own - other for own, other in zip(look.without_group, rival.without_group, strict=True)]
    error = math.sqrt((GROUPS - 1) * statistics.pvariance(differences))
    margin = -float(special.stdtrit(GROUPS - 1, _WRONGLY_DROPPED / comparisons)) * error
    return (behind, margin) if behind > margin else None
