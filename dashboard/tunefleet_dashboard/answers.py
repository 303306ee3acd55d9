"""A run's eval rows as the page shows them side by side: each row's texts, and the row's own scores."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy
from pydantic import BaseModel

from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.statistics.formulas import scores_from

LONGEST_TEXT = 4000

RowScores = dict[str, list[float | None]]
"""By metric. None for a row that the metric leaves out."""


class Answers(BaseModel):
    step: int
    rows_key: str
    total: int
    """The number of eval rows, of which a report holds only some."""
    rows: list[int]
    """The rows' places in the eval data, from 0. The other lists go with this list."""
    prompts: list[str | None]
    references: list[str | None]
    texts: list[str | None] | None
    """A text is None where a run with `trainer: none` has not answered the row's prompt."""
    scores: RowScores


def answers_of(predictions: Predictions, rows: Sequence[int] | None = None, longest: int = LONGEST_TEXT) -> Answers:
    """Of all rows, or of `rows`. A text of over `longest` characters loses its middle."""
    chosen = list(range(len(predictions.prompts)) if rows is None else rows)

    def clipped(texts: Sequence[str | None]) -> list[str | None]:
        return [_clipped(texts[row], longest) for row in chosen]

    return Answers(
        step=predictions.step,
        rows_key=predictions.rows_key,
        total=len(predictions.prompts),
        rows=chosen,
        prompts=clipped(predictions.prompts),
        references=clipped(predictions.references),
        texts=clipped(predictions.texts) if predictions.texts else None,
        scores={metric: [scores[row] for row in chosen] for metric, scores in _row_scores(predictions).items()},
    )


def excerpts(leaders: Mapping[int, Predictions], metric: str, rows: int, longest: int) -> dict[int, Answers]:
    """The same few rows of each run: those on which the runs differ most from the first run that has the same rows."""
    answers: dict[int, Answers] = {}
    for rows_key in {each.rows_key for each in leaders.values()}:
        alike = {run: each for run, each in leaders.items() if each.rows_key == rows_key}
        first, *others = alike.values()
        orders = [_by_difference(first, other, metric) for other in others or [first]]
        in_turns = dict.fromkeys(itertools.chain.from_iterable(zip(*orders, strict=True)))
        chosen = sorted(itertools.islice(in_turns, rows))
        answers |= {run: answers_of(each, chosen, longest) for run, each in alike.items()}
    return answers


def _by_difference(one: Predictions, other: Predictions, metric: str) -> list[int]:
    """The rows in the order that the page gives them at first."""
    ones, others = _row_scores(one), _row_scores(other)
    shared = sorted(ones.keys() & others.keys(), key=lambda name: (name != metric, name))

    def difference(row: int) -> tuple[float, bool]:
        first, second = (ones[shared[0]][row], others[shared[0]][row]) if shared else (None, None)
        texts = {each.texts[row] if each.texts else None for each in (one, other)}
        texts_differ = len(texts - {None}) == 2
        return (-1 if first is None or second is None else abs(first - second)), texts_differ

    return sorted(range(len(one.prompts)), key=difference, reverse=True)


def _row_scores(predictions: Predictions) -> RowScores:
    scores: RowScores = {}
    for metric, statistics in predictions.statistics.items():
        sums = numpy.array(statistics.values, dtype=float)
        values = numpy.where(sums.any(axis=-1), scores_from(statistics.formula, sums), math.nan)
        scores[metric] = [value if math.isfinite(value) else None for value in values.tolist()]
    return scores


def _clipped(text: str | None, longest: int) -> str | None:
    """Keeps both ends, since a prompt's instructions come first and its question last."""
    if text is None or len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"
