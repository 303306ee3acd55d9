"""The base class of the adapters: what the fleet adds to any TRL trainer, and what each adapter must define."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from trl.data_utils import is_conversational

from tunefleet_common.data.rows import DataRow
from tunefleet_common.errors import InputError
from tunefleet_common.spec.catalog import FieldInfo
from tunefleet_common.spec.config import RunConfig
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.process.random_state import RandomState
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.training_state import Tally
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.divergence import LossWatch
from tunefleet_gpuworker.trainers.resumable import Resumable
from tunefleet_gpuworker.trainers.row_numbers import ROW_NUMBER, traced
from tunefleet_gpuworker.trainers.row_recording import RowRecording
from tunefleet_gpuworker.trainers.user_callbacks import UserCallbacks

_EVAL_NUMBERS = "eval numbers"


@dataclass(frozen=True)
class FleetInputs:
    """What an adapter takes beside TRL's own arguments."""

    data: Data
    callbacks: UserCallbacks
    warnings: list[str]
    run_key: str
    """Equal for runs with the same configuration on the same kind of device."""
    reference_key: str
    """The same, but only by the settings on which a reference's log-probabilities may depend, apart from the seed."""
    is_rebuild: bool
    tokenized_rows: dict[str, Dataset]
    """By "train" or "eval". The trainer uses the rows that an earlier build has left here, or adds its own."""
    rewritten_weights: list[torch.nn.Parameter]
    """The weights to which `trainer_kwargs` has written."""
    pins: Pins
    rng_after_new_head: RandomState | None
    """The generators once a reward model's new head has been drawn. None if the run has no new head."""


def _is_conversational(columns: tuple[str, ...], row: DataRow) -> bool:
    """Replaces TRL's test for a chat, which judges a row by any one known column, even a column that is not read.

    The process's hash seed picks the column, so a chat beside a plain `rejected` would fail now and then.
    """
    return next((is_conversational({name: row[name]}) for name in columns if name in row), False)


class FleetTrainer(Resumable, RowRecording, compat.TokenizingHook):
    """An adapter derives from this class first, and then from its TRL trainer."""

    trl_class: ClassVar[type[Trainer]]
    config_class: ClassVar[type[TrainingArguments]]
    chat_columns: ClassVar[tuple[str, ...]]
    """The first of these columns that a row has decides whether the row is a chat."""
    attributes_tied_to_start: ClassVar[tuple[str, ...]] = ()
    """The carried attributes that a clone drops if it changes more than the optimizer and the schedule."""
    args_skipped_by_check: ClassVar[tuple[str, ...]] = ()
    """The trainer's own arguments that `tunefleet check` leaves out, because they are slow."""
    args_for_long_prompts: ClassVar[Mapping[str, object]] = {}
    """The arguments with which a few-shot baseline's examples push no answer out of its row."""

    tally: Tally
    numbered_eval_set: tuple[Dataset, Sequence[int]] | None = None
    """The tokenized eval rows, and the place of each among the run's eval rows."""

    # What an adapter overrides

    @classmethod
    def default_args(cls, config: RunConfig) -> dict[str, object]:
        """The arguments for which the fleet has other defaults than TRL."""
        return {}

    @classmethod
    def field_overrides(cls) -> dict[str, FieldInfo]:
        """The fields of `config_class` whose type annotations do not say which values are valid."""
        return {}

    @classmethod
    def needs_reference(cls, config: RunConfig) -> bool:
        """Whether a full fine-tune needs a frozen copy of its starting model."""
        return False

    @classmethod
    def reads_model_while_built(cls, config: RunConfig) -> bool:
        """Whether building the trainer runs the model, which then needs its starting weights even for a restore."""
        return False

    @classmethod
    def set_up_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> None:
        """Does to the tokenizer what the TRL trainer does when it loads a tokenizer itself."""

    @property
    def steps_per_round(self) -> int:
        """After this many steps, the pattern of slow and fast steps repeats."""
        return 1

    @property
    def scores_only_answers(self) -> bool:
        """Whether the trainer's own metrics leave the prompts out, and so stay comparable if the prompts grow."""
        return True

    def rows_to_expect(self, rows: Dataset) -> int:
        """How many tokenized rows these rows give, if none is too long."""
        return len(rows)

    def preview(self) -> Iterator[str]:
        """The lines in which `tunefleet check` shows the first row as the model sees it."""
        raise NotImplementedError

    # What all adapters share

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        self.inputs, self.warnings, self.user_callbacks = inputs, inputs.warnings, inputs.callbacks
        given = {"train_dataset": inputs.data.train, "eval_dataset": inputs.data.eval}
        with (
            compat.replacing_chat_detection(self.trl_class, partial(_is_conversational, self.chat_columns)),
            compat.allowing_fsdp_on_a_cpu(),
        ):
            super().__init__(**self.arguments_to_pass(given | arguments))
        self.loss_watch = LossWatch(has_scaler=self.accelerator.scaler is not None)

    def arguments_to_pass(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {"callbacks": self.user_callbacks.listening()}

    def tokenized(
        self, rows: Dataset, name: str, args: TrainingArguments, packs: bool, tokenize: Callable[[Dataset], Dataset]
    ) -> Dataset:
        cache = self.inputs.tokenized_rows
        if name not in cache:
            with progress_signal.locked(self.inputs.data.lock):
                cache[name] = tokenize(rows)
        tokenized, limit = copy.copy(cache[name]), f"args.max_length ({args.max_length})"
        if len(tokenized) == 0:
            raise InputError(f"{limit} leaves no {name} row with anything to learn from. Raise it.")
        if (dropped := (expected := self.rows_to_expect(rows)) - len(tokenized)) > 0 and not packs:
            self.warnings.append(
                f"{limit} leaves {dropped} of the {expected} {name} rows with nothing to learn from, so TRL "
                "leaves them out. Raise it to keep them."
            )
        if rows is self.inputs.data.eval and not packs and self.has_trls_preparation():
            self._number_eval_rows(rows, tokenized, args, tokenize)
        return tokenized

    def has_trls_preparation(self) -> bool:
        return True

    def _number_eval_rows(
        self, rows: Dataset, tokenized: Dataset, args: TrainingArguments, tokenize: Callable[[Dataset], Dataset]
    ) -> None:
        is_shuffled = getattr(args, "shuffle_dataset", False)
        if len(tokenized) == len(rows) == self.rows_to_expect(rows) and not is_shuffled:
            self.numbered_eval_set = tokenized, range(len(rows))
            return
        cache = self.inputs.tokenized_rows
        if _EVAL_NUMBERS not in cache:
            with progress_signal.locked(self.inputs.data.lock):
                cache[_EVAL_NUMBERS] = traced(rows, tokenized, tokenize)
        if ROW_NUMBER in cache[_EVAL_NUMBERS].column_names:
            self.numbered_eval_set = tokenized, cache[_EVAL_NUMBERS][ROW_NUMBER][:]

    def eval_row_numbers(self) -> Sequence[int] | None:
        """For each row of the trainer's eval set, the run's eval row that it comes from. None if that is not known."""
        if (rows := self.inputs.data.eval) and self.eval_dataset is rows:
            return range(len(rows))
        if self.numbered_eval_set and self.numbered_eval_set[0] is self.eval_dataset:
            return self.numbered_eval_set[1]
        return None

    def get_train_dataloader(self) -> DataLoader[Any]:
        loader = super().get_train_dataloader()
        if len(loader) == 0:
            raise InputError(
                f"The {len(self.train_dataset)} train rows do not fill one batch. Add rows, or make the batch smaller."
            )
        return loader

    def training_step(self, *arguments: object) -> torch.Tensor:
        progress_signal.beat()
        counts_before = {name: len(values) for name, values in self.unlogged_values.items()}
        loss = super().training_step(*arguments)
        self.loss_watch.note_loss(self.state.global_step + 1, loss, 1 / self.current_gradient_accumulation_steps)
        for name, values in self.unlogged_values.items():
            for value in values[counts_before.get(name, 0) :]:
                if not math.isnan(value):  # TRL logs NaN for a value that does not apply to a batch.
                    self._add_to_tally(name, value, 1)
        return loss

    def prediction_step(self, *arguments: object, **keywords: object) -> object:
        progress_signal.beat()
        return super().prediction_step(*arguments, **keywords)

    def tally_losses(self, wait: bool) -> None:
        """Without `wait`, only the losses that have reached the host are added."""
        for loss, weight in self.loss_watch.take_losses(wait):
            self._add_to_tally("loss", loss, weight)

    def _add_to_tally(self, name: str, value: float, weight: float) -> None:
        total, count = self.tally.get(name, (0, 0))
        self.tally[name] = (total + value, count + weight)
