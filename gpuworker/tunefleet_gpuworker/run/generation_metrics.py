"""Generates an answer to each eval prompt, and has the user's function score them."""

import itertools
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from datasets import Dataset

from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Sample
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.chat_template import options_in
from tunefleet_gpuworker.inputs.function_signatures import column_for, named_parameters
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, render
from tunefleet_gpuworker.models.end_of_turn import stop_tokens
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.divergence import CANNOT_SAMPLE, Diverged, guarded_sampling

SAMPLES = 4
_SAMPLE_CHARACTERS = 2000
_DEFAULTS = {"max_new_tokens": 128, "do_sample": False, "use_cache": True}


class GenerationMetrics:
    def __init__(self, config: RunConfig, function: Callable[..., Any], rows: Dataset) -> None:
        assert config.metrics is not None
        self._function, self._rows, self._name = function, rows, config.metrics.function.call
        self._options = _DEFAULTS | config.metrics.generation
        self._template_options = config.args.get("chat_template_kwargs") or {}
        self._rows_have_options = not Shape.of(config).trainer_rows.reads_only_prompts
        parameters = itertools.islice(named_parameters(function).items(), 2, None)
        columns = {name: column_for(name, parameter, rows.column_names, self._name) for name, parameter in parameters}
        self._columns = {name: column for name, column in columns.items() if column}
        prompt_and_reference(rows[0])

    def __call__(self, trainer: FleetTrainer) -> tuple[dict[str, float], list[Sample]]:
        rows = list(self._rows)
        pairs = [prompt_and_reference(row, trainer.inputs.pins.repairs_chats) for row in rows]
        prompts, references = map(list, zip(*pairs, strict=True))
        size, step = trainer.args.per_device_eval_batch_size, trainer.state.global_step
        predictions = self._generate_all(trainer, [rows[at : at + size] for at in range(0, len(rows), size)])
        if not ranks.is_leader():
            return ranks.from_leader({}), []
        samples = [
            Sample(
                step=step,
                prompt=as_text(prompt)[-_SAMPLE_CHARACTERS:],
                prediction=prediction[:_SAMPLE_CHARACTERS],
                reference=reference and reference[:_SAMPLE_CHARACTERS],
            )
            for prompt, prediction, reference in zip(prompts[:SAMPLES], predictions, references, strict=False)
        ]
        for sample in samples:
            print(f"Sample at step {step}\n  prompt:     {sample.prompt!r}\n  prediction: {sample.prediction!r}")
            print(f"  reference:  {sample.reference!r}")
        print(values := self.score(predictions, references))
        return ranks.from_leader(values), samples

    def _generate_all(self, trainer: FleetTrainer, batches: list[list[DataRow]]) -> list[str]:
        """The ranks take the batches in turn. Under FSDP they generate in step, so a rank left over repeats a batch."""
        texts: list[str] = []
        for first in range(0, len(batches), ranks.count()):
            answers = self._generate(trainer, batches[min(first + ranks.own(), len(batches) - 1)])
            texts += itertools.chain(*ranks.gather(answers)[: len(batches) - first])
        return texts

    def keep_first(self, count: int) -> None:
        self._rows = self._rows.take(min(count, len(self._rows)))

    def try_first(self, trainer: FleetTrainer) -> tuple[str, str | None]:
        """Generates a short answer to the first prompt, and returns it with the reference answer."""
        row = self._rows[0]
        return self._generate(trainer, [row], max_new_tokens=8, min_new_tokens=None)[0], prompt_and_reference(row)[1]

    def score(self, predictions: list[str], references: list[Any]) -> dict[str, float]:
        """Scores the predictions, which belong to the first `len(predictions)` rows."""
        columns = {name: list(self._rows[column][: len(predictions)]) for name, column in self._columns.items()}
        result = self._function(predictions, references, **columns)
        values = dict(result) if isinstance(result, Mapping) else {}
        values = {key: value.item() if getattr(value, "shape", None) == () else value for key, value in values.items()}
        if not values or not all(isinstance(value, Real) for value in values.values()):
            raise InputError(f"{self._name} returned {result!r:.100}. Make it return a dict of numbers.")
        if {"loss", "eval_loss"} & values.keys():
            raise InputError(f"{self._name} returned a 'loss', which would hide TRL's eval_loss. Rename it.")
        return {f"eval_{str(key).removeprefix('eval_')}": float(value) for key, value in values.items()}

    def _options_for_template(self, row: DataRow, prompt: object, repairs_chats: bool) -> dict[str, Any]:
        """The model gets its prompt as in training, where some trainers show it the row's tools."""
        takes_rows_options = repairs_chats and self._rows_have_options and isinstance(prompt, list)
        return self._template_options | (options_in(row) if takes_rows_options else {})

    def _generate(self, trainer: FleetTrainer, rows: list[DataRow], **options: Any) -> list[str]:
        model, tokenizer = trainer.model.eval(), trainer.processing_class
        repairs_chats = trainer.inputs.pins.repairs_chats
        prompts = [prompt_and_reference(row, repairs_chats)[0] for row in rows]
        texts = [
            render(prompt, tokenizer, **self._options_for_template(row, prompt, repairs_chats))
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        # A chat template writes the special tokens itself.
        tokenized = [
            tokenizer(text, add_special_tokens=isinstance(prompt, str))
            for text, prompt in zip(texts, prompts, strict=True)
        ]
        encoded = {key: [each[key] for each in tokenized] for key in ("input_ids", "attention_mask")}
        padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        width, device = max(map(len, encoded["input_ids"])), trainer.args.device
        inputs = {
            key: torch.tensor([[filler] * (width - len(row)) + row for row in encoded[key]], device=device)
            for key, filler in (("input_ids", padding), ("attention_mask", 0))
        }
        special_tokens = {"pad_token_id": padding}
        if stops := stop_tokens(model, tokenizer) if repairs_chats else []:  # The export stops at the same tokens.
            special_tokens["eos_token_id"] = stops
        with torch.no_grad(), trainer.accelerator.autocast(), guarded_sampling() as nan_flags:
            output = model.generate(**inputs, tokenizer=tokenizer, **special_tokens | self._options | options)
        if ranks.on_any(bool(nan_flags and torch.stack(nan_flags).any())):
            raise Diverged(f"{CANNOT_SAMPLE} at step {trainer.state.global_step}")
        # Decoding skips a stop token only if the tokenizer calls that token special.
        answers = [[token for token in answer if token not in stops] for answer in output[:, width:].tolist()]
        return tokenizer.batch_decode(answers, skip_special_tokens=True)
