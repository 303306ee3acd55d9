"""The adapter for reward models, which learn to score a chosen answer above a rejected one."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import set_seed
from trl import RewardConfig, RewardTrainer

from tunefleet_gpuworker.process.random_state import set_rng
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.preview import indented
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives, per_row


class Reward(FleetTrainer, RewardTrainer):
    trl_class, config_class = RewardTrainer, RewardConfig
    chat_columns = ("chosen",)

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        def seed_as_after_loading(seed: int) -> None:
            """Given a model's name, TRL seeds and then loads. So the adapter is drawn after the new head."""
            set_seed(seed)
            if inputs.rng_after_new_head:
                set_rng(inputs.rng_after_new_head)

        with compat.replacing_seeding(RewardTrainer, seed_as_after_loading):
            super().__init__(inputs, **arguments)

    def preview(self) -> Iterator[str]:
        for side in ("chosen", "rejected"):
            tokens = self.train_dataset[0][f"{side}_ids"]
            yield f"The first row's {side} text as the model sees it. Its {len(tokens)} tokens get one score:"
            yield indented(self.processing_class.decode(tokens))

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        chosen, rejected = variables["rewards_chosen"].float(), variables["rewards_rejected"].float()
        statistics = {
            "eval_accuracy": per_row(chosen > rejected),
            "eval_margin": per_row(chosen - rejected),
            "eval_mean_reward": per_row((chosen + rejected) / 2),
        }
        ranking_losses = -torch.nn.functional.logsigmoid(chosen - rejected - variables["inputs"].get("margin", 0))
        losses = per_row(ranking_losses + (self.args.center_rewards_coefficient or 0) * (chosen + rejected) ** 2)
        return BatchResults(statistics | ({"eval_loss": losses} if gives(losses, loss) else {}))
