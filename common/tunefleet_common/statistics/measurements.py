"""Boils a run's predictions down to what its ties need: a few kilobytes, however many rows there are."""

from dataclasses import dataclass

import xxhash

from tunefleet_common.protocol.predictions import Predictions, RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_common.statistics.missing_rows import PACKED, packs_eval_rows, why_no_rows
from tunefleet_common.statistics.resampling import Estimate, Prompts, estimate_of

_NOT_RESAMPLED = "`metrics.resample: false` keeps metrics.function from being called on resamples of the rows"


@dataclass(frozen=True)
class Measurement:
    metric: str
    pairing: tuple[str, int] | None
    """Equal for evaluations whose resamples draw the same rows. None if the rows' results were not kept."""
    estimate: Estimate | None
    is_users: bool = False
    """The metric is one of a user's function, whose resamples only a worker can score."""
    needs_resampling: bool = False
    problem: str | None = None
    """Why there is no estimate, if that is known."""
    equal_rows: int | None = None
    """How many rows the score is a mean of, if they all weigh the same."""


def compared_metric(objective: str, predictions: Predictions) -> str:
    """TRL's loss of a language model is a mean of its batches' means, so the loss per token stands in for it."""
    is_replaced = objective == "eval_loss" and objective not in predictions.statistics
    return LOSS_PER_TOKEN if is_replaced and LOSS_PER_TOKEN in predictions.statistics else objective


def measure(predictions: Predictions, objective: str, config: RunConfig | None = None) -> Measurement:
    metric, prompts = compared_metric(objective, predictions), Prompts(predictions.prompts)
    is_users, estimate = metric in predictions.function_metrics, estimate_of(predictions, metric, prompts)
    problem = None if estimate else _problem(predictions, is_users, config)
    return Measurement(
        metric=metric,
        pairing=(predictions.rows_key, xxhash.xxh3_64_intdigest(prompts.of_row.tobytes())),
        estimate=estimate,
        is_users=is_users,
        needs_resampling=is_users and predictions.resampled is None and problem is None,
        problem=problem,
        equal_rows=_equal_rows(predictions.statistics.get(metric)),
    )


def without_rows(objective: str, config: RunConfig) -> Measurement | None:
    """For a run that has no predictions. None if its configuration does not tell why."""
    problem = why_no_rows(config)
    return Measurement(objective, pairing=None, estimate=None, problem=problem) if problem else None


def _problem(predictions: Predictions, is_users: bool, config: RunConfig | None) -> str | None:
    if not is_users:
        return PACKED if config and packs_eval_rows(config) else None
    if predictions.resampled:
        return predictions.resampled.problem
    if config and config.metrics and config.metrics.answers_per_row != 1:
        return "only the first of each row's num_return_sequences answers is kept"
    return _NOT_RESAMPLED if config and config.metrics and not config.metrics.resample else None


def _equal_rows(statistics: RowStatistics | None) -> int | None:
    if statistics is None or statistics.formula != "ratio":
        return None
    weights = [weight for _, weight in statistics.values if weight]
    return len(weights) if len(set(weights)) == 1 else None
