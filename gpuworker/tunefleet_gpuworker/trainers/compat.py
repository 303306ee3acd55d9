"""The private hooks, attributes and patches of Transformers, TRL and Accelerate on which training and restoring rest.

A library may rename any of these without notice. Python would then call no override and raise no error, so
`problem()` looks for each name when a worker starts.
"""

import copy
import functools
import inspect
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from datasets.fingerprint import Hasher
from kernels._internals import load as kernel_loading
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.utils.generic import GeneralInterface
from trl import (
    DistillationTrainer,
    DPOTrainer,
    GRPOTrainer,
    KTOTrainer,
    RewardTrainer,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.trainer import distillation_trainer
from trl.trainer.utils import hash_module, shutdown_event_loop_in_daemon

# The attributes that a snapshot carries

RUNNING_LOSS = "_tr_loss"
LOGGING_WINDOW = (
    RUNNING_LOSS, "_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_total_train_tokens", "_metrics",
)  # fmt: skip
"""The attributes in which a trainer sums up values between two logs."""
GENERATION_BATCH = "_buffered_inputs"
ENTROPY_BONUS = "entropy_coef"
GENERATION_STATE = ("_step", GENERATION_BATCH)
GRPO_STATE = (*GENERATION_STATE, ENTROPY_BONUS, "_last_world_entropy")
COMPLETION_LOGS = "_logs"

Completions = dict[str, deque[Any] | dict[str, deque[Any]]]
"""The columns of a trainer's table of completions. Rewards have one column each."""
PrepareRows = Callable[[Dataset, SFTConfig, bool], Dataset]
"""Takes rows, the arguments, and whether to pack."""
Variables = dict[str, Any]
"""The local variables of a call of one of TRL's functions, among them those that `_VARIABLES` lists."""


class LoopHooks(Trainer):
    """Overrides the private methods of Transformers' training loop, and calls a public method from each."""

    seconds_trained: float
    train_sampler: Sampler[int] | None = None

    def while_wrapping(self) -> AbstractContextManager[None]:
        """Surrounds the making of the optimizer, and the wrapping of the model for several devices."""
        raise NotImplementedError

    def after_optimizer_built(self) -> None:
        raise NotImplementedError

    def first_epoch(self) -> int:
        """Called once `self.state` has been reset. Returns the epoch at which the loop starts."""
        raise NotImplementedError

    def before_epoch(self, epoch: int, batches_in_epoch: int) -> int:
        """Returns how many of the epoch's batches have been trained already."""
        raise NotImplementedError

    def after_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        """Called after the step's logging and evaluation."""
        raise NotImplementedError

    def after_last_step(self) -> None:
        raise NotImplementedError

    def instead_of_saving(self) -> None:
        raise NotImplementedError

    def _prepare_for_training(self, *arguments: object) -> object:
        with self.while_wrapping():
            prepared = super()._prepare_for_training(*arguments)
        self.after_optimizer_built()
        return prepared

    def _init_training_state(self, *arguments: object) -> tuple[int, int]:
        super()._init_training_state(*arguments)
        return self.first_epoch(), 0

    def _get_train_sampler(self, *arguments: object) -> Sampler[int] | None:
        self.train_sampler = super()._get_train_sampler(*arguments)
        return self.train_sampler

    def _run_epoch(self, *, epoch: int, steps_in_epoch: int, **arguments: object) -> None:
        if batches_done := self.before_epoch(epoch, steps_in_epoch):
            arguments |= {"resume_from_checkpoint": "snapshot", "steps_trained_in_current_epoch": batches_done}
        super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **arguments)
        self.after_epoch(epoch)

    def _load_rng_state(self, checkpoint: str) -> None:
        """The random number generators have been restored from the snapshot."""

    def _maybe_log_save_evaluate(self, *arguments: object, **keywords: object) -> None:
        *before_start_time, _ = arguments
        super()._maybe_log_save_evaluate(*before_start_time, self._start_time_without_pauses(), **keywords)
        self.after_step()

    def _finalize_training(self, trial: object, num_train_samples: int, start_time: float) -> object:
        self.after_last_step()
        return super()._finalize_training(trial, num_train_samples, self._start_time_without_pauses())

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        self.instead_of_saving()

    def _start_time_without_pauses(self) -> float:
        """With this start time, the logged speeds leave out the turns of other runs."""
        return time.time() - self.seconds_trained

    def count_speeds_from_step_zero(self) -> None:
        self._initial_global_step = self._initial_num_input_tokens_seen = 0

    @property
    def unlogged_values(self) -> dict[str, list[float]]:
        """The training values that TRL has gathered for its next log."""
        return self._metrics["train"]

    @property
    def tokens_trained(self) -> int:
        """Some trainers count tokens in an attribute, and the others in `self.state`."""
        return self._total_train_tokens or self.state.num_input_tokens_seen

    @property
    def kept_eval_loaders(self) -> dict[str, DataLoader[Any]]:
        """Transformers keeps an eval loader only if its workers are persistent."""
        return getattr(self, "_eval_dataloaders", {})

    @kept_eval_loaders.setter
    def kept_eval_loaders(self, loaders: dict[str, DataLoader[Any]]) -> None:
        self._eval_dataloaders = loaders

    def latest_eval_value(self, name: str) -> float:
        """What TRL has noted for the latest eval batch."""
        return self._metrics["eval"][name][-1]

    def collate_first_row(self) -> dict[str, torch.Tensor]:
        return self.data_collator([self._remove_unused_columns(self.train_dataset)[0]])


class TokenizingHook(Trainer):
    """For a trainer that tokenizes its rows while it is built."""

    def tokenized(
        self, rows: Dataset, name: str, args: TrainingArguments, packs: bool, tokenize: Callable[[Dataset], Dataset]
    ) -> Dataset:
        """`name` is "train" or "eval", and `tokenize` runs TRL's own preparation of rows."""
        raise NotImplementedError

    def _prepare_dataset(
        self, dataset: Dataset, processing_class: PreTrainedTokenizerBase, args: TrainingArguments, *others: Any
    ) -> Dataset:
        *options, name = others  # A trainer that can pack rows passes `packing` first.
        prepare = super()._prepare_dataset

        def tokenize(rows: Dataset) -> Dataset:
            return prepare(rows, processing_class, args, *others)

        # TRL's ranks take turns through barriers. Here a lock does that, and a rank may have the rows already.
        with mock.patch(f"{self.trl_class.__module__}.global_then_local_main_first", nullcontext):
            return self.tokenized(dataset, name, args, bool(options and options[0]), tokenize)


def prepares_rows_itself(user_class: type[Trainer], trl_class: type[Trainer]) -> bool:
    return getattr(user_class, "_prepare_dataset", None) is not getattr(trl_class, "_prepare_dataset", None)


class MixtureHooks(Trainer):
    """Surrounds `SftHooks`, so that a mixture's files can pass through them one at a time."""

    def prepared_by_file(
        self, rows: Dataset, args: SFTConfig, packs: bool, name: str, prepare: PrepareRows, finish: PrepareRows
    ) -> Dataset:
        """`prepare` runs the whole preparation, with a user's class. `finish` runs only TRL's, and formats nothing."""
        raise NotImplementedError

    def _prepare_dataset(
        self,
        dataset: Dataset,
        processing_class: PreTrainedTokenizerBase,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable[..., str] | None,
        name: str,
    ) -> Dataset:
        whole = super()._prepare_dataset

        def prepare(rows: Dataset, args: SFTConfig, packs: bool) -> Dataset:
            return whole(rows, processing_class, args, packs, formatting_func, name)

        def finish(rows: Dataset, args: SFTConfig, packs: bool) -> Dataset:
            return SFTTrainer._prepare_dataset(self, rows, processing_class, args, packs, None, name)

        return self.prepared_by_file(dataset, args, packing, name, prepare, finish)


def prepare_other_rows(trainer: SFTTrainer, rows: Dataset, args: SFTConfig, name: str) -> Dataset:
    """Prepares rows as the trainer has prepared its own, but does not pack them."""
    return trainer._prepare_dataset(rows, trainer.processing_class, args, False, trainer._formatting_func, name)


class SftHooks(SFTTrainer):
    def prepared(
        self,
        rows: Dataset,
        tokenizer: PreTrainedTokenizerBase,
        args: SFTConfig,
        packs: bool,
        prepare: Callable[..., Dataset],
    ) -> Dataset:
        """`prepare(rows, args, packs)` runs TRL's own preparation, which does not tokenize a row twice."""
        raise NotImplementedError

    def _prepare_dataset(
        self, dataset: Dataset, processing_class: PreTrainedTokenizerBase, args: SFTConfig, packing: bool, *others: Any
    ) -> Dataset:
        own = super()._prepare_dataset

        def prepare(rows: Dataset, args: SFTConfig, packs: bool) -> Dataset:
            return own(rows, processing_class, args, packs, *others)

        return self.prepared(dataset, processing_class, args, packing, prepare)


class ReferenceHooks(Trainer):
    """For a trainer that can compute its reference's log-probabilities before training."""

    def with_reference_logps(self, rows: Dataset, batch_size: int, compute: Callable[[Dataset], Dataset]) -> Dataset:
        """`compute` runs TRL's own computation, which TRL caches by the rows' fingerprint."""
        raise NotImplementedError

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        precompute = super()._precompute_ref_logps
        return self.with_reference_logps(dataset, batch_size, lambda rows: precompute(rows, name, batch_size))

    def reference_logps_cache_name(self, rows: Dataset) -> str:
        with_kl = (self.calculate_KL,) if isinstance(self, KTOTrainer) else ()
        return f"cache-{Hasher.hash((fingerprint(rows), self._precompute_model_hash, *with_kl))}"


class GenerationHooks(Trainer):
    """For a trainer that samples its own completions."""

    def while_generating(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _generate_single_turn(self, *arguments: object, **keywords: object) -> object:
        with self.while_generating():
            return super()._generate_single_turn(*arguments, **keywords)

    def rewards_of(self, row: dict[str, Any], completion: object, tokens: list[int]) -> list[float]:
        return self._calculate_rewards([row], [row["prompt"]], [completion], [tokens])[0].tolist()

    def copy_completion_logs(self) -> Completions:
        columns = {name: dict(column) if isinstance(column, dict) else column for name, column in self._logs.items()}
        return copy.deepcopy(columns)

    def set_completion_logs(self, completions: Completions) -> None:
        for name, column in completions.items():
            self._logs[name].clear()
            if isinstance(column, dict):
                self._logs[name].update(column)
            else:
                self._logs[name].extend(column)

    def end_reward_thread(self) -> None:
        """Ends the thread on which the trainer awaits asynchronous rewards."""
        if self._has_async_funcs and not self.async_loop.is_closed():
            shutdown_event_loop_in_daemon(self.async_loop_thread, self.async_loop)


# Reading each row's result, which TRL works out and then averages away


@contextmanager
def _noting_variables(function: Callable[..., object], owner: object, helper: str) -> Iterator[list[Variables]]:
    """After the block, the list has the variables of each call of `function`, which must call `owner.helper`.

    A variable that was set by then has the value that it had at that call, and any other has its last value.
    """
    code, original, is_own = inspect.unwrap(function).__code__, getattr(owner, helper), helper in vars(owner)
    frames: dict[FrameType, Variables] = {}
    calls: list[Variables] = []

    def noting_caller(*arguments: object, **keywords: object) -> object:
        if (frame := sys._getframe(1)).f_code is code and frame not in frames:
            frames[frame] = dict(frame.f_locals)
        return original(*arguments, **keywords)

    setattr(owner, helper, noting_caller)
    try:
        yield calls
        calls += [dict(frame.f_locals) | earlier for frame, earlier in frames.items()]
    finally:
        frames.clear()
        if is_own:
            setattr(owner, helper, original)
        else:
            delattr(owner, helper)


def noting_loss_variables(trainer: Trainer, trl_class: type[Trainer]) -> AbstractContextManager[list[Variables]]:
    function = vars(trl_class).get("_compute_loss", trl_class.compute_loss)
    return _noting_variables(function, trainer.accelerator, "gather_for_metrics")


def noting_divergence_variables() -> AbstractContextManager[list[Variables]]:
    return _noting_variables(distillation_trainer._chunked_divergence_loss, distillation_trainer, "_use_triton")


@contextmanager
def noting_rewards(trainer: Trainer) -> Iterator[list[Variables]]:
    """Notes this rank's `completions`, and the `rewards` of all the ranks' completions, with a column each."""
    calculate, calls = trainer._calculate_rewards, []

    def noting(inputs: object, prompts: object, completions: object, *others: object) -> torch.Tensor:
        rewards = calculate(inputs, prompts, completions, *others)
        calls.append({"completions": completions, "rewards": rewards})
        return rewards

    with mock.patch.object(trainer, "_calculate_rewards", noting):
        yield calls


def loads_eval_set(trainer: Trainer, loader: DataLoader[Any]) -> bool:
    """False if a user's class has given the loader other rows."""
    if not (isinstance(loader.dataset, Dataset) and isinstance(trainer.eval_dataset, Dataset)):
        return False
    return fingerprint(loader.dataset) == fingerprint(trainer._remove_unused_columns(trainer.eval_dataset))


# Patches that last only while a trainer is built


def replacing_chat_detection(
    trl_class: type[Trainer], is_conversational: Callable[[dict[str, Any]], bool]
) -> AbstractContextManager[object]:
    return mock.patch(f"{trl_class.__module__}.is_conversational", is_conversational)


def replacing_peft(
    trl_class: type[Trainer], get_peft_model: Callable[..., torch.nn.Module]
) -> AbstractContextManager[object]:
    return mock.patch(f"{trl_class.__module__}.get_peft_model", get_peft_model)


def replacing_model_hash(
    trl_class: type[Trainer], hash_model: Callable[[torch.nn.Module], str]
) -> AbstractContextManager[object]:
    return mock.patch(f"{trl_class.__module__}.hash_module", hash_model)


def hash_weights(weights: dict[str, torch.Tensor]) -> str:
    return hash_module(SimpleNamespace(state_dict=lambda: weights))


def giving_reference(trl_class: type[Trainer], reference: PreTrainedModel | None) -> AbstractContextManager[object]:
    """For GRPO and RLOO, which have no argument for it, and would load a copy by name, ignoring the revision."""
    return mock.patch(f"{trl_class.__module__}.create_model_from_path", lambda *_, **__: reference)


def replacing_seeding(trl_class: type[Trainer], set_seed: Callable[[int], None]) -> AbstractContextManager[object]:
    return mock.patch(f"{trl_class.__module__}.set_seed", set_seed)


def allowing_fsdp_on_a_cpu() -> AbstractContextManager[object]:
    """Accelerate turns FSDP on only for GPUs, though FSDP2 works over gloo too."""
    initialize = AcceleratorState.__init__

    def with_fsdp(state: AcceleratorState, *arguments: object, **keywords: Any) -> None:
        initialize(state, *arguments, **keywords)
        if (plugin := keywords.get("fsdp_plugin")) and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = plugin
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)

    return mock.patch.object(AcceleratorState, "__init__", with_fsdp)


# Single attributes


def resolve_hub_kernels_with(make_resolver: Callable[[Any], object]) -> None:
    """Replaces the kernel resolver for the rest of the process. `make_resolver` is given `trust_remote_code`."""
    kernel_loading._get_hub_resolver = lambda *, trust_remote_code, local_files_only: make_resolver(trust_remote_code)


def initialize_weights(model: PreTrainedModel, module: torch.nn.Module) -> None:
    """Draws the module's weights, as `from_pretrained` does for those that a checkpoint lacks."""
    with torch.no_grad():
        model._init_weights(module)


def fingerprint(rows: Dataset) -> str:
    return rows._fingerprint


def set_fingerprint(rows: Dataset, key: str) -> None:
    rows._fingerprint = key


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def interface_entries(value: object) -> dict[str, object] | None:
    """The entries of one of Transformers' tables of functions, such as the attention implementations."""
    return vars(value).get("_local_mapping") if issubclass(type(value), GeneralInterface) else None


def accelerate_states() -> list[dict[str, object]]:
    """Accelerate's singleton states. All instances of each of these classes share one dictionary as `__dict__`."""
    return [state._shared_state for state in (GradientState, AcceleratorState, PartialState)]


def end_loader_processes(loaders: Iterable[DataLoader[Any] | None]) -> None:
    """Ends persistent workers. Under the garbage collector each would miss its signal, and cost a wait of 5 s."""
    for loader in loaders:
        if loader is not None and (iterator := loader.base_dataloader._iterator) is not None:
            iterator._shutdown_workers()


# The check at start

_PREPARING = {"_prepare_dataset": "dataset processing_class args dataset_name"}
_PRECOMPUTING = _PREPARING | {"_precompute_ref_logps": "dataset name batch_size"}
_GENERATING = {"_generate_single_turn": ""}
_REWARDING = _GENERATING | {"_calculate_rewards": "inputs prompts completions completion_ids_list"}

_METHODS: dict[type, dict[str, str]] = {
    Trainer: {
        "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "_get_train_sampler": "train_dataset",
        "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
        "_load_rng_state": "checkpoint",
        "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
        "_finalize_training": "trial num_train_samples start_time",
        "_save_checkpoint": "model trial",
        "_remove_unused_columns": "dataset",
        "get_batch_samples": "epoch_iterator num_batches device",
        "get_resumed_dataloader": "dataloader num_batches",
    },
    SFTTrainer: {"_prepare_dataset": "dataset processing_class args packing formatting_func dataset_name"},
    DPOTrainer: _PRECOMPUTING,
    KTOTrainer: _PRECOMPUTING,
    RewardTrainer: _PREPARING,
    GRPOTrainer: _REWARDING,
    RLOOTrainer: _REWARDING,
    DistillationTrainer: _GENERATING,
    PreTrainedModel: {"_init_weights": "module"},
}
"""The methods that are overridden or called, with the parameters that each must begin with."""

_OF_EVERY_TRAINER = (
    *LOGGING_WINDOW, "_initial_global_step", "_initial_num_input_tokens_seen", "_eval_dataloaders",
    "is_conversational", "get_peft_model",
)  # fmt: skip
_OF_TOKENIZING = (*_OF_EVERY_TRAINER, "global_then_local_main_first")
_OF_PRECOMPUTING = (*_OF_TOKENIZING, "_precompute_model_hash", "_get_cache_file_path", "hash_module")
_OF_GENERATING = (*_OF_EVERY_TRAINER, *GENERATION_STATE, COMPLETION_LOGS)
_OF_REWARDING = (*_OF_GENERATING, "_has_async_funcs", "create_model_from_path")

_NAMES: dict[type, Sequence[str]] = {
    SFTTrainer: (*_OF_TOKENIZING, "_formatting_func"),
    DPOTrainer: _OF_PRECOMPUTING,
    KTOTrainer: (*_OF_PRECOMPUTING, "calculate_KL"),
    RewardTrainer: (*_OF_TOKENIZING, "set_seed"),
    GRPOTrainer: (*_OF_REWARDING, *GRPO_STATE),
    RLOOTrainer: _OF_REWARDING,
    DistillationTrainer: _OF_GENERATING,
    Dataset: ["_fingerprint"],
    DataLoader: ["_iterator"],
    DistributedDataParallel: [
        "_compute_bucket_assignment_by_size",
        "_rebuild_buckets",
        "_ddp_params_and_buffers_to_ignore",
    ],
    PreTrainedConfig: ["_attn_implementation"],
    GeneralInterface: ["_local_mapping"],
    GradientState: ["_shared_state"],
    AcceleratorState: ["_shared_state"],
    PartialState: ["_shared_state"],
}
"""The attributes and patched functions that each class's own code must use."""

_VARIABLES: dict[tuple[Any, str], str] = {
    (SFTTrainer, "compute_loss"): "inputs outputs per_token_loss weighted_aux_loss gather_for_metrics",
    (DPOTrainer, "_compute_loss"): "inputs per_sequence_loss chosen_rewards rejected_rewards chosen_logps "
    "rejected_logps gather_for_metrics",
    (KTOTrainer, "_compute_loss"): "inputs losses chosen_idx rejected_idx chosen_rewards rejected_rewards chosen_logps "
    "rejected_logps gather_for_metrics",
    (RewardTrainer, "compute_loss"): "inputs rewards_chosen rewards_rejected gather_for_metrics",
    (distillation_trainer, "_chunked_divergence_loss"): "completion_mask per_token_divergence _use_triton",
}
"""The local variables from which the adapters read each row's result, and the helper at whose call they are found."""


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _names_used_by(library_class: type) -> set[str]:
    members = [member for base in library_class.__mro__ for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return {name for function in functions if inspect.isfunction(function) for name in _names_in(function.__code__)}


def _has_method(library_class: type, name: str, parameters: list[str]) -> bool:
    if not hasattr(library_class, name):
        return False
    _, *present = inspect.signature(getattr(library_class, name)).parameters
    return present[: len(parameters)] == parameters


def _missing_names() -> Iterator[str]:
    if not hasattr(kernel_loading, "_get_hub_resolver"):
        yield "kernels._get_hub_resolver"
    for library_class in dict.fromkeys([*_METHODS, *_NAMES]):
        used, methods = _names_used_by(library_class), _METHODS.get(library_class, {})
        missing = [name for name in [*methods, *_NAMES.get(library_class, ())] if name not in used]
        missing += [name for name in methods if not _has_method(library_class, name, methods[name].split())]
        yield from (f"{library_class.__name__}.{name}" for name in dict.fromkeys(missing))
    for (owner, function_name), names in _VARIABLES.items():
        code = getattr(inspect.unwrap(getattr(owner, function_name, print)), "__code__", None)
        present = {*code.co_varnames, *code.co_cellvars, *code.co_names} if code else set()
        yield from (f"{name} in {owner.__name__}.{function_name}" for name in names.split() if name not in present)


@functools.cache
def problem() -> str | None:
    """Says which names the installed libraries lack. The first call must come before any user's code."""
    if not (missing := list(_missing_names())):
        return None
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in ("transformers", "trl", "accelerate"))
    return (
        f"The installed libraries ({versions}) have changed {', '.join(missing)}, without which a run cannot go on "
        "exactly from a snapshot. Install tunefleet again, so that it gets the versions that it requires."
    )
