"""What the client and the controller know about each of TRL's trainers, without importing TRL.

The row shapes are in `data/rows.py`, and the code that runs a trainer is in the worker's `trainers/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

TrainerName = Literal["sft", "dpo", "grpo", "kto", "rloo", "reward", "distillation", "none"]
DEFAULT_TRAINER: TrainerName = "sft"
NO_TRAINER: TrainerName = "none"
"""For a sweep that only evaluates. It is none of TRL's trainers, so `TRAINERS` leaves it out."""

LOSS_PER_TOKEN = "eval_loss_per_token"
"""The fleet's own metric. TRL's `eval_loss` is a mean of its batches' means, so it moves with their size."""


@dataclass(frozen=True)
class TrainerInfo:
    trl_name: str
    """How TRL's names for the trainer and its config begin, such as "SFT" for `SFTTrainer`."""
    objective: tuple[str, Literal["min", "max"]]
    """The default objective: the metric that ranks the runs, and its direction."""
    metrics: dict[str, set[str]]
    """Each metric that the trainer logs, with the traits that `comparability.py` has rules for. `*` is a wildcard."""
    trains: bool = True
    length_argument: str = "max_length"
    """The argument that limits how many tokens a row has."""
    generates: bool = False
    """Whether the trainer samples completions, in place of reading answers from the rows."""
    default_generations: int | None = None
    """TRL's default for `num_generations`, if the trainer samples a group of completions for each prompt."""
    is_scorer: bool = False
    """Whether the trained model gives a text a score, and so cannot generate."""
    takes_reference: bool = False
    takes_teacher: bool = False
    takes_rewards: bool = False
    shuffles_eval_rows: bool = False
    """Whether `shuffle_dataset` reorders the eval rows too."""
    reads_label_smoothing_factor: bool = False
    has_loss_per_token: bool = False
    """Whether the loss is a mean over tokens, so that the fleet logs `LOSS_PER_TOKEN`."""
    pairs_rows_within_batches: bool = False
    """Whether a row's loss depends on its neighbour in a batch of the training's size, in an evaluation too."""

    def traits_of(self, metric: str) -> set[str] | None:
        """None for a metric that the trainer itself does not log."""
        return next((traits for pattern, traits in self.metrics.items() if fnmatchcase(metric, pattern)), None)


_TOKEN_METRICS = {name: {"per token"} for name in ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss")}

_PREFERENCE_METRICS = _TOKEN_METRICS | {
    "loss": {"loss", "relative", "log-probability", "per token"},
    "rewards/chosen": {"relative", "log-probability", "scaled by beta"},
    "rewards/rejected": {"relative", "log-probability", "scaled by beta"},
    "rewards/margins": {"relative", "log-probability", "scaled by beta"},
    "logps/chosen": {"log-probability"},
    "logps/rejected": {"log-probability"},
    "logits/chosen": {"per token"},
    "logits/rejected": {"per token"},
}
_REWARD_METRICS = {
    "loss": {"loss", "reward", "per group", "per token"},
    "reward": {"reward"},
    "reward_std": {"reward"},
    "frac_reward_zero_std": {"reward", "per group"},
    "kl": {"relative", "per token"},
    "entropy": {"per token"},
    "completions/*": {"per token"},
    "clip_ratio/*": {"loss", "per token"},
    "rewards/*": set(),
}
_LENGTHS = (
    "mean_length", "min_length", "max_length", "clipped_ratio",
    "mean_terminated_length", "min_terminated_length", "max_terminated_length",
)  # fmt: skip

TRAINERS: dict[str, TrainerInfo] = {
    "sft": TrainerInfo(
        "SFT",
        objective=("loss", "min"),
        metrics=_TOKEN_METRICS | {"loss": {"loss", "per token"}},
        shuffles_eval_rows=True,
        reads_label_smoothing_factor=True,
        has_loss_per_token=True,
    ),
    "dpo": TrainerInfo(
        "DPO",
        objective=("rewards/accuracies", "max"),
        metrics=_PREFERENCE_METRICS | {"rewards/accuracies": {"relative", "log-probability"}},
        takes_reference=True,
    ),
    "grpo": TrainerInfo(
        "GRPO",
        objective=("reward", "max"),
        metrics=_REWARD_METRICS,
        length_argument="max_completion_length",
        generates=True,
        default_generations=8,
        takes_rewards=True,
    ),
    "kto": TrainerInfo(
        "KTO",
        objective=("loss", "min"),  # TRL logs no margin for batches that hold only one label.
        metrics=_PREFERENCE_METRICS
        | {
            "loss": {"loss", "relative", "log-probability", "per token", "mismatched pairs"},
            "kl": {"relative", "log-probability", "mismatched pairs"},
        },
        takes_reference=True,
        pairs_rows_within_batches=True,
    ),
    "rloo": TrainerInfo(
        "RLOO",
        objective=("reward", "max"),
        metrics=_REWARD_METRICS,
        length_argument="max_completion_length",
        generates=True,
        default_generations=2,
        takes_rewards=True,
    ),
    "reward": TrainerInfo(
        "Reward",
        objective=("accuracy", "max"),
        metrics={name: set[str]() for name in ("accuracy", "margin", "min_reward", "mean_reward", "max_reward")}
        | {"loss": {"loss"}, "num_tokens": {"per token"}},
        is_scorer=True,
    ),
    "distillation": TrainerInfo(
        "Distillation",
        objective=("loss", "min"),
        metrics={name: {"per token"} for name in ("entropy", "num_tokens", *(f"completions/{n}" for n in _LENGTHS))}
        | {"loss": {"loss", "per token", "taught"}},
        length_argument="max_completion_length",
        generates=True,
        takes_teacher=True,
        has_loss_per_token=True,
    ),
}


_ONLY_EVALUATING = TrainerInfo("", objective=("", "max"), metrics={}, trains=False)


def info_of(trainer: str) -> TrainerInfo:
    return _ONLY_EVALUATING if trainer == NO_TRAINER else TRAINERS[trainer]


def trainers_that(has_feature: Callable[[TrainerInfo], bool]) -> str:
    """The names of the trainers with a feature, for a message, such as "dpo or grpo"."""
    return " or ".join(name for name, info in TRAINERS.items() if has_feature(info))
