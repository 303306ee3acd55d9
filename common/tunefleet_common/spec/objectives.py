"""Chooses and checks a sweep's objective, from the metrics that the trainers are known to log."""

from collections.abc import Iterator

from tunefleet_common.errors import Fault, shortened
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Direction

LOGGED_LATE = frozenset({
    "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos",
    "train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_tokens_per_second",
})  # fmt: skip
"""Metrics that may not appear until a run's first log, or until its end."""

EVAL_SPEEDS = {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"}


def known_metrics(config: RunConfig) -> set[str] | None:
    """The metrics that the run logs, or None if the user's functions can add any name.

    The results of the spec's `metrics` function are left out. Their names begin with `eval_`.
    """
    if config.trainer_info.takes_rewards or config.customizes_trainer:
        return None
    own = config.trainer_info.metrics
    return {*own, *LOGGED_LATE, *({f"eval_{name}" for name in own} | EVAL_SPEEDS if config.data.eval else ())}


def default_objective(runs: list[RunConfig]) -> dict[str, Direction]:
    metric, direction = runs[0].trainer_info.objective
    return {f"eval_{metric}" if all(run.data.eval for run in runs) else metric: direction}


def _may_log(config: RunConfig, metric: str) -> bool:
    known = known_metrics(config)
    return known is None or metric in known or (config.metrics is not None and metric.startswith("eval_"))


def objective_faults(metric: str, runs: list[RunConfig]) -> Iterator[Fault]:
    if metric.startswith("eval_") and any(run.data.eval is None for run in runs):
        yield Fault(("objective", metric), "this needs eval data. Set data.eval to a file or a share, such as 0.1.")
    elif runs and not any(_may_log(run, metric) for run in runs):
        own = f" Write a key that metrics returns as eval_{shortened(metric)}." if runs[0].metrics else ""
        known = ", ".join(sorted(known_metrics(runs[0]) or ()))
        yield Fault(("objective", metric), f"no run logs this.{own} The runs log: {known}.")
