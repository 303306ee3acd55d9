"""The adapter for direct preference optimization."""

from collections.abc import Iterator

from trl import DPOConfig, DPOTrainer

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_gpuworker.trainers.preference import PreferenceTrainer
from tunefleet_gpuworker.trainers.preview import marked_sequences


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
