"""The lines in which `tunefleet check` shows each file of a mixture."""

import json
from collections.abc import Iterator

import torch
from datasets import Dataset
from trl import SFTTrainer

from tunefleet_common.data.mixing import repeated_count
from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import shortened
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.inputs.mixture_tables import FileShare
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.mixed_forms import only_tokenizing, treating_rows_like
from tunefleet_gpuworker.trainers.preview import indented, marked_sequences


def mixture_preview(config: RunConfig, data: Data, trainer: FleetTrainer) -> Iterator[str]:
    """`config` is the run's own. `data` may have been cut down to fewer rows for the check."""
    for position, file in enumerate(data.files):
        yield _counts(config, file)
        if file.first_train_row is None:
            continue
        first = data.parts[position].train.take(1) if data.parts else data.train.select([file.first_train_row])
        name = f"first train row of {file.name}"
        if isinstance(trainer, SFTTrainer) and not (trainer.args.dataset_kwargs or {}).get("skip_prepare_dataset"):
            yield from marked_sequences(trainer.processing_class, _tokens(trainer, first, f"file {position}"), [name])
        else:
            row = first[0]
            yield f"The {name}:"
            for column in Shape.of(config).columns_read(row) or row:
                yield indented(f"{column}: {shortened(json.dumps(row[column], ensure_ascii=False, default=str))}")


def _counts(config: RunConfig, file: FileShare) -> str:
    text = f"{file.name} has {file.rows:,} row{'s' * (file.rows != 1)}"
    if file.held_out:
        text += f", of which {file.held_out:,} {'is' if file.held_out == 1 else 'are'} held out"
    split, limit = ("train", "limit") if file.is_train else ("eval", "eval_limit")
    given = repeated_count(file.rows - file.held_out, file.repeat)
    before_limit = f", before data.{limit}" if getattr(config.data, limit) else ""
    return f"{text}. With repeat {file.repeat:g} it gives {given:,} {split} row{'s' * (given != 1)}{before_limit}."


def _tokens(trainer: SFTTrainer, rows: Dataset, name: str) -> dict[str, torch.Tensor]:
    """The row's tokens and labels, before `max_length` and packing."""
    with treating_rows_like(trainer, trainer.args, rows[0]):
        args = only_tokenizing(trainer.args)
        row = compat.prepare_other_rows(trainer, rows, args, name)[0]
    return {column: torch.tensor([row[column]]) for column in ("input_ids", "labels")}
