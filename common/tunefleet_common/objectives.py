"""What the trainers log, as far as that is known before they run."""

from collections.abc import Iterator

from tunefleet_common.config import RunConfig
from tunefleet_common.errors import Fault
from tunefleet_common.policies import Direction

DEFAULTS: dict[str, tuple[str, Direction]] = {
    "sft": ("loss", "min"),
    "dpo": ("rewards/accuracies", "max"),
    "grpo": ("reward", "max"),
}

LOGGED_LATE = frozenset({
    "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos",
    "train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "train_tokens_per_second",
})  # fmt: skip
"""Values that a run may first show at its first log, or at its end."""

_EVAL_SPEEDS = {"eval_runtime", "eval_samples_per_second", "eval_steps_per_second"}
_SFT = {"loss", "entropy", "mean_token_accuracy", "num_tokens", "aux_loss"}
_DPO = _SFT | {f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")}
_OWN_VALUES = {"sft": _SFT, "dpo": _DPO | {"rewards/accuracies", "rewards/margins"}}


def known_metrics(config: RunConfig) -> set[str] | None:
    """None where the user's functions can add to them."""
    if config.trainer not in _OWN_VALUES or config.metrics or config.trainer_kwargs:
        return None
    own = _OWN_VALUES[config.trainer]
    return {*own, *LOGGED_LATE, *({f"eval_{name}" for name in own} | _EVAL_SPEEDS if config.data.eval else ())}


def default_objective(runs: list[RunConfig]) -> dict[str, Direction]:
    metric, direction = DEFAULTS[runs[0].trainer]
    return {f"eval_{metric}" if all(run.data.eval for run in runs) else metric: direction}


def objective_faults(metric: str, runs: list[RunConfig]) -> Iterator[Fault]:
    known = list(map(known_metrics, runs))
    if metric.startswith("eval_") and any(run.data.eval is None for run in runs):
        yield Fault(("objective", metric), "this needs eval data. Set data.eval to a file or a share, such as 0.1.")
    elif known and all(names is not None and metric not in names for names in known):
        yield Fault(("objective", metric), f"no run logs this. The runs log: {', '.join(sorted(known[0] or ()))}.")
