"""What the adapters share whose trainers sample their own completions: GRPO, RLOO and distillation."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tunefleet_common.data.conversations import as_text
from tunefleet_common.spec.batches import eval_batch_multiple
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, render
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.divergence import guarded_sampling
from tunefleet_gpuworker.trainers.preview import indented
from tunefleet_gpuworker.trainers.row_results import BatchResults, gives, per_row

_SAMPLE_ANSWER = "A sample answer."


class GeneratingTrainer(FleetTrainer, compat.GenerationHooks):
    chat_columns = ("prompt",)
    carried_attributes: ClassVar[tuple[str, ...]] = (*compat.LOGGING_WINDOW, *compat.GENERATION_STATE)
    attributes_on_device = (compat.RUNNING_LOSS, compat.GENERATION_BATCH)
    # The parent sampled and scored its open generation batch with its own settings.
    attributes_tied_to_start: ClassVar[tuple[str, ...]] = (compat.GENERATION_BATCH,)

    @classmethod
    def set_up_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        tokenizer.padding_side = tokenizer.truncation_side = "left"

    def preview(self) -> Iterator[str]:
        prompt = self.train_dataset[0]["prompt"]
        yield "The first prompt as the model sees it. The loss is taken over ⟦what it generates⟧:"
        yield indented(render(prompt, self.processing_class, **self.chat_template_kwargs) + "⟦…⟧")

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


class RewardedTrainer(GeneratingTrainer):
    """Samples a group of completions for each prompt, and learns from their rewards."""

    def __init__(self, inputs: FleetInputs, /, ref_model: PreTrainedModel | None = None, **arguments: Any) -> None:
        with compat.giving_reference(self.trl_class, ref_model):
            super().__init__(inputs, **arguments)

    @classmethod
    def default_args(cls, config: RunConfig) -> dict[str, object]:
        """The devices' eval batches together must hold whole groups, so TRL's default size is rounded up."""
        multiple, default = eval_batch_multiple(config), cls.config_class.per_device_eval_batch_size
        return {"per_device_eval_batch_size": math.ceil(default / multiple) * multiple}

    @classmethod
    def needs_reference(cls, config: RunConfig) -> bool:
        return config.args.get("beta", cls.config_class.beta) != 0

    @property
    def steps_per_round(self) -> int:
        """One generation batch lasts for several steps."""
        batches = self.args.steps_per_generation * self.args.num_iterations
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def preview(self) -> Iterator[str]:
        yield from super().preview()
        row, tokenizer = self.train_dataset[0], self.processing_class
        text = prompt_and_reference(row)[1] or _SAMPLE_ANSWER
        completion = text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
        rewards = self.rewards_of(row, completion, tokenizer(text, add_special_tokens=False)["input_ids"])
        for name, reward in zip(self.reward_func_names, rewards, strict=True):
            yield f"The reward {name} gives {reward:g} for the completion {text!r:.80}."

    @property
    def evaluations_per_row(self) -> int:
        return self.num_generations_eval

    def watching_eval_batch(self) -> AbstractContextManager[list[compat.Variables]]:
        return compat.noting_rewards(self)

    def read_eval_batch(self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]) -> BatchResults:
        """A reward of None is NaN here, and does not count."""
        of_all_ranks = variables["rewards"]
        total = (of_all_ranks * self.reward_weights.to(of_all_ranks.device)).nansum(dim=1)
        rewards = {"reward": total.masked_fill(of_all_ranks.isnan().all(dim=1), math.nan)}
        for column, name in enumerate(self.reward_func_names):
            if self.reward_func_names.count(name) == 1:
                rewards[f"rewards/{name}/mean"] = of_all_ranks[:, column]
        first, statistics = self.accelerator.process_index * len(indices), {}
        for name, values in rewards.items():
            rows = per_row(values.masked_fill(values.isnan(), 0), ~values.isnan())
            if gives(rows, self.latest_eval_value(name)):
                statistics[f"eval_{name}"] = rows[first : first + len(indices)]
        return BatchResults(statistics, texts=list(map(as_text, variables["completions"])))

    def end_helpers(self) -> None:
        self.end_reward_thread()
        super().end_helpers()
