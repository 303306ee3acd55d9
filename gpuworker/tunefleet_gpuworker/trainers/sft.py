"""The adapter for supervised fine-tuning."""

from collections.abc import Iterator

from trl import SFTConfig, SFTTrainer

from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.preview import marked_sequences


class Sft(FleetTrainer, SFTTrainer):
    trl_class, config_class = SFTTrainer, SFTConfig
    chat_columns = ("prompt", "messages")

    def preview(self) -> Iterator[str]:
        return marked_sequences(self.processing_class, self.collate_first_row(), ["first row"])
