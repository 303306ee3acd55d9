"""Generates an answer to each eval prompt, and has the built-in metrics and the user's function score them."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy
import torch
from datasets import Dataset

from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Sample
from tunefleet_common.protocol.predictions import RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.objectives import DISTINCT_TEXTS
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_gpuworker.inputs.chat_template import options_in
from tunefleet_gpuworker.inputs.function_signatures import column_for, named_parameters
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, references_in, render
from tunefleet_gpuworker.models.end_of_turn import stop_tokens
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run import builtin_metrics
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.divergence import CANNOT_SAMPLE, Diverged, guarded_sampling

SAMPLES = 4
_SAMPLE_CHARACTERS = 2000
_MANY_PROMPTS, _FEW_TEXTS_SHARE = 16, 0.25
_DEFAULTS = {"max_new_tokens": 128, "do_sample": False, "use_cache": True}


@dataclass
class Generated:
    """Only rank 0 has more than the values."""

    values: dict[str, float]
    texts: list[str] = field(default_factory=list)
    statistics: dict[str, RowStatistics] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class GenerationMetrics:
    def __init__(
        self, config: RunConfig, function: Callable[..., Any] | None, rows: Dataset, repairs_chats: bool
    ) -> None:
        assert config.metrics is not None
        self._function, self._rows, self._repairs_chats = function, rows, repairs_chats
        self._name = config.metrics.function.call if config.metrics.function else ""
        self._builtin, self._shape = list(dict.fromkeys(config.metrics.builtin)), Shape.of(config)
        self._options = _DEFAULTS | config.metrics.generation
        self._template_options = config.args.get("chat_template_kwargs") or {}
        self._rows_have_options = not self._shape.trainer_rows.reads_only_prompts
        parameters = itertools.islice(named_parameters(function).items(), 2, None) if function else ()
        columns = {name: column_for(name, parameter, rows.column_names, self._name) for name, parameter in parameters}
        self._columns = {name: column for name, column in columns.items() if column}
        prompt_and_reference(rows[0])
        if self._builtin and not any(references_in(self._shape, row, repairs_chats) for row in rows):
            raise InputError(
                "metrics.builtin compares the generated text with a right answer, and no eval row has one. Give the "
                "rows a 'completion' or a 'reference'."
            )

    def __call__(self, trainer: FleetTrainer) -> Generated:
        rows = list(self._rows)
        pairs = [prompt_and_reference(row, self._repairs_chats) for row in rows]
        prompts, references = map(list, zip(*pairs, strict=True))
        first_rows = self._first_rows(rows, prompts)
        # Without built-in metrics each row gets a text of its own, which differs from its twins' if it is sampled.
        sources = first_rows if self._builtin else range(len(rows))
        wanted, size = list(dict.fromkeys(sources)), trainer.args.per_device_eval_batch_size
        batches = [[rows[number] for number in wanted[at : at + size]] for at in range(0, len(wanted), size)]
        by_row = dict(zip(wanted, self._generate_all(trainer, batches), strict=True))
        if not ranks.is_leader():
            return Generated(ranks.from_leader({}))
        texts = [by_row[source] for source in sources]
        samples = [
            Sample(
                step=trainer.state.global_step,
                prompt=as_text(prompts[number])[-_SAMPLE_CHARACTERS:],
                prediction=texts[number][:_SAMPLE_CHARACTERS],
                reference=references[number] and references[number][:_SAMPLE_CHARACTERS],
            )
            for number in wanted[:SAMPLES]
        ]
        for sample in samples:
            print(f"Sample at step {sample.step}\n  prompt:     {sample.prompt!r}\n  prediction: {sample.prediction!r}")
            print(f"  reference:  {sample.reference!r}")
        statistics = self._builtin_statistics(rows, texts, first_rows)
        distinct = len({texts[number] for number in first_rows})
        values = self._values(statistics, texts)
        values.setdefault(DISTINCT_TEXTS, distinct)
        print(values)
        warnings = _on_few_texts(distinct, [references[number] for number in dict.fromkeys(first_rows)])
        return Generated(ranks.from_leader(values), texts, statistics, samples, warnings)

    def _first_rows(self, rows: list[DataRow], prompts: list[Any]) -> list[int]:
        """For each row, the first row that has the same prompt."""
        seen: dict[str, int] = {}
        keys = [
            json.dumps([prompt, self._options_for_template(row, prompt, self._repairs_chats)], default=str)
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        return [seen.setdefault(key, number) for number, key in enumerate(keys)]

    def _builtin_statistics(
        self, rows: list[DataRow], texts: list[str], first_rows: list[int]
    ) -> dict[str, RowStatistics]:
        """A prompt counts once, at its first row, with the references of all its rows."""
        references: list[list[str]] = [[] for _ in rows]
        for row, first in zip(rows, first_rows, strict=True) if self._builtin else ():
            references[first] += references_in(self._shape, row, self._repairs_chats)
        names = self._builtin if any(references) else []
        return {f"eval_{name}": builtin_metrics.statistics_of(name, texts, references) for name in names}

    def _values(self, statistics: dict[str, RowStatistics], texts: list[str]) -> dict[str, float]:
        values = self.score_rows(texts, range(len(texts))) if self._function else {}
        for name in values.keys() & statistics.keys():
            raise InputError(f"{self._name} returned '{name}', which metrics.builtin has too. Rename or remove one.")
        sums = {name: numpy.sum(rows.values, axis=0) for name, rows in statistics.items()}
        return {name: float(scores_from(statistics[name].formula, sums[name])) for name in sums} | values

    def _generate_all(self, trainer: FleetTrainer, batches: list[list[DataRow]]) -> list[str]:
        """The ranks take the batches in turn. Under FSDP they generate in step, so a rank left over repeats a batch."""
        texts: list[str] = []
        for first in range(0, len(batches), ranks.count()):
            answers = self._generate(trainer, batches[min(first + ranks.own(), len(batches) - 1)])
            texts += itertools.chain(*ranks.gather(answers)[: len(batches) - first])
        return texts

    def keep_first(self, count: int) -> None:
        self._rows = self._rows.take(min(count, len(self._rows)))

    def try_first(self, trainer: FleetTrainer) -> tuple[str, dict[str, float]]:
        """Generates a short answer to the first prompt, and returns it with its scores."""
        rows = [self._rows[0]]
        texts = self._generate(trainer, rows, max_new_tokens=8, min_new_tokens=None)
        return texts[0], self._values(self._builtin_statistics(rows, texts, [0]), texts)

    @cached_property
    def _references(self) -> list[str | None]:
        return [prompt_and_reference(row, self._repairs_chats)[1] for row in self._rows]

    def score_rows(self, texts: list[str], rows: Sequence[int]) -> dict[str, float]:
        """Calls the user's function on the rows with these numbers, which may repeat. `texts` has each row's text."""
        assert self._function is not None
        columns = {name: list(self._rows[column][: len(texts)]) for name, column in self._columns.items()}
        chosen = {name: [values[row] for row in rows] for name, values in columns.items()}
        result = self._function([texts[row] for row in rows], [self._references[row] for row in rows], **chosen)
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


def _on_few_texts(distinct: int, references: list[str | None]) -> list[str]:
    """`references` has one for each prompt. A task with few right answers, as with classes, needs few texts."""
    expected = len(set(references) - {None}) + references.count(None)
    if expected < _MANY_PROMPTS or distinct > expected * _FEW_TEXTS_SHARE:
        return []
    return [
        f"A run's model gives {int(expected * _FEW_TEXTS_SHARE)} or fewer distinct texts for the {len(references)} "
        f"eval prompts, so it largely ignores them, whatever its score. See each run's {DISTINCT_TEXTS}."
    ]
