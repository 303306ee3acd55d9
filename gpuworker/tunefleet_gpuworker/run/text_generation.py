"""Generates a model's answers to a batch of eval rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.chat_template import options_in
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, render
from tunefleet_gpuworker.models.end_of_turn import stop_tokens
from tunefleet_gpuworker.process import progress_signal, ranks
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.divergence import CANNOT_SAMPLE, Diverged, guarded_sampling

_DEFAULTS = {"max_new_tokens": 128, "do_sample": False, "use_cache": True}


@dataclass(frozen=True)
class Writer:
    """The model that answers, within a trainer or by itself."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    device: torch.device
    step: int
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext

    @classmethod
    def of(cls, trainer: FleetTrainer) -> "Writer":
        model, tokenizer = trainer.model, trainer.processing_class
        return cls(model, tokenizer, trainer.args.device, trainer.state.global_step, trainer.accelerator.autocast)


class TextGeneration:
    def __init__(self, config: RunConfig, repairs_chats: bool, separator: str | None) -> None:
        """`separator` stands between the examples of a few-shot prompt in plain text, and so ends an answer too."""
        assert config.metrics is not None
        self._options = _DEFAULTS | config.metrics.generation
        self._template_options = config.args.get("chat_template_kwargs") or {}
        self._rows_have_options = not Shape.of(config).trainer_rows.reads_only_prompts
        self._repairs_chats, self._separator = repairs_chats, separator

    def options_for_template(self, row: DataRow, prompt: object) -> dict[str, Any]:
        """The model gets its prompt as in training, where some trainers show it the row's tools."""
        takes_rows_options = self._repairs_chats and self._rows_have_options and isinstance(prompt, list)
        return self._template_options | (options_in(row) if takes_rows_options else {})

    def rendered_prompt(self, tokenizer: PreTrainedTokenizerBase, row: DataRow) -> tuple[str, bool]:
        """The text that the model continues, and whether the row's prompt is plain text."""
        prompt = prompt_and_reference(row, self._repairs_chats)[0]
        return render(prompt, tokenizer, **self.options_for_template(row, prompt)), isinstance(prompt, str)

    def __call__(self, writer: Writer, rows: list[DataRow], **options: Any) -> list[str]:
        """With `num_return_sequences`, each row has that many answers in a row."""
        progress_signal.beat()
        model, tokenizer = writer.model.eval(), writer.tokenizer
        prompts = [self.rendered_prompt(tokenizer, row) for row in rows]
        # A chat template writes the special tokens itself.
        tokenized = [tokenizer(text, add_special_tokens=is_plain) for text, is_plain in prompts]
        encoded = {key: [each[key] for each in tokenized] for key in ("input_ids", "attention_mask")}
        padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if not (width := max(map(len, encoded["input_ids"]))):
            raise InputError("An eval row's prompt is empty, so the model has nothing to go on from. Remove the row.")
        inputs = {
            key: torch.tensor([[filler] * (width - len(row)) + row for row in encoded[key]], device=writer.device)
            for key, filler in (("input_ids", padding), ("attention_mask", 0))
        }
        special_tokens = {"pad_token_id": padding}
        stops = stop_tokens(model, tokenizer) if self._repairs_chats else []
        if stops:  # The export stops at the same tokens.
            special_tokens["eos_token_id"] = stops
        with torch.no_grad(), writer.autocast(), guarded_sampling() as nan_flags:
            output = model.generate(**inputs, tokenizer=tokenizer, **special_tokens | self._options | options)
        if ranks.on_any(bool(nan_flags and torch.stack(nan_flags).any())):
            raise Diverged(f"{CANNOT_SAMPLE} at step {writer.step}")
        # Decoding skips a stop token only if the tokenizer calls that token special.
        answers = [[token for token in answer if token not in stops] for answer in output[:, width:].tolist()]
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        are_plain = [is_plain for _, is_plain in prompts for _ in range(len(texts) // len(prompts))]
        return [
            self.up_to_separator(text) if is_plain else text for text, is_plain in zip(texts, are_plain, strict=True)
        ]

    def up_to_separator(self, text: str) -> str:
        """After its answer, the model goes on to make up the next example."""
        if self._separator is None:
            return text
        end = text.find(self._separator, len(text) - len(text.lstrip()))
        return text if end < 0 else text[:end]
