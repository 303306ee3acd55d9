"""The adapter for Kahneman-Tversky optimization, which learns from answers that are labelled good or bad."""

from collections.abc import Iterator
from typing import Any

from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_gpuworker.trainers.base import FleetInputs
from tunefleet_gpuworker.trainers.preference import PreferenceTrainer
from tunefleet_gpuworker.trainers.preview import marked_sequences

_NAMES = {True: "desirable", False: "undesirable"}


class Kto(PreferenceTrainer, KTOTrainer):
    trl_class, config_class = KTOTrainer, KTOConfig
    chat_columns = ("prompt", "chosen", "completion")

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        super().__init__(inputs, **arguments)
        if len(labels := self.train_dataset.unique("label")) == 1:
            self.warnings.append(f"All train rows are labelled {_NAMES[bool(labels[0])]}. Check the column 'label'.")

    @classmethod
    def field_overrides(cls) -> dict[str, FieldInfo]:
        return {"loss_type": FieldInfo(kinds=["str"], choices=cls.loss_types())}

    def rows_to_expect(self, rows: Dataset) -> int:
        """TRL makes two rows of each pair."""
        return len(rows) * (2 if {"chosen", "rejected"} <= set(rows.column_names) else 1)

    def preview(self) -> Iterator[str]:
        labels = list(self.train_dataset["label"])
        yield f"{sum(labels)} answers are desirable, and {len(labels) - sum(labels)} are undesirable."
        name = f"first {_NAMES[bool(labels[0])]} answer"
        yield from marked_sequences(self.processing_class, self.collate_first_row(), [name])
