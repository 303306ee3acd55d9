"""The adapter for REINFORCE with a leave-one-out baseline."""

from trl import RLOOConfig, RLOOTrainer

from tunefleet_gpuworker.trainers.generating import RewardedTrainer


class Rloo(RewardedTrainer, RLOOTrainer):
    trl_class, config_class = RLOOTrainer, RLOOConfig
