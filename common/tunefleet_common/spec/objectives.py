"""Chooses and checks a sweep's objective, from the metrics that the trainers are known to log."""

from collections.abc import Iterator

from tunefleet_common.errors import Fault, shortened
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Direction
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN

LOGGED_LATE = frozenset({
    "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos",
    "train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_tokens_per_second",
})  # fmt: skip
"""Metrics that may not appear until a run's first log, or until its end."""

EVAL_SPEEDS = {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"}

DISTINCT_TEXTS = "eval_distinct_texts"
"""How many different texts a run with `metrics` has generated for the eval prompts."""


def known_metrics(config: RunConfig) -> set[str] | None:
    """The metrics that the run logs, or None if the user's functions can add any name.

    The results of the spec's `metrics` function are left out. Their names begin with `eval_`.
    """
    if config.trainer_info.takes_rewards or config.customizes_trainer:
        return None
    own = config.trainer_info.metrics
    known = {*own, *LOGGED_LATE} if config.trainer_info.trains else set()
    if config.data.eval and config.trainer_info.trains:
        known |= {f"eval_{name}" for name in own} | EVAL_SPEEDS
        known |= {LOSS_PER_TOKEN} if config.trainer_info.has_loss_per_token else set()
    if config.metrics:
        known |= {DISTINCT_TEXTS, *(f"eval_{name}" for name in config.metrics.builtin)}
    return known


def default_objective(runs: list[RunConfig]) -> dict[str, Direction]:
    """Empty for `trainer: none` with only a user's function, whose metrics and directions are not known."""
    if not runs[0].trainer_info.trains:
        builtin = runs[0].metrics.builtin if runs[0].metrics else []
        return {f"eval_{name}": "max" for name in builtin[:1]}
    metric, direction = runs[0].trainer_info.objective
    return {f"eval_{metric}" if all(run.data.eval for run in runs) else metric: direction}


def _may_log(config: RunConfig, metric: str) -> bool:
    known = known_metrics(config)
    has_function = bool(config.metrics and config.metrics.function)
    return known is None or metric in known or (has_function and metric.startswith("eval_"))


def objective_faults(metric: str, runs: list[RunConfig]) -> Iterator[Fault]:
    if metric.startswith("eval_") and any(run.data.eval is None for run in runs):
        yield Fault(("objective", metric), "this needs eval data. Set data.eval to a file or a share, such as 0.1.")
    elif runs and not any(_may_log(run, metric) for run in runs):
        has_function = runs[0].metrics and runs[0].metrics.function
        own = f" Write a key that metrics returns as eval_{shortened(metric)}." if has_function else ""
        known = ", ".join(sorted(known_metrics(runs[0]) or ()))
        yield Fault(("objective", metric), f"no run logs this.{own} The runs log: {known}.")
