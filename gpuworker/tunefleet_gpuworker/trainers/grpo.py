"""The adapter for group relative policy optimization."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig, GRPOTrainer

from tunefleet_common.spec.batches import eval_batch_multiple
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, render
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.divergence import guarded_sampling
from tunefleet_gpuworker.trainers.preview import indented

_SAMPLE_ANSWER = "A sample answer."


class Grpo(FleetTrainer, compat.GrpoHooks):
    trl_class, config_class = GRPOTrainer, GRPOConfig
    chat_columns = ("prompt",)
    carried_attributes = (*compat.LOGGING_WINDOW, *compat.GRPO_STATE)
    attributes_on_device = (compat.RUNNING_LOSS, compat.GENERATION_BATCH)
    # The parent sampled and scored its open generation batch with its own settings.
    attributes_tied_to_start = (compat.GENERATION_BATCH, compat.ENTROPY_BONUS)

    def __init__(self, inputs: FleetInputs, ref_model: PreTrainedModel | None = None, **arguments: Any) -> None:
        with compat.giving_grpo_its_reference(ref_model):
            super().__init__(inputs, **arguments)

    @classmethod
    def default_args(cls, config: RunConfig) -> dict[str, object]:
        """The devices' eval batches together must hold whole groups, so TRL's default size is rounded up."""
        multiple = eval_batch_multiple(config)
        return {"per_device_eval_batch_size": math.ceil(GRPOConfig.per_device_eval_batch_size / multiple) * multiple}

    @classmethod
    def needs_reference(cls, config: RunConfig) -> bool:
        return config.args.get("beta", GRPOConfig.beta) != 0

    @classmethod
    def set_up_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        tokenizer.padding_side = tokenizer.truncation_side = "left"

    @property
    def steps_per_round(self) -> int:
        """One generation batch lasts for several steps."""
        batches = self.args.steps_per_generation * self.args.num_iterations
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def preview(self) -> Iterator[str]:
        row, tokenizer = self.train_dataset[0], self.processing_class
        yield "The first prompt as the model sees it. The loss is taken over ⟦what it generates⟧:"
        yield indented(render(row["prompt"], tokenizer, **self.chat_template_kwargs) + "⟦…⟧")
        text = prompt_and_reference(row)[1] or _SAMPLE_ANSWER
        completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
        rewards = self.rewards_of(row, completion, tokenizer(text, add_special_tokens=False)["input_ids"])
        for name, reward in zip(self.reward_func_names, rewards, strict=True):
            yield f"The reward {name} gives {reward:g} for the completion {text!r:.80}."

    @contextmanager
    def while_generating(self) -> Iterator[None]:
        with guarded_sampling() as nan_flags:
            yield
        step = self.state.global_step + 1 if self.model.training else self.state.global_step
        self.loss_watch.note_sampling(step, nan_flags)

    def logged_completions(self) -> compat.Completions:
        return self.copy_completion_logs() if self.log_completions else {}

    def restore_completions(self, completions: compat.Completions) -> None:
        self.set_completion_logs(completions)

    def end_helpers(self) -> None:
        self.end_reward_thread()
        super().end_helpers()
