"""TRL's trainers with what the fleet adds to them. All three take one path."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from datasets.fingerprint import Hasher
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.data_utils import is_conversational

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import digest
from tunefleet_common.system.files import replacing
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.process import progress_signal
from tunefleet_gpuworker.process.random_state import get_rng, set_rng
from tunefleet_gpuworker.state.snapshot_files import State, read_state, write_state
from tunefleet_gpuworker.trainers.divergence import LossWatch, guarded_sampling
from tunefleet_gpuworker.trainers.resumable import Resumable
from tunefleet_gpuworker.trainers.user_callbacks import UserCallbacks


@dataclass(frozen=True)
class Extras:
    """What a fleet's trainer takes beside TRL's own arguments."""

    data: Data
    callbacks: UserCallbacks
    warnings: list[str]
    run_key: str
    """Equal for runs with the same configuration on the same kind of device."""
    prepared: dict[str, Any]
    """The tokenized rows by their set's name, if another trainer has left them there."""
    rewritten: list[torch.nn.Parameter]
    """The weights to which `trainer_kwargs` has written."""


def _is_conversational(columns: tuple[str, ...], row: Any) -> bool:
    """TRL judges a row by any one of the columns that it knows, even one that this trainer does not read.

    Which one depends on the process's hash seed, so a chat beside a plain `rejected` would fail now and then.
    """
    return next((is_conversational({name: row[name]}) for name in columns if name in row), False)


class FleetTrainer(Resumable):
    telling_columns: tuple[str, ...] = ("prompt",)
    tally: dict[str, tuple[float, float]]
    """For each training value, its sum and count in the present chunk."""

    def __init__(self, extras: Extras, **arguments: Any) -> None:
        self.data, self.warnings, self.user_callbacks = extras.data, extras.warnings, extras.callbacks
        self._run_key, self._prepared, self.rewritten = extras.run_key, extras.prepared, extras.rewritten
        data, callbacks = extras.data, extras.callbacks.listening()
        module = type(self).__bases__[-1].__module__
        with mock.patch(f"{module}.is_conversational", partial(_is_conversational, self.telling_columns)):
            super().__init__(train_dataset=data.train, eval_dataset=data.eval, callbacks=callbacks, **arguments)
        self.loss_watch = LossWatch(has_scaler=self.accelerator.scaler is not None)

    def _prepare_dataset(self, dataset: Any, tokenizer: Any, args: Any, *arguments: Any) -> Any:
        limit, name = f"args.max_length ({args.max_length})", arguments[-1]
        if name not in self._prepared:
            with progress_signal.locked(self.data.lock):
                self._prepared[name] = super()._prepare_dataset(dataset, tokenizer, args, *arguments)
        prepared = copy.copy(self._prepared[name])
        if len(prepared) == 0:
            raise InputError(f"{limit} leaves no {name} row with anything to learn from. Raise it.")
        if (lost := len(dataset) - len(prepared)) and not (len(arguments) > 1 and arguments[0]):  # Unless packed.
            self.warnings.append(
                f"{limit} leaves {lost} of the {len(dataset)} {name} rows with nothing to learn from, so TRL "
                "leaves them out. Raise it to keep them."
            )
        return prepared

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if len(loader) == 0:
            raise InputError(
                f"The {len(self.train_dataset)} train rows do not fill one batch. Add rows, or make the batch smaller."
            )
        return loader

    def training_step(self, *arguments: Any) -> torch.Tensor:
        progress_signal.beat()
        sizes = self.window_sizes()
        loss = super().training_step(*arguments)
        self.loss_watch.note_loss(self.state.global_step + 1, loss, 1 / self.current_gradient_accumulation_steps)
        for name, values in self.window_since(sizes).items():
            for value in values:
                if not math.isnan(value):  # TRL's mark for a value that does not apply to a batch.
                    self._count(name, value, 1)
        return loss

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        progress_signal.beat()
        return super().prediction_step(*arguments, **keywords)

    def count_losses(self, wait: bool) -> None:
        for loss, weight in self.loss_watch.take_losses(wait):
            self._count("loss", loss, weight)

    def _count(self, name: str, value: float, weight: float) -> None:
        total, count = self.tally.get(name, (0, 0))
        self.tally[name] = (total + value, count + weight)


class Sft(FleetTrainer, SFTTrainer):
    telling_columns = ("prompt", "messages")


class Dpo(FleetTrainer, DPOTrainer):
    telling_columns = ("prompt", "chosen")

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Computed once for each configuration, and read from the data's cache after that.

        TRL keys that cache by the rows and the weights alone, though the batch size, the length limit and the
        precision count too. And computing draws random numbers, which reading does not.
        """
        dataset = dataset.with_format(None)
        dataset._fingerprint = key = digest(dataset._fingerprint, self._run_key)
        path = self.data.folder / f"generators-{key}.safetensors"
        with progress_signal.locked(path.with_suffix(".lock")):
            if not path.exists():  # Values that a crash left without their generators must be computed again.
                for stale in self.data.folder.glob(f"cache-{self._logps_name(dataset)}*"):
                    stale.unlink()
            result = super()._precompute_ref_logps(dataset, name, batch_size)
            if not path.exists():
                with replacing(path) as partial:
                    write_state(State({}, get_rng()), partial)
        set_rng(read_state(path).rest)
        return result

    def _logps_name(self, dataset: Any) -> str:
        return Hasher.hash((dataset._fingerprint, self._precompute_model_hash))


class Grpo(FleetTrainer, GRPOTrainer):
    def __init__(self, extras: Extras, ref_model: Any, **arguments: Any) -> None:
        # GRPO takes no reference, and loads a copy of its own by the model's name, whatever the revision.
        with mock.patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: ref_model):
            super().__init__(extras, **arguments)

    def _generate_single_turn(self, *arguments: Any, **keywords: Any) -> Any:
        with guarded_sampling() as nan_flags:
            completions = super()._generate_single_turn(*arguments, **keywords)
        self.loss_watch.note_sampling(self.state.global_step + self.model.training, nan_flags)
        return completions


TRAINERS: dict[str, tuple[Any, Any]] = {"sft": (Sft, SFTConfig), "dpo": (Dpo, DPOConfig), "grpo": (Grpo, GRPOConfig)}
