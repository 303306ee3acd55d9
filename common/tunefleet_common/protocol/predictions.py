"""Each eval row's result in one evaluation, from which a score and its uncertainty can be worked out again."""

from typing import Literal

from pydantic import BaseModel

Formula = Literal["ratio", "bleu", "chrf"]
"""How a score follows from the sums of its rows' statistics. `statistics/formulas.py` has the formulas."""


class RowStatistics(BaseModel):
    formula: Formula = "ratio"
    values: list[list[float]]
    """For each eval row, numbers that add up over rows: for a ratio, a sum and a count. Zeros for a row left out."""


class Predictions(BaseModel):
    step: int
    rows_key: str
    """Equal for two evaluations on the same rows in the same order."""
    prompts: list[str]
    """Each row's prompt as text. Rows with equal prompts are not independent, and are resampled together."""
    references: list[str | None]
    texts: list[str | None] | None = None
    """What the model generated for each row, if the evaluation generates."""
    statistics: dict[str, RowStatistics] = {}
    """By the metric's logged name, such as `eval_reward`. The values of a user's `metrics.function` have none."""
