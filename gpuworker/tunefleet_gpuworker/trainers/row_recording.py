"""Records each row's result while TRL evaluates, from the values that TRL works out anyway."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import Trainer

from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.row_results import BatchResults


class _NotingSampler:
    """Stands in for a loader's batch sampler, and notes the batches of the latest pass."""

    def __init__(self, sampler: Any) -> None:
        self.wrapped = sampler
        self.batches: list[list[int]] = []

    def __iter__(self) -> Iterator[Iterable[int]]:
        self.batches = []
        for batch in self.wrapped:
            self.batches.append(list(batch))
            yield batch

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":  # While the loader is being copied.
            raise AttributeError(name)
        return getattr(self.wrapped, name)


@dataclass
class Recording:
    """One rank's part of an evaluation."""

    step: int
    batches: list[BatchResults] = field(default_factory=list)
    is_whole: bool = True
    """False once a batch could not be read."""
    is_in_order: bool = True
    """False if a user's collator may have mixed up the rows of a batch. The sums over all rows still hold."""


class RowRecording(Trainer):
    """An adapter says how to read a batch. List this class before the TRL trainer in a class's bases."""

    eval_recording: Recording | None = None
    """The latest evaluation of the trainer's eval set."""
    _noting_sampler: _NotingSampler | None = None
    """Set during such an evaluation."""
    _noted_eval_sampler: _NotingSampler | None = None

    # What an adapter overrides

    def watching_eval_batch(self) -> AbstractContextManager[list[compat.Variables]]:
        """Surrounds an eval batch. Afterwards the list has the variables of each call of TRL's loss function."""
        return compat.noting_loss_variables(self, self.trl_class)

    def read_eval_batch(
        self, variables: compat.Variables, loss: torch.Tensor, indices: list[int]
    ) -> BatchResults | None:
        """`loss` is what the evaluation takes as the batch's loss. A metric that the rows do not give is left out."""
        raise NotImplementedError

    @property
    def evaluations_per_row(self) -> int:
        return 1

    def is_collated_in_order(self, batch: Any, indices: list[int]) -> bool:
        """Asked only if the collator is the user's."""
        return False

    # The hooks

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader[Any]:
        loader = super().get_eval_dataloader(eval_dataset)
        if self._can_note_batches(loader):
            base = loader.base_dataloader
            if not isinstance(base.batch_sampler, _NotingSampler):  # A loader with persistent workers is kept.
                vars(base)["batch_sampler"] = _NotingSampler(base.batch_sampler)  # A DataLoader refuses `setattr`.
            self._noted_eval_sampler = base.batch_sampler
        return loader

    def _can_note_batches(self, loader: DataLoader[Any]) -> bool:
        if not isinstance(loader, DataLoaderShard) or loader.batch_sampler is None:
            return False
        return (loader.in_order or not loader.num_workers) and compat.loads_eval_set(self, loader)

    def evaluation_loop(self, dataloader: DataLoader[Any], *arguments: Any, **keywords: Any) -> Any:
        sampler = getattr(getattr(dataloader, "base_dataloader", None), "batch_sampler", None)
        if (
            keywords.get("metric_key_prefix", "eval") != "eval"
        ):  # A callback or a user's class evaluates something else.
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        is_noted = sampler is not None and sampler is self._noted_eval_sampler
        self.eval_recording = Recording(self.state.global_step, is_whole=is_noted)
        self._noting_sampler = sampler if is_noted else None
        try:
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._noting_sampler = None

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        recording, sampler = self.eval_recording, self._noting_sampler
        if not (recording and recording.is_whole and sampler is not None):
            return super().prediction_step(model, inputs, *arguments, **keywords)
        tokens = inputs.get("input_ids") if hasattr(inputs, "get") else None
        with self.watching_eval_batch() as calls:
            outputs = super().prediction_step(model, inputs, *arguments, **keywords)
        try:
            indices = sampler.batches[len(recording.batches)]
            is_plain = len(calls) == 1 and (tokens is None or _is_given(tokens, calls[0]))
            results = self.read_eval_batch(calls[0], outputs[0], indices) if is_plain else None
            if results and all(len(rows) == len(indices) for rows in results.statistics.values()):
                results.indices = indices
                recording.batches.append(results)
                recording.is_in_order &= self._has_trls_collator() or self.is_collated_in_order(inputs, indices)
            else:
                recording.is_whole = False
        except Exception:  # noqa: BLE001 - Users' code may give a batch any form, and the run must go on.
            print(f"The eval rows' results are not kept:\n{traceback.format_exc()}")
            recording.is_whole = False
        return outputs

    def _has_trls_collator(self) -> bool:
        return getattr(self.data_collator, "__module__", "").startswith("trl.")


def _is_given(tokens: torch.Tensor, variables: compat.Variables) -> bool:
    """Whether TRL's loss function got the batch's own tokens. A user's class may have changed them."""
    given = variables["inputs"]["input_ids"]
    return given is tokens or torch.equal(given, tokens.to(given.device))
