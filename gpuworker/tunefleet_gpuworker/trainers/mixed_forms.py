"""Lets SFT train on a mixture of files whose rows have different forms.

TRL decides by the first row whether to add an end token and whether the prompt counts towards the loss. So it
tokenizes each file by itself here. It then cuts, packs and shuffles the tokens of all the files together.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from datasets import Dataset, Features, List, Value, concatenate_datasets
from trl import SFTConfig, SFTTrainer

from tunefleet_common.data.rows import DataRow
from tunefleet_common.errors import InputError
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.compat import PrepareRows
from tunefleet_gpuworker.trainers.row_numbers import ROW_NUMBER

_TOKENS = Features({"input_ids": List(Value("int64")), "labels": List(Value("int64"))})
_OF_TOKENS = {*_TOKENS, "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"}


def _is_chat(row: DataRow) -> bool:
    return isinstance(row.get("prompt", row.get("messages")), list)


def _taking_rows_for_chats(are_chats: bool) -> AbstractContextManager[object]:
    return compat.replacing_chat_detection(SFTTrainer, lambda _: are_chats)


def only_tokenizing(args: SFTConfig) -> SFTConfig:
    """A copy with which TRL keeps all rows, whole and in order."""
    args = copy.copy(args)
    args.max_length, args.shuffle_dataset = None, False
    return args


@contextmanager
def treating_rows_like(trainer: SFTTrainer, args: SFTConfig, row: DataRow) -> Iterator[None]:
    """Makes the decisions that TRL would make for data that begins with `row`."""
    before = trainer.completion_only_loss
    if args.completion_only_loss is None:
        trainer.completion_only_loss = "prompt" in row and "completion" in row
    try:
        with _taking_rows_for_chats(_is_chat(row)):
            yield
    finally:
        trainer.completion_only_loss = before


class MixedForms(compat.MixtureHooks):
    """Comes after `FleetTrainer` in an adapter's bases, so that the result is cached like any tokenized rows."""

    def __init__(self, **arguments: Any) -> None:
        data: Data = self.inputs.data
        # TRL sets up the template and the stop tokens for chats only if the first row is one.
        has_chats = any(_is_chat(rows[0]) for part in data.parts for rows in (part.train, part.eval) if rows)
        with _taking_rows_for_chats(has_chats) if data.parts else nullcontext():
            super().__init__(**arguments)
        plain = [str(part.name) for part in data.parts if part.train and not _is_chat(part.train[0])]
        if plain and self.args.assistant_only_loss:
            self.warnings.append(
                f"args.assistant_only_loss holds only for chats, so the rows of {', '.join(plain)} are trained on as "
                "they would be without it."
            )

    def prepared_by_file(
        self, dataset: Dataset, args: SFTConfig, packs: bool, name: str, prepare: PrepareRows, finish: PrepareRows
    ) -> Dataset:
        data: Data = self.inputs.data
        if not data.parts or name not in ("train", "eval"):
            return prepare(dataset, args, packs)
        if dataset is not getattr(data, name) and ROW_NUMBER not in dataset.column_names:
            raise InputError(
                f"The trainer's class changes the {name} rows before TRL tokenizes them, which does not work on a "
                "mixture of several forms. Give the files one form, with a format in their entries."
            )
        tokenized = []
        for rows in filter(None, (getattr(part, name) for part in data.parts)):
            with treating_rows_like(self, args, rows[0]):
                tokens = prepare(rows, only_tokenizing(args), False)
            tokenized.append(tokens.select_columns(list(_TOKENS)).cast(_TOKENS))
        joined = concatenate_datasets(tokenized)
        others = [column for column in dataset.column_names if column not in _OF_TOKENS]
        if others and len(joined) == len(dataset):  # A user's collator may read them, and a user's class may drop rows.
            joined = concatenate_datasets([joined, dataset.select_columns(others)], axis=1)
        return finish(joined, args, packs)
