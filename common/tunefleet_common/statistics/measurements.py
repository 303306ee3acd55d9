"""Boils a run's predictions down to what its ties need: a few kilobytes, however many rows there are."""

from dataclasses import dataclass

import xxhash

from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_common.statistics.resampling import Estimate, Prompts, estimate_of


@dataclass(frozen=True)
class Measurement:
    metric: str
    pairing: tuple[str, int]
    """Equal for evaluations whose resamples draw the same rows."""
    estimate: Estimate | None
    needs_resampling: bool = False
    """The metric may be a user's, whose resamples only a worker can score."""
    problem: str | None = None
    """Why a worker could not."""


def compared_metric(objective: str, predictions: Predictions) -> str:
    """TRL's loss of a language model is a mean of its batches' means, so the loss per token stands in for it."""
    is_replaced = objective == "eval_loss" and objective not in predictions.statistics
    return LOSS_PER_TOKEN if is_replaced and LOSS_PER_TOKEN in predictions.statistics else objective


def measure(predictions: Predictions, objective: str, has_users_metrics: bool) -> Measurement:
    metric, prompts = compared_metric(objective, predictions), Prompts(predictions.prompts)
    may_be_users = has_users_metrics and metric != "eval_loss" and metric not in predictions.statistics
    return Measurement(
        metric=metric,
        pairing=(predictions.rows_key, xxhash.xxh3_64_intdigest(prompts.of_row.tobytes())),
        estimate=estimate_of(predictions, metric, prompts),
        needs_resampling=may_be_users and predictions.texts is not None and predictions.resampled is None,
        problem=predictions.resampled.problem if predictions.resampled else None,
    )
