"""Finds the adapter for a spec's `trainer`."""

from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.dpo import Dpo
from tunefleet_gpuworker.trainers.grpo import Grpo
from tunefleet_gpuworker.trainers.sft import Sft

ADAPTERS: dict[str, type[FleetTrainer]] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo}
