"""The looks of `prune: auto`: where runs are scored, on how many eval rows, and how many runs get that far."""

import math

from tunefleet_common.spec.trainers import LOSS_PER_TOKEN

LOOKS = (1 / 32, 1 / 8, 1 / 4, 1 / 2)
"""The shares of its steps at which a run is scored, and waits to be chosen for more."""
STAGES = (*LOOKS, 1.0)
WIDTH = 8
"""How many configurations a round has. A stage with a quota of more than three times this is filled in three rounds."""

LOSSES = ("eval_loss", LOSS_PER_TOKEN)
_ROWS_FOR_A_LOSS = (16, 32, 64, 128)
_ROWS_FOR_OTHERS = (64, 128, 256, 512)
"""A row adds a loss over many tokens to a loss, but often only a 0 or a 1 to an accuracy or a reward."""

_USUAL_QUOTAS = (64, 20, 8, 3, 1)
"""For each stage, in a sweep of 64 configurations. `benchmarks.replay` shows what a change to these does."""

Quotas = dict[float, int]
"""For each stage, how many configurations reach it."""


def rows_at_looks(metric: str) -> dict[float, int]:
    """On how many eval rows each look scores the objective. The later decisions are closer, and so need more."""
    if not metric.startswith("eval_"):
        return {}
    return dict(zip(LOOKS, _ROWS_FOR_A_LOSS if metric in LOSSES else _ROWS_FOR_OTHERS, strict=True))


def partial_name(metric: str, rows: int) -> str:
    """Each number of rows has a name of its own, so that no curve joins scores of different rows."""
    return f"partial_{rows}_rows/{metric}"


def scaled_quotas(scale: float, configurations: int) -> Quotas:
    """With a scale of 1, the usual quotas. With a scale of `configurations`, all complete."""
    counts = [*(math.ceil(quota * scale) for quota in _USUAL_QUOTAS[:-1]), max(1, int(scale))]
    return {stage: min(count, configurations) for stage, count in zip(STAGES, counts, strict=True)}


def default_quotas(configurations: int) -> Quotas:
    """All get a first look. The other quotas grow with the root of the sweep's size, from a floor for small sweeps."""
    scale = max(0.5, math.sqrt(configurations / _USUAL_QUOTAS[0]))
    return scaled_quotas(scale, configurations) | {LOOKS[0]: configurations}
