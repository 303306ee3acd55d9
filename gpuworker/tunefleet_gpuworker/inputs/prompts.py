"""Extracts a row's prompt and its reference answer, for generating text."""

from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.data_utils import extract_prompt

from tunefleet_common.data.conversations import Messages, as_text, is_weightless, split_answer
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError

_BETWEEN_REFERENCES = " | "


def prompt_and_reference(row: DataRow, honours_weights: bool = True) -> tuple[str | Messages, str | None]:
    """The reference is one text, as a person would read it."""
    prompt, answer = prompt_and_answer(row, honours_weights)
    return prompt, _BETWEEN_REFERENCES.join(map(str, answer)) if isinstance(answer, list) else answer


def prompt_and_answer(row: DataRow, honours_weights: bool) -> tuple[str | Messages, str | list[Any] | None]:
    """The answer is what a `metrics.function` gets as the reference: a text, or the row's list of right answers.

    Of a whole chat, that is the last answer, or with `honours_weights` the last that has a weight.
    """
    row = {name: value for name, value in row.items() if value is not None}  # A mixture has all its files' columns.
    if "prompt" not in row and "chosen" in row:
        row = extract_prompt(row)
    if "prompt" in row:
        return row["prompt"], _answer_in(row)
    if "messages" not in row:
        raise InputError("metrics needs prompts to generate from, and the eval rows have no 'prompt' or 'messages'.")
    prompt, answer = split_answer(row["messages"])
    while honours_weights and answer and is_weightless(answer[0]) and split_answer(prompt)[1]:
        prompt, answer = split_answer(prompt)
    return prompt, as_text(answer) if answer else None


def _answer_in(row: DataRow) -> str | list[Any] | None:
    for name in ("completion", "chosen", "reference"):
        if (answer := row.get(name)) is not None:
            if not isinstance(answer, list):
                return str(answer)
            return as_text(answer) if all(isinstance(each, dict) for each in answer) else answer
    return None


def references_in(shape: Shape, row: DataRow, honours_weights: bool) -> list[str]:
    """The row's right answers. `reference` may be a list of texts, and an answer labelled undesirable is none."""
    row = {name: value for name, value in row.items() if value is not None}
    if "label" in shape.columns_read(row) and not row["label"]:
        return []
    answer = prompt_and_answer(row, honours_weights)[1]
    if answer is None or (answer == "" and row.get("reference") == []):
        return []
    return list(map(str, answer)) if isinstance(answer, list) else [answer]


def render(prompt: str | Messages, tokenizer: PreTrainedTokenizerBase, **options: Any) -> str:
    """The prompt as text for the model to continue."""
    if isinstance(prompt, str):
        return prompt
    return tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True, **options)
