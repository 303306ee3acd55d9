"""Makes a TRL trainer pause between steps, and go on from a snapshot exactly as if it had never stopped.

Stock `resume_from_checkpoint` gives other logged losses, and other weights with some samplers. So this module restores
the state itself, through the hooks in `compat.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any, ClassVar

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from transformers import TrainerCallback

from tunefleet_common.errors import InputError
from tunefleet_gpuworker.process.random_state import RandomState, get_rng, set_rng
from tunefleet_gpuworker.state import shards
from tunefleet_gpuworker.state.training_state import ClassState, DataPosition, LoopState, TrainerProgress, TrainingState
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.distributed import Distributed
from tunefleet_gpuworker.trainers.user_callbacks import UserCallbacks


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._action()


class Resumable(Distributed):
    """Calls `pause` before the first step and after each step. List it before the TRL trainer in a class's bases.

    A pause comes after all that belongs to the step, including the end of its epoch. The loop never ends early, so
    callbacks notice no pause.
    """

    carried_attributes: ClassVar[tuple[str, ...]] = compat.LOGGING_WINDOW
    """The attributes that change during training and go into a snapshot. A missing attribute is an error."""
    attributes_on_device: ClassVar[tuple[str, ...]] = (compat.RUNNING_LOSS,)
    """The carried attributes whose tensors must be on the training device."""

    user_callbacks: UserCallbacks

    def prepare(self, pause: Callable[[], None], saved: TrainingState | None) -> None:
        self._pause, self._saved = pause, saved
        self.user_callbacks.attach(self.callback_handler)
        self.is_over = False
        """True at the last pause, after which `train` only logs its summary."""
        self.seconds_trained = 0.0
        self.saved_at: int | None = None
        """The last step at which plain TRL would have saved a checkpoint."""
        self._position = saved.loop.position if saved else DataPosition()
        self._has_paused = False
        if saved:
            self.args.eval_on_start = False
        self.add_callback(_OnTrainBegin(self._after_callbacks_began))

    # The hooks, in the order in which the loop calls them

    def first_epoch(self) -> int:
        if self._saved:
            for name, value in vars(self._saved.loop.progress).items():
                setattr(self.state, name, value)
        return self._position.epoch

    def while_wrapping(self) -> AbstractContextManager[None]:
        return self.wrapping_model(self._saved.loop.gradient_buckets if self._saved else None)

    def after_optimizer_built(self) -> None:
        self.trained_weights.optimizer.note_as_built()
        self.user_callbacks.before_begin()

    def _after_callbacks_began(self) -> None:
        self.user_callbacks.after_begin()
        self.watch_class_state()
        if saved := self._saved:
            self._saved = None  # Releases the mapped file.
            self._restore(saved)

    def before_epoch(self, epoch: int, batches_in_epoch: int) -> int:
        self._batches_in_epoch = batches_in_epoch
        if not self._has_paused:
            self._has_paused = True
            if self._position.batches:
                self.user_callbacks.rejoin()
                set_rng(self._restored_rng)
            self._pause()
        if self._position.batches == 0:
            self._position = self._start_of_epoch(epoch)
        elif self._position.batches >= batches_in_epoch:
            raise InputError(
                "The clone's data ends before the place that its parent had come to. Start it from 'weights'."
            )
        return self._position.batches

    def instead_of_saving(self) -> None:
        """The fleet keeps the state itself, and writes the model at the next pause."""
        self.saved_at = self.state.global_step
        self.store_flos()

    def after_step(self) -> None:
        is_leaving_epoch = self.control.should_training_stop or self.control.should_epoch_stop
        if self._position.batches < self._batches_in_epoch and not is_leaving_epoch:
            self._pause()

    def after_epoch(self, epoch: int) -> None:
        if self._position.batches >= self._batches_in_epoch or not self.control.should_training_stop:
            self._position = DataPosition(epoch + 1)
        if epoch + 1 < self.state.num_train_epochs and not self.control.should_training_stop:
            self._pause()

    def after_last_step(self) -> None:
        self.is_over = True
        self._pause()

    # Capturing and restoring

    def capture(self) -> LoopState:
        """Call `trained_weights.weights()` first, which finds the weights that users' code has written to."""
        is_between_epochs = self._position.batches == 0
        return LoopState(
            optimizer=self.trained_weights.capture_optimizer(),
            attributes={name: getattr(self, name) for name in self.carried_attributes},
            progress=TrainerProgress(**{each.name: getattr(self.state, each.name) for each in fields(TrainerProgress)}),
            position=self._start_of_epoch(self._position.epoch) if is_between_epochs else replace(self._position),
            callbacks=self.user_callbacks.capture(),
            completions=self.logged_completions(),
            rng=get_rng(),
            seconds_trained=self.seconds_trained,
            has_eval_workers=bool(self.kept_eval_loaders),
            gradient_buckets=self.gradient_buckets.capture(self.model_wrapped),
            is_training=self.model.training if self.state.global_step else None,
            class_state=self.capture_class_state(),
        )

    def _restore(self, saved: TrainingState) -> None:
        loop = saved.loop
        self.trained_weights.restore(saved.weights, loop.optimizer)
        for callback in loop.callbacks or []:
            callback.attributes = shards.restored(callback.attributes, self.model.parameters())
        self._restore_attributes(loop.attributes)
        if loop.is_training is not None:
            self.model.train(loop.is_training)
        self.restore_class_state(loop.class_state)
        self.seconds_trained = loop.seconds_trained
        self.count_speeds_from_step_zero()
        if self.args.dataloader_persistent_workers:
            # Starting a loader's workers draws a seed. The original run started its persistent workers only once, so
            # start them before the generators are restored.
            iter(self.callback_handler.train_dataloader.base_dataloader)
            if loop.has_eval_workers:
                iter(self.get_eval_dataloader().base_dataloader)
        if self._position.sampler is not None and (generator := self._sampler_generator()):
            generator.set_state(self._position.sampler)
        self.restore_completions(loop.completions)
        if self._position.batches == 0:  # The callbacks must get the next `on_epoch_begin`.
            self.user_callbacks.rejoin()
        self._restored_rng = loop.rng
        set_rng(loop.rng)

    def _restore_attributes(self, attributes: dict[str, Any]) -> None:
        is_from_other_device = attributes[compat.RUNNING_LOSS].device.type != self.args.device.type
        if is_from_other_device:
            self.trained_weights.optimizer.move_to_gpu()
        for name, value in attributes.items():
            must_move = is_from_other_device and name in self.attributes_on_device
            setattr(self, name, send_to_device(value, self.args.device) if must_move else value)

    def logged_completions(self) -> compat.Completions:
        """A copy of the completions that the trainer will print at its next log, if it generates any."""
        return {}

    def restore_completions(self, completions: compat.Completions) -> None:
        """Takes what `logged_completions` returned."""

    # The state of a user's class. `user_class.py` overrides these.

    def watch_class_state(self) -> None:
        """Called as training begins, before a snapshot is restored."""

    def capture_class_state(self) -> ClassState:
        return ClassState()

    def restore_class_state(self, saved: ClassState) -> None:
        """Takes what `capture_class_state` returned."""

    def keeping_class_state(self) -> AbstractContextManager[None]:
        """Surrounds the fleet's own evaluations."""
        return nullcontext()

    # The position in the data

    def _sampler_generator(self) -> torch.Generator | None:
        return getattr(self.train_sampler, "generator", None)

    def _start_of_epoch(self, epoch: int) -> DataPosition:
        generator = self._sampler_generator()
        return DataPosition(epoch, epoch_rng=get_rng(), sampler=None if generator is None else generator.get_state())

    def get_batch_samples(self, epoch_iterator: Iterator[object], *arguments: object) -> object:
        def counted_batches() -> Iterator[object]:
            self._position.fetch_rng = self._fetch_rng()
            for batch in epoch_iterator:
                self._position.batches += 1
                yield batch
                self._position.fetch_rng = self._fetch_rng()

        return super().get_batch_samples(counted_batches(), *arguments)

    def _fetch_rng(self) -> RandomState:
        """The generators that a fetch may draw from. Reading all generators would take 1% of a short step."""
        is_trls_collator = type(self.data_collator).__module__.startswith("trl.")
        return {"torch": torch.get_rng_state()} if is_trls_collator else get_rng()

    def get_resumed_dataloader(self, loader: DataLoaderShard, batches_done: int) -> Iterator[object]:
        """The epoch's iterator as it was after `batches_done` batches.

        Accelerate collates one batch ahead, and a collator may draw random numbers. So the last fetch is repeated, with
        the generators as they were then. A loader's processes have generators of their own, which can be brought back
        only by collating every batch.
        """
        rng, position = get_rng(), self._position
        skipped = 0 if self.args.dataloader_num_workers else max(batches_done - 2, 0)
        loader.set_epoch(position.epoch)
        sampler: Any = getattr(loader.batch_sampler, "batch_sampler", None)
        if hasattr(sampler, "set_epoch"):  # On several devices, the loader does not pass the epoch on to this one.
            sampler.set_epoch(position.epoch)
        set_rng(position.epoch_rng)
        batches = iter(skip_first_batches(loader, skipped) if skipped else loader)
        for _ in range(batches_done - skipped - 1):
            next(batches)
        set_rng(rng | position.fetch_rng)
        next(batches)
        set_rng(rng)
        return batches

    # Between steps

    def evaluate_with_new_loader(self) -> dict[str, float]:
        """Neither uses nor keeps a persistent eval loader, because a kept loader draws no seed at its next use."""
        kept, self.kept_eval_loaders = self.kept_eval_loaders, {}
        try:
            return self.evaluate()
        finally:
            compat.end_loader_processes(self.kept_eval_loaders.values())
            self.kept_eval_loaders = kept

    def end_helpers(self) -> None:
        """Ends the processes and threads that the trainer has started."""
        compat.end_loader_processes([self.callback_handler.train_dataloader, *self.kept_eval_loaders.values()])
