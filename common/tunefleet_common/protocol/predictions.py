"""Each eval row's result in one evaluation, from which a score and its uncertainty can be worked out again."""

from typing import Literal

from pydantic import BaseModel

Formula = Literal["ratio", "difference", "bleu", "chrf"]
"""How a score follows from the sums of its rows' statistics. `statistics/formulas.py` has the formulas."""


RESAMPLES_DONE = "resamples"
"""The one value that a task which resamples a user's metric logs."""


class RowStatistics(BaseModel):
    formula: Formula = "ratio"
    values: list[list[float]]
    """For each eval row, numbers that add up over rows: for a ratio, a sum and a count. Zeros for a row left out."""


class Resampled(BaseModel):
    """The values of a user's `metrics.function` on the halves of the prompts that `statistics/resampling.py` draws."""

    scores: dict[str, float] = {}
    """On all the rows, by the metric's logged name."""
    resamples: dict[str, list[float | None]] = {}
    problem: str | None = None
    """Why there are no values."""


class Predictions(BaseModel):
    step: int
    rows_key: str
    """Equal for two evaluations on the same rows in the same order, even if they word the prompts differently."""
    prompts: list[str]
    """Each row's prompt as text. Rows with equal prompts are not independent, and are resampled together."""
    references: list[str | None]
    texts: list[str | None] | None = None
    """What the model generated for each row, if the evaluation generates."""
    statistics: dict[str, RowStatistics] = {}
    """By the metric's logged name, such as `eval_reward`. The values of a user's `metrics.function` have none."""
    function_metrics: list[str] = []
    """The logged names of the values that the user's `metrics.function` returned."""
    resampled: Resampled | None = None
    """Added once the sweep has ended, if its objective is one of `function_metrics`."""
