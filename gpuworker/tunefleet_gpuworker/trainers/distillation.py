"""The adapter for on-policy distillation, in which a student learns a teacher's odds on its own completions."""

from collections.abc import Iterator

from trl import DistillationConfig, DistillationTrainer

from tunefleet_gpuworker.trainers.generating import GeneratingTrainer


class Distillation(GeneratingTrainer, DistillationTrainer):
    trl_class, config_class = DistillationTrainer, DistillationConfig

    def preview(self) -> Iterator[str]:
        yield from super().preview()
        yield f"The teacher has the student's {self.model.config.get_text_config().vocab_size:,} tokens."
