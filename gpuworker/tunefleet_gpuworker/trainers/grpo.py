"""The adapter for group relative policy optimization."""

from trl import GRPOConfig, GRPOTrainer

from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.generating import RewardedTrainer


class Grpo(RewardedTrainer, GRPOTrainer):
    trl_class, config_class = GRPOTrainer, GRPOConfig
    carried_attributes = (*compat.LOGGING_WINDOW, *compat.GRPO_STATE)
    attributes_tied_to_start = (compat.GENERATION_BATCH, compat.ENTROPY_BONUS)
