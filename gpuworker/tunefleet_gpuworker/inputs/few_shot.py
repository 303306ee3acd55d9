"""Puts solved examples from the train rows before each eval prompt, for a few-shot baseline."""

import itertools
import random
from dataclasses import dataclass, replace

from datasets import Dataset

from tunefleet_common.data.conversations import Messages, as_text
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.spec.strict import digest
from tunefleet_gpuworker.inputs.arrow_tables import cached_table
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference, references_in
from tunefleet_gpuworker.inputs.row_survey import each_row
from tunefleet_gpuworker.trainers import compat

_MOST_DRAWS = 10_000
_PROMPT_COLUMNS = (("prompt",), ("messages",), ("chosen", "rejected"))
"""The first of these that a row has begins with its prompt."""


@dataclass(frozen=True)
class _Example:
    prompt: str | Messages
    answer: str

    def as_turns(self) -> Messages:
        turns = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        return [*_after_system(turns), {"role": "assistant", "content": self.answer}]


def with_examples(shape: Shape, data: Data, count: int) -> Data:
    """The same eval rows in the same order, each with the same `count` examples before its prompt."""
    assert data.eval is not None
    if not all(map(_prompt_columns, each_row(data.eval))):
        raise InputError("few_shot puts examples before a prompt, and some eval rows have no 'prompt' or 'messages'.")
    examples = _draw(shape, data.train, data.eval, count)
    separators = ("\n\n" + "---\n\n" * repeats for repeats in itertools.count())
    separator = next(each for each in separators if not any(each in example.answer for example in examples))

    def prompted(part: Data) -> Data:
        return replace(part, eval=_rewritten(part, part.eval, examples, separator)) if part.eval else part

    parts = list(map(prompted, data.parts))
    return replace(prompted(data), parts=parts, eval_without_examples=data.eval, example_separator=separator)


def _draw(shape: Shape, train: Dataset, held_out: Dataset, count: int) -> list[_Example]:
    """Always the same rows, with different prompts. An eval prompt among them would give its answer away."""
    taken = {as_text(prompt_and_reference(row)[0]) for row in each_row(held_out)}
    examples: list[_Example] = []
    for number in random.Random(0).sample(range(len(train)), min(len(train), _MOST_DRAWS)):
        if not _prompt_columns(row := train[number]):
            continue
        prompt, answers = prompt_and_reference(row)[0], references_in(shape, row, honours_weights=True)
        if answers and answers[0].strip() and as_text(prompt) not in taken:
            taken.add(as_text(prompt))
            examples.append(_Example(prompt, answers[0]))
        if len(examples) == count:
            return examples
    raise InputError(
        f"few_shot needs {count} train rows with an answer, whose prompts differ from each other and from the eval "
        f"prompts. There are {len(examples)}. An answer is a 'completion', 'chosen' or 'reference', or ends a chat."
    )


def _prompt_columns(row: DataRow) -> tuple[str, ...]:
    return next((names for names in _PROMPT_COLUMNS if row.get(names[0]) is not None), ())


def _after_system(turns: Messages) -> Messages:
    return list(itertools.dropwhile(lambda turn: turn["role"] in ("system", "developer"), turns))


def _preceded(content: str | Messages, examples: list[_Example], separator: str) -> str | Messages:
    if isinstance(content, str):  # A prompt and its answer are joined as for training, with nothing in between.
        return separator.join([*(as_text(each.prompt) + each.answer for each in examples), content])
    own = _after_system(content)
    return [*content[: len(content) - len(own)], *(turn for each in examples for turn in each.as_turns()), *own]


def _rewritten(data: Data, rows: Dataset, examples: list[_Example], separator: str) -> Dataset:
    def prompted(row: DataRow) -> DataRow:
        return row | {name: _preceded(row[name], examples, separator) for name in _prompt_columns(row)}

    path = data.folder / f"eval-{digest(compat.fingerprint(rows), repr(examples))}.arrow"
    return cached_table(path, map(prompted, each_row(rows)))
