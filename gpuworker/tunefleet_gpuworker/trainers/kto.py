"""The adapter for Kahneman-Tversky optimization, which learns from answers that are labelled good or bad."""

from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs
from tunefleet_gpuworker.trainers.preference import PreferenceTrainer
from tunefleet_gpuworker.trainers.preview import marked_sequences
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives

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

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        """TRL has the desirable answers' values apart from the others'. A row counts only towards its own kind."""

        def at(places: list[int], values: torch.Tensor) -> list[list[float]]:
            by_place = dict(zip(places, values.tolist(), strict=True))
            return [[by_place[place], 1.0] if place in by_place else [0.0, 0.0] for place in range(len(indices))]

        places = {side: variables[f"{side}_idx"].tolist() for side in ("chosen", "rejected")}
        statistics = {
            f"eval_{kind}/{side}": at(places[side], variables[f"{side}_{kind}"])
            for kind in ("rewards", "logps")
            for side in places
        }
        sides = zip(statistics["eval_rewards/chosen"], statistics["eval_rewards/rejected"], strict=True)
        statistics["eval_rewards/margins"] = [chosen + rejected for chosen, rejected in sides]
        if gives(losses := at(places["chosen"] + places["rejected"], variables["losses"]), loss):
            statistics["eval_loss"] = losses
        return BatchResults(statistics)
