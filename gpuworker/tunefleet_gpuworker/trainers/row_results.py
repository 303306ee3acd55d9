"""What an adapter reads from one eval batch, and how the batches of all the ranks add up to each row's result."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

Statistics = dict[str, list[list[float]]]
"""By the metric's logged name, each row's sums and counts."""


@dataclass
class BatchResults:
    """Everything is in the order of the batch's rows."""

    statistics: Statistics
    texts: list[str] | None = None
    indices: list[int] = field(default_factory=list)
    """Each row's place in the trainer's own eval set, which is tokenized, and may be shorter or in another order."""


@dataclass
class RowResults:
    """Everything is in the order of the run's eval rows."""

    statistics: Statistics
    texts: list[str | None] | None


def per_row(sums: torch.Tensor, counts: torch.Tensor | None = None) -> list[list[float]]:
    """The statistics of a ratio. Without `counts`, each row counts once."""
    weights = [1] * len(sums) if counts is None else counts.tolist()
    return [[float(total), float(weight)] for total, weight in zip(sums.tolist(), weights, strict=True)]


def gives(statistics: list[list[float]], value: torch.Tensor | float) -> bool:
    """Whether the rows' ratio is the batch's value, but for rounding. If not, a user's code has changed the value."""
    total, count = map(sum, zip(*statistics, strict=True))
    rounding = torch.finfo(value.dtype).eps if isinstance(value, torch.Tensor) else 0
    if not count:
        return float(value) == 0 or math.isnan(value)
    size = sum(abs(each) for each, _ in statistics) / count
    return abs(total / count - float(value)) <= max(1e-4, 2 * rounding) * size + 1e-7


def added_up(
    of_ranks: list[list[BatchResults]], row_numbers: Sequence[int], row_count: int, repeats: int
) -> RowResults:
    """Adds each batch's rows to the eval rows that they come from. `row_numbers` says which those are.

    A row is evaluated `repeats` times. Further repeats only fill the ranks' last batches, and are dropped. A metric
    that any batch lacks, or that is not finite, is left out.
    """
    batches = [batch for in_turn in itertools.zip_longest(*of_ranks) for batch in in_turn if batch]
    names = [name for name in batches[0].statistics if all(name in batch.statistics for batch in batches)]
    sums = {name: [[0.0] * len(batches[0].statistics[name][0]) for _ in range(row_count)] for name in names}
    texts: list[str | None] = [None] * row_count
    seen: Counter[int] = Counter()
    for batch in batches:
        for place, index in enumerate(batch.indices):
            seen[index] += 1
            if seen[index] > repeats:
                continue
            row = row_numbers[index]
            for name in names:
                for column, value in enumerate(batch.statistics[name][place]):
                    sums[name][row][column] += value
            if batch.texts and texts[row] is None:
                texts[row] = batch.texts[place]
    finite = {name: rows for name, rows in sums.items() if math.isfinite(sum(map(sum, rows)))}
    return RowResults(finite, texts if batches[0].texts else None)
