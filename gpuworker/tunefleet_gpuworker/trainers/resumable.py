"""Makes a TRL trainer pause between steps, and go on from a snapshot exactly as if it had never stopped.

Stock `resume_from_checkpoint` gives other logged losses, and other weights with some samplers, so this restores
the state itself. It overrides private hooks of Transformers and TRL, as `trainers.py` does, and a test fails when
one of them moves.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.utils import send_to_device
from transformers import Trainer, TrainerCallback
from trl.trainer.utils import shutdown_event_loop_in_daemon

from tunefleet_common.errors import InputError
from tunefleet_gpuworker.process.random_state import get_rng, set_rng
from tunefleet_gpuworker.state.snapshot_files import State
from tunefleet_gpuworker.state.trained_weights import Learned
from tunefleet_gpuworker.trainers.user_callbacks import UserCallbacks

_CARRIED = (
    # The open logging window.
    "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_total_train_tokens", "_metrics",
    # GRPO: the generation batch that is in use, and the adaptive entropy bonus.
    "_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy",
)  # fmt: skip

_PROGRESS = (
    "epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history", "best_metric", "best_global_step",
)  # fmt: skip


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._action()


class Resumable(Trainer):
    """Comes before a TRL trainer among a class's bases. It calls `pause` before the first step and after each one.

    A pause comes after all that belongs to the step, the end of its epoch included. The loop never ends early, so
    callbacks see nothing of it.
    """

    user_callbacks: UserCallbacks
    learned: Learned

    def prepare(self, pause: Callable[[], None], saved: State | None) -> None:
        self._pause, self._saved = pause, saved
        self.user_callbacks.attach(self.callback_handler)
        self.over = False
        """True at the last pause, after which `train` only sums up."""
        self.seconds_trained = 0.0
        self.saved_at: int | None = None
        self._position: dict[str, Any] = {"epoch": 0, "batches": 0}
        self._sampler: Any = None
        self._started = False
        if saved:
            self.args.eval_on_start = False
        self.add_callback(_OnTrainBegin(self._after_callbacks_began))

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments)
        self.learned.optimizer.note_as_built()
        self.user_callbacks.before_begin()
        return prepared

    def _after_callbacks_began(self) -> None:
        self.user_callbacks.after_begin()
        if self._saved:
            self._restore()

    # Capturing and restoring

    def capture(self) -> State:
        position = self._position
        if position["batches"] == 0:
            position = position | self._epoch_start()
        weights = self.learned.weights()
        rest = {
            "learned": self.learned.capture(),
            "trainer": {name: getattr(self, name) for name in _CARRIED if hasattr(self, name)},
            "progress": {name: getattr(self.state, name) for name in _PROGRESS},
            "position": position,
            "callbacks": self.user_callbacks.capture(),
            "completions": self.logged_completions(),
            "rng": get_rng(),
            "seconds_trained": self.seconds_trained,
            "has_eval_workers": hasattr(self, "_eval_dataloaders"),
        }
        return State(weights, rest)

    def _init_training_state(self, *arguments: Any) -> tuple[int, int]:
        super()._init_training_state(*arguments)
        if self._saved:
            for name, value in self._saved.rest["progress"].items():
                setattr(self.state, name, value)
            self._position = self._saved.rest["position"]
        return self._position["epoch"], 0

    def _restore(self) -> None:
        saved, self._saved = self._saved, None
        assert saved is not None
        self.learned.restore(saved.weights, saved.rest["learned"])
        carried = saved.rest["trainer"]
        if carried["_tr_loss"].device.type != self.args.device.type:
            self.learned.optimizer.move_to_gpu()
            on_device = carried.keys() & {"_tr_loss", "_buffered_inputs"}
            carried |= {name: send_to_device(carried[name], self.args.device) for name in on_device}
        for name, value in carried.items():
            setattr(self, name, value)
        self.seconds_trained = saved.rest["seconds_trained"]
        self._initial_global_step = self._initial_num_input_tokens_seen = 0
        if self.args.dataloader_persistent_workers:
            # Starting a loader's workers draws a seed. Persistent ones had been started, and will not draw again.
            iter(self.callback_handler.train_dataloader.base_dataloader)
            if saved.rest["has_eval_workers"]:
                iter(self.get_eval_dataloader().base_dataloader)
        if self._position["sampler"] is not None:
            self._sampler.generator.set_state(self._position["sampler"])
        self.restore_completions(saved.rest["completions"])
        if self._position["batches"] == 0:  # The epoch's beginning is yet to come, and they must hear of it.
            self.user_callbacks.rejoin()
        self._restored_rng = saved.rest["rng"]
        set_rng(self._restored_rng)

    # The position in the data

    def _get_train_sampler(self, *arguments: Any) -> Any:
        self._sampler = super()._get_train_sampler(*arguments)
        return self._sampler

    def _epoch_start(self) -> dict[str, Any]:
        """What decides an epoch's order: the global generators, or the sampler's own."""
        generator = getattr(self._sampler, "generator", None)
        return {"epoch_rng": get_rng(), "sampler": None if generator is None else generator.get_state()}

    def _run_epoch(self, *, epoch: int, steps_in_epoch: int, **arguments: Any) -> None:
        self._batches_in_epoch = steps_in_epoch
        if not self._started:
            self._started = True
            if self._position["batches"]:
                self.user_callbacks.rejoin()
                set_rng(self._restored_rng)
            self._pause()
        if batches := self._position["batches"]:
            if batches >= steps_in_epoch:
                raise InputError(
                    "The clone's data ends before the place that its parent had come to. Start it from 'weights'."
                )
            arguments |= {"resume_from_checkpoint": "snapshot", "steps_trained_in_current_epoch": batches}
        else:
            self._position = {"epoch": epoch, "batches": 0, **self._epoch_start()}
        super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **arguments)
        if self._position["batches"] >= steps_in_epoch or not self.control.should_training_stop:
            self._position = {"epoch": epoch + 1, "batches": 0}
        if epoch + 1 < self.state.num_train_epochs and not self.control.should_training_stop:
            self._pause()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any) -> Any:
        def counted() -> Iterator[Any]:
            self._position["fetch_rng"] = self._fetch_rng()
            for batch in epoch_iterator:
                self._position["batches"] += 1
                yield batch
                self._position["fetch_rng"] = self._fetch_rng()

        return super().get_batch_samples(counted(), *arguments)

    def _fetch_rng(self) -> dict[str, Any]:
        """The generators that a fetch may draw from. Reading all of them would take 1% of a short step."""
        is_trls_collator = type(self.data_collator).__module__.startswith("trl.")
        return {"torch": torch.get_rng_state()} if is_trls_collator else get_rng()

    def get_resumed_dataloader(self, loader: Any, done: int) -> Iterator[Any]:
        """The epoch's iterator as it was after `done` batches.

        Accelerate collates one batch ahead, and a collator may draw random numbers. So the last fetch is made
        again with the generators that it had. Worker processes have generators of their own, which only
        collating every batch brings to where they were.
        """
        rng, position = get_rng(), self._position
        skipped = 0 if self.args.dataloader_num_workers else max(done - 2, 0)
        loader.set_epoch(position["epoch"])
        set_rng(position["epoch_rng"])
        batches = iter(skip_first_batches(loader, skipped) if skipped else loader)
        for _ in range(done - skipped - 1):
            next(batches)
        set_rng(rng | position["fetch_rng"])
        next(batches)
        set_rng(rng)
        return batches

    def _load_rng_state(self, checkpoint: str) -> None:
        """The generators are restored already."""

    # Between steps

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        *leading, _ = arguments
        super()._maybe_log_save_evaluate(*leading, self._start_time(), **keywords)
        leaving_epoch = self.control.should_training_stop or self.control.should_epoch_stop
        if self._position["batches"] < self._batches_in_epoch and not leaving_epoch:
            self._pause()

    def _finalize_training(self, trial: Any, samples: int, _: float) -> Any:
        self.over = True
        self._pause()
        return super()._finalize_training(trial, samples, self._start_time())

    def _start_time(self) -> float:
        """When the run would have begun if it had had no pauses, so that the logged speeds are its own."""
        return time.time() - self.seconds_trained

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        """The fleet keeps the state itself, and writes the model at the pause that follows."""
        self.saved_at = self.state.global_step
        self.store_flos()

    def logged_completions(self) -> dict[str, Any]:
        """A copy of the completions that GRPO will print at its next log."""
        logs = self._logs if getattr(self, "log_completions", False) else {}
        return copy.deepcopy({name: dict(kept) if isinstance(kept, dict) else kept for name, kept in logs.items()})

    def restore_completions(self, completions: dict[str, Any]) -> None:
        for name, kept in completions.items():
            self._logs[name].clear()
            (self._logs[name].update if isinstance(kept, dict) else self._logs[name].extend)(kept)

    def tokens_trained(self) -> int:
        """GRPO counts them in the trainer's state, and the others for themselves."""
        return self._total_train_tokens or self.state.num_input_tokens_seen

    def window_sizes(self) -> dict[str, int]:
        return {name: len(values) for name, values in self._metrics["train"].items()}

    def window_since(self, sizes: dict[str, int]) -> dict[str, list[float]]:
        """The training values that TRL has gathered for its next log since `window_sizes` was called."""
        return {name: values[sizes.get(name, 0) :] for name, values in self._metrics["train"].items()}

    def evaluate_afresh(self) -> dict[str, Any]:
        """Evaluates without using or leaving a kept loader, whose next use would draw no seed."""
        kept = self.__dict__.pop("_eval_dataloaders", None)
        try:
            return self.evaluate()
        finally:
            _end_processes(self.__dict__.pop("_eval_dataloaders", {}).values())
            if kept is not None:
                self._eval_dataloaders = kept

    def end_helpers(self) -> None:
        """Ends the loaders' processes, and the thread on which GRPO awaits rewards."""
        if getattr(self, "_has_async_funcs", False) and not self.async_loop.is_closed():
            shutdown_event_loop_in_daemon(self.async_loop_thread, self.async_loop)
        _end_processes([self.callback_handler.train_dataloader, *getattr(self, "_eval_dataloaders", {}).values()])


def _end_processes(loaders: Iterable[Any]) -> None:
    """Left to the garbage collector, each persistent worker would miss its signal and be waited for, for 5 s."""
    for loader in loaders:
        if loader is not None and (iterator := loader.base_dataloader._iterator) is not None:
            iterator._shutdown_workers()
