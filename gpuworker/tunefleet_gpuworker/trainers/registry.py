"""Finds the adapter for a spec's `trainer`."""

from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.distillation import Distillation
from tunefleet_gpuworker.trainers.dpo import Dpo
from tunefleet_gpuworker.trainers.grpo import Grpo
from tunefleet_gpuworker.trainers.kto import Kto
from tunefleet_gpuworker.trainers.reward import Reward
from tunefleet_gpuworker.trainers.rloo import Rloo
from tunefleet_gpuworker.trainers.sft import Sft

ADAPTERS: dict[str, type[FleetTrainer]] = {
    "sft": Sft,
    "dpo": Dpo,
    "grpo": Grpo,
    "kto": Kto,
    "rloo": Rloo,
    "reward": Reward,
    "distillation": Distillation,
}
