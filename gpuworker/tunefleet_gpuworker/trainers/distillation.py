"""The adapter for on-policy distillation, in which a student learns a teacher's odds on its own completions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from trl import DistillationConfig, DistillationTrainer

from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.generating import GeneratingTrainer
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives, per_row


class Distillation(GeneratingTrainer, DistillationTrainer):
    trl_class, config_class = DistillationTrainer, DistillationConfig

    def preview(self) -> Iterator[str]:
        yield from super().preview()
        yield f"The teacher has the student's {self.model.config.get_text_config().vocab_size:,} tokens."

    def watching_eval_batch(self) -> AbstractContextManager[list[compat.Variables]]:
        return compat.noting_divergence_variables()

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        is_counted, divergences = variables["completion_mask"] != 0, variables["per_token_divergence"].float()
        if divergences.numel() != is_counted.numel():  # On a GPU, TRL leaves out the padding.
            divergences = divergences.new_zeros(is_counted.shape).masked_scatter(is_counted, divergences)
        losses = per_row(divergences.view(is_counted.shape).sum(dim=1), is_counted.sum(dim=1))
        return BatchResults({LOSS_PER_TOKEN: losses} if gives(losses, loss) else {})
