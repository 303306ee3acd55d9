"""Has a model answer each eval prompt, and has the built-in metrics and the user's function score the answers."""

import copy
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy
from datasets import Dataset

from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Sample
from tunefleet_common.protocol.predictions import RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.objectives import DISTINCT_TEXTS
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.function_signatures import column_for, named_parameters
from tunefleet_gpuworker.inputs.prompts import prompt_and_answer, prompt_and_reference, references_in
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.run import builtin_metrics
from tunefleet_gpuworker.run.text_generation import TextGeneration, Writer
from tunefleet_gpuworker.trainers.base import FleetTrainer

SAMPLES = 4
_SAMPLE_CHARACTERS = 2000
_MANY_PROMPTS, _FEW_TEXTS_SHARE = 16, 0.25

Texts = Sequence[str | None]
"""The text of each eval row. None for a row whose prompt has not been answered yet."""


@dataclass
class Generated:
    """Only rank 0 has more than the values."""

    values: dict[str, float]
    texts: list[str | None] = field(default_factory=list)
    statistics: dict[str, RowStatistics] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def function_metrics(self) -> list[str]:
        """The names of the values that the user's function returned."""
        return sorted(self.values.keys() - self.statistics.keys() - {DISTINCT_TEXTS})


class GenerationMetrics:
    def __init__(self, config: RunConfig, function: Callable[..., Any] | None, data: Data, repairs_chats: bool) -> None:
        assert config.metrics is not None and data.eval is not None
        self.rows: Dataset = data.eval
        self._rows_as_given: Dataset = data.eval_as_given
        self._answers_per_row: int = config.metrics.answers_per_row
        self.generate = TextGeneration(config, repairs_chats, data.example_separator)
        self._function, self._repairs_chats = function, repairs_chats
        self._name = config.metrics.function.call if config.metrics.function else ""
        self._builtin, self._shape = list(dict.fromkeys(config.metrics.builtin)), Shape.of(config)
        parameters = itertools.islice(named_parameters(function).items(), 2, None) if function else ()
        columns = {name: column_for(name, each, self.rows.column_names, self._name) for name, each in parameters}
        self._columns = {name: column for name, column in columns.items() if column}
        prompt_and_reference(self.rows[0])
        if self._builtin and not any(references_in(self._shape, row, repairs_chats) for row in self.rows):
            raise InputError(
                "metrics.builtin compares the generated text with a right answer, and no eval row has one. Give the "
                "rows a 'completion' or a 'reference'."
            )

    def __call__(self, trainer: FleetTrainer) -> Generated:
        # Without built-in metrics each row gets a text of its own, which differs from its twins' if it is sampled.
        sources = self.first_rows if self._builtin else range(len(self.rows))
        wanted, size = list(dict.fromkeys(sources)), trainer.args.per_device_eval_batch_size
        batches = [wanted[at : at + size] for at in range(0, len(wanted), size)]
        answers = self._generate_all(Writer.of(trainer), batches)
        by_row = dict(zip(wanted, answers[:: self._answers_per_row], strict=True))
        if not ranks.is_leader():
            return Generated(ranks.from_leader({}))
        generated = self.scored([by_row[source] for source in sources], wanted, trainer.state.global_step, answers)
        ranks.from_leader(generated.values)
        return generated

    def scored(self, texts: Texts, answered: Sequence[int], step: int, answers: Sequence[str] = ()) -> Generated:
        """Scores the rows that have a text. The first few of the rows in `answered` become the samples.

        With `num_return_sequences`, `texts` has each row's first answer, and the user's function gets all `answers`.
        """
        samples = [self._sample(number, texts[number] or "", step) for number in answered[:SAMPLES]]
        for sample in samples:
            print(f"Sample at step {sample.step}\n  prompt:     {sample.prompt!r}\n  prediction: {sample.prediction!r}")
            print(f"  reference:  {sample.reference!r}")
        statistics = self._builtin_statistics(texts)
        firsts = [number for number in dict.fromkeys(self.first_rows) if texts[number] is not None]
        distinct = len({texts[number] for number in firsts})
        values = self._values(statistics, texts, answers)
        values.setdefault(DISTINCT_TEXTS, distinct)
        print(values)
        references = [self._references[number] for number in firsts]
        warnings = _on_few_texts(distinct, [None if each is None else str(each) for each in references])
        return Generated(values, list(texts), statistics, samples, warnings)

    def _sample(self, number: int, text: str, step: int) -> Sample:
        prompt, reference = prompt_and_reference(self.rows[number], self._repairs_chats)
        return Sample(
            step=step,
            prompt=as_text(prompt)[-_SAMPLE_CHARACTERS:],
            prediction=text[:_SAMPLE_CHARACTERS],
            reference=reference and reference[:_SAMPLE_CHARACTERS],
        )

    @cached_property
    def first_rows(self) -> list[int]:
        """For each row, the first row that has the same prompt."""
        seen: dict[str, int] = {}
        return [seen.setdefault(self._prompt_key(row), number) for number, row in enumerate(self.rows)]

    def _prompt_key(self, row: DataRow) -> str:
        prompt = prompt_and_reference(row, self._repairs_chats)[0]
        return json.dumps([prompt, self.generate.options_for_template(row, prompt)], default=str)

    def _builtin_statistics(self, texts: Texts) -> dict[str, RowStatistics]:
        """A prompt counts once, at its first row, with the references of all its rows."""
        references: list[list[str]] = [[] for _ in texts]
        for row, first, text in zip(self.rows, self.first_rows, texts, strict=False) if self._builtin else ():
            references[first] += [] if text is None else references_in(self._shape, row, self._repairs_chats)
        names, written = self._builtin if any(references) else [], [text or "" for text in texts]
        return {f"eval_{name}": builtin_metrics.statistics_of(name, written, references) for name in names}

    def _values(self, statistics: dict[str, RowStatistics], texts: Texts, answers: Sequence[str]) -> dict[str, float]:
        if self._answers_per_row > 1:
            return self._call_function(answers, range(len(texts)))
        values = self.score_rows(texts, range(len(texts))) if self._function else {}
        for name in values.keys() & statistics.keys():
            raise InputError(f"{self._name} returned '{name}', which metrics.builtin has too. Rename or remove one.")
        sums = {name: numpy.sum(rows.values, axis=0) for name, rows in statistics.items()}
        return {name: float(scores_from(statistics[name].formula, sums[name])) for name in sums} | values

    def _generate_all(self, writer: Writer, batches: list[list[int]]) -> list[str]:
        """The ranks take the batches in turn. Under FSDP they generate in step, so a rank left over repeats a batch."""
        texts: list[str] = []
        for first in range(0, len(batches), ranks.count()):
            batch = batches[min(first + ranks.own(), len(batches) - 1)]
            answers = self.generate(writer, [self.rows[number] for number in batch])
            texts += itertools.chain(*ranks.gather(answers)[: len(batches) - first])
        return texts

    def on_rows(self, numbers: Sequence[int]) -> "GenerationMetrics":
        """The same metrics on only these of the eval rows."""
        part = copy.copy(self)
        part.rows = self.rows.select(numbers, keep_in_memory=True)
        part._rows_as_given = self._rows_as_given.select(numbers, keep_in_memory=True)
        for name in ("first_rows", "_references"):
            vars(part).pop(name, None)
        return part

    def try_first(self, writer: Writer) -> tuple[str, dict[str, float]]:
        """Generates a short answer to the first prompt, and returns it with its scores."""
        answers = self.generate(writer, [self.rows[0]], max_new_tokens=8, min_new_tokens=None)
        return answers[0], self._values(self._builtin_statistics(answers[:1]), answers[:1], answers)

    @cached_property
    def _references(self) -> list[str | list[Any] | None]:
        return [prompt_and_answer(row, self._repairs_chats)[1] for row in self.rows]

    def score_rows(self, texts: Texts, rows: Sequence[int]) -> dict[str, float]:
        """Calls the user's function on those of the rows with these numbers that have a text."""
        rows = [row for row in rows if texts[row] is not None]
        return self._call_function([texts[row] for row in rows], rows)

    def _call_function(self, answers: Texts, rows: Sequence[int]) -> dict[str, float]:
        """The function does not see a few-shot baseline's examples, so it scores all runs on the same input."""
        assert self._function is not None
        end = max(rows, default=0) + 1
        columns = {name: list(self._rows_as_given[column][:end]) for name, column in self._columns.items()}
        chosen = {name: [values[row] for row in rows] for name, values in columns.items()}
        result = self._function(list(answers), [self._references[row] for row in rows], **chosen)
        values = dict(result) if isinstance(result, Mapping) else {}
        values = {key: value.item() if getattr(value, "shape", None) == () else value for key, value in values.items()}
        if not values or not all(isinstance(value, Real) for value in values.values()):
            raise InputError(f"{self._name} returned {result!r:.100}. Make it return a dict of numbers.")
        if {"loss", "eval_loss"} & values.keys():
            raise InputError(f"{self._name} returned a 'loss', which would hide TRL's eval_loss. Rename it.")
        return {f"eval_{str(key).removeprefix('eval_')}": float(value) for key, value in values.items()}


def _on_few_texts(distinct: int, references: list[str | None]) -> list[str]:
    """`references` has one for each prompt. A task with few right answers, as with classes, needs few texts."""
    expected = len(set(references) - {None}) + references.count(None)
    if expected < _MANY_PROMPTS or distinct > expected * _FEW_TEXTS_SHARE:
        return []
    return [
        f"A run's model gives {int(expected * _FEW_TEXTS_SHARE)} or fewer distinct texts for the {len(references)} "
        f"eval prompts, so it largely ignores them, whatever its score. See each run's {DISTINCT_TEXTS}."
    ]
