"""Lines up the eval rows of two evaluations, and measures the two on the rows that they share."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy

from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_common.statistics.resampling import Estimate, Prompts, estimate_of


@dataclass(frozen=True)
class RowPair:
    row: int
    """The row's position among the first run's eval rows, from 1."""
    prompt: str
    reference: str | None
    first: float | None
    """The row's own score in the first run. None for a metric that scores only all rows together."""
    second: float | None
    first_text: str | None
    second_text: str | None


class PairedRows:
    def __init__(self, first: Predictions, second: Predictions, only_answered: bool = False) -> None:
        """`only_answered` leaves out the rows for which either run has no text."""
        self._sides = (first, second)
        self._rows = _matched(first, second)
        if only_answered:
            both = [pair for pair in zip(*self._rows, strict=True) if all(map(_has_text, self._sides, pair))]
            self._rows = [row for row, _ in both], [row for _, row in both]
        self.count = len(self._rows[0])
        self._prompts = Prompts([first.prompts[row] for row in self._rows[0]])

    @property
    def is_whole(self) -> bool:
        """Whether the two evaluations share all their rows."""
        return all(len(side.prompts) == self.count for side in self._sides)

    def estimates(self, metric: str) -> tuple[Estimate, Estimate] | None:
        """None if either run lacks the metric on the shared rows."""
        first, second = (self._estimate(side, rows, metric) for side, rows in zip(self._sides, self._rows, strict=True))
        return (first, second) if first and second else None

    def _estimate(self, side: Predictions, rows: list[int], metric: str) -> Estimate | None:
        if statistics := side.statistics.get(metric):
            by_halves = any(metric not in each.statistics for each in self._sides)
            values = numpy.array(statistics.values, dtype=float)[rows]
            return self._prompts.estimate(statistics.formula, values, by_halves)
        # Stored resamples hold only for the rows, and the order, in which they were drawn.
        is_as_drawn = rows == list(range(len(side.prompts)))
        if is_as_drawn and numpy.array_equal(Prompts(side.prompts).of_row, self._prompts.of_row):
            return estimate_of(side, metric, self._prompts)
        return None

    def most_different(self, metric: str, count: int) -> list[RowPair]:
        """By the rows' own scores, or without such scores by the words of their texts. Each prompt comes once."""
        first, second = self._sides
        scores = [_row_scores(side, metric) for side in self._sides]
        pairs = [
            RowPair(
                row=row + 1,
                prompt=first.prompts[row],
                reference=first.references[row],
                first=scores[0][row],
                second=scores[1][other],
                first_text=first.texts[row] if first.texts else None,
                second_text=second.texts[other] if second.texts else None,
            )
            for row, other in zip(*self._rows, strict=True)
        ]
        gap = _score_gap if all(metric in side.statistics for side in self._sides) else _text_gap
        by_prompt: dict[str | int, RowPair] = {}
        for pair in sorted(filter(gap, pairs), key=gap, reverse=True):
            by_prompt.setdefault(pair.prompt or pair.row, pair)
        return list(by_prompt.values())[:count]


def _matched(first: Predictions, second: Predictions) -> tuple[list[int], list[int]]:
    """The positions of the shared rows in each. Unless the rows are known to be the same, they match by content."""
    if first.rows_key == second.rows_key and len(first.prompts) == len(second.prompts):
        return list(range(len(first.prompts))), list(range(len(second.prompts)))
    unmatched = defaultdict[tuple[str, str | None], deque[int]](deque)
    for row, content in enumerate(zip(second.prompts, second.references, strict=True)):
        unmatched[content].append(row)
    matches = {
        row: unmatched[content].popleft()
        for row, content in enumerate(zip(first.prompts, first.references, strict=True))
        if any(content) and unmatched[content]
    }
    return list(matches), list(matches.values())


def _has_text(predictions: Predictions, row: int) -> bool:
    return predictions.texts is not None and predictions.texts[row] is not None


def _row_scores(predictions: Predictions, metric: str) -> list[float | None]:
    if (statistics := predictions.statistics.get(metric)) is None:
        return [None] * len(predictions.prompts)
    values = numpy.array(statistics.values, dtype=float)
    scores = numpy.where(values.any(axis=1), scores_from(statistics.formula, values), numpy.nan)
    return [score if math.isfinite(score) else None for score in scores.tolist()]


def _score_gap(pair: RowPair) -> float:
    return 0 if pair.first is None or pair.second is None else abs(pair.first - pair.second)


def _text_gap(pair: RowPair) -> float:
    """The share of the two texts' words that only one of them has."""
    if pair.first_text is None or pair.second_text is None:
        return 0
    first, second = (set(text.split()) for text in (pair.first_text, pair.second_text))
    return len(first ^ second) / len(first | second) if first != second else 0
