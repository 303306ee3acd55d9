"""The adapter for direct preference optimization."""

from collections.abc import Iterator

import torch
from trl import DPOConfig, DPOTrainer

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.preference import PreferenceTrainer
from tunefleet_gpuworker.trainers.preview import marked_sequences
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives, per_row

_LOSSES_OF_A_BATCH = {"aot", "aot_unpaired", "sft"}
"""These loss types sort or pool a batch's rows, so no row has a loss of its own."""


class Dpo(PreferenceTrainer, DPOTrainer):
    trl_class, config_class = DPOTrainer, DPOConfig
    chat_columns = ("prompt", "chosen")

    @classmethod
    def field_overrides(cls) -> dict[str, FieldInfo]:
        """DPO also takes a single loss type."""
        return {"loss_type": FieldInfo(kinds=["str", "list"], choices=cls.loss_types())}

    def preview(self) -> Iterator[str]:
        names = ["first row's chosen answer", "first row's rejected answer"]
        return marked_sequences(self.processing_class, self.collate_first_row(), names)

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        chosen, rejected = variables["chosen_rewards"], variables["rejected_rewards"]
        statistics = {
            "eval_rewards/accuracies": per_row(chosen > rejected),
            "eval_rewards/margins": per_row(chosen - rejected),
            "eval_rewards/chosen": per_row(chosen),
            "eval_rewards/rejected": per_row(rejected),
            "eval_logps/chosen": per_row(variables["chosen_logps"]),
            "eval_logps/rejected": per_row(variables["rejected_logps"]),
        }
        if len(self.args.loss_type) == 1 and _LOSSES_OF_A_BATCH.isdisjoint(self.args.loss_type):
            losses = per_row(variables["per_sequence_loss"] * self.loss_weights[0])
            statistics |= {"eval_loss": losses} if gives(losses, loss) else {}
        return BatchResults(statistics)
