"""What the client and the controller know about each of TRL's trainers, without importing TRL.

The row shapes are in `data/rows.py`, and the code that runs a trainer is in the worker's `trainers/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

TrainerName = Literal["sft", "dpo", "grpo"]
DEFAULT_TRAINER: TrainerName = "sft"


@dataclass(frozen=True)
class TrainerInfo:
    objective: tuple[str, Literal["min", "max"]]
    """The default objective: the metric that ranks the runs, and its direction."""
    metrics: dict[str, set[str]]
    """Each metric that the trainer logs, with the traits that `comparability.py` has rules for. `*` is a wildcard."""
    length_argument: str = "max_length"
    """The argument that limits how many tokens a row has."""
    generates: bool = False
    """Whether the trainer samples groups of completions, in place of reading answers from the rows."""
    takes_reference: bool = False
    takes_rewards: bool = False
    shuffles_eval_rows: bool = False
    """Whether `shuffle_dataset` reorders the eval rows too."""
    reads_label_smoothing_factor: bool = False

    def traits_of(self, metric: str) -> set[str] | None:
        """None for a metric that the trainer itself does not log."""
        return next((traits for pattern, traits in self.metrics.items() if fnmatchcase(metric, pattern)), None)


_TOKEN_METRICS = {name: {"per token"} for name in ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss")}

TRAINERS: dict[str, TrainerInfo] = {
    "sft": TrainerInfo(
        objective=("loss", "min"),
        metrics=_TOKEN_METRICS | {"loss": {"loss", "per token"}},
        shuffles_eval_rows=True,
        reads_label_smoothing_factor=True,
    ),
    "dpo": TrainerInfo(
        objective=("rewards/accuracies", "max"),
        metrics=_TOKEN_METRICS
        | {
            "loss": {"loss", "relative", "log-probability", "per token"},
            "rewards/accuracies": {"relative", "log-probability"},
            "rewards/chosen": {"relative", "log-probability", "scaled by beta"},
            "rewards/rejected": {"relative", "log-probability", "scaled by beta"},
            "rewards/margins": {"relative", "log-probability", "scaled by beta"},
            "logps/chosen": {"log-probability"},
            "logps/rejected": {"log-probability"},
            "logits/chosen": {"per token"},
            "logits/rejected": {"per token"},
        },
        takes_reference=True,
    ),
    "grpo": TrainerInfo(
        objective=("reward", "max"),
        metrics={
            "loss": {"loss", "reward", "per group", "per token"},
            "reward": {"reward"},
            "reward_std": {"reward"},
            "frac_reward_zero_std": {"reward", "per group"},
            "kl": {"relative", "per token"},
            "entropy": {"per token"},
            "completions/*": {"per token"},
            "clip_ratio/*": {"loss", "per token"},
            "rewards/*": set(),
        },
        length_argument="max_completion_length",
        generates=True,
        takes_rewards=True,
    ),
}


def trainers_that(has_feature: Callable[[TrainerInfo], bool]) -> str:
    """The names of the trainers with a feature, for a message, such as "dpo or grpo"."""
    return " or ".join(name for name, info in TRAINERS.items() if has_feature(info))
