"""Classifies a task's error, and words a message that says what the user can do about it."""

import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import FailureCause
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.store import Store, StoreError
from tunefleet_common.store.formats import NewerFormat
from tunefleet_common.system.capacity import disk_room, is_disk_full, memory_limit, shown
from tunefleet_gpuworker.inputs.user_code import comes_from_users_code, describe
from tunefleet_gpuworker.process.hub_kernels import KernelUnavailable
from tunefleet_gpuworker.state import shards
from tunefleet_gpuworker.state.snapshot_files import StateLost, StateMissing, WriteLost
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.divergence import Diverged

# Only CUDA's own allocator raises OutOfMemoryError. Other allocators, and CUDA's libraries, raise a RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|_ALLOC_FAILED|bad_alloc")
_DEVICE_FAULT = re.compile(
    r"CUDA (driver |unknown )?error|CU(BLAS|DNN|SPARSE)_STATUS|cuDNN error|Triton Error \[CUDA\]"
    r"|CUDA driver initialization failed|No CUDA GPUs are available|Unexpected error from cudaGetDeviceCount"
)
_LOST_RANK = re.compile(r"gloo.*(Connection (closed|reset|refused)|Broken pipe|(Read|Write) error)", re.DOTALL)


def behind(error: BaseException, store: Store) -> BaseException:
    """Returns a StoreError if an unreachable store is what caused `error`, and otherwise `error` itself."""
    if isinstance(error, OSError | StateLost) and not isinstance(error, StoreError):
        try:
            store.require_reachable()
        except StoreError as lost:
            return lost
    return error


def cause_of(error: BaseException) -> FailureCause:
    native = str(error) if isinstance(error, RuntimeError | OSError) else ""
    # torch raises this message on sampling from NaN, which users' own code may do outside `guarded_sampling`.
    if isinstance(error, Diverged) or "probability tensor contains" in native:
        return "diverged"
    if isinstance(error, StateLost):
        return "missing" if isinstance(error, StateMissing) else "state"
    if isinstance(error, KernelUnavailable):
        return "kernel"
    if is_disk_full(error) or isinstance(error, StoreError):
        return "disk"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(native):
        return "memory"
    if isinstance(error, torch.distributed.DistError | WriteLost) or _LOST_RANK.search(native):
        return "crash"
    if isinstance(error, torch.AcceleratorError) or _DEVICE_FAULT.search(native):
        return "device"
    return "input" if isinstance(error, InputError) and not isinstance(error, NewerFormat) else "exception"


def _full_folder(error: BaseException, folders: list[Path]) -> Path | None:
    """The folder whose disk is full, among the task's folders and the folders that the libraries write to."""
    file = Path(str(getattr(error, "filename", None) or ""))
    candidates = [*folders, Path(HF_HUB_CACHE), Path(tempfile.gettempdir())]
    full = (folder for folder in candidates if disk_room(folder) <= 0)
    return next(full, None) or next((folder for folder in folders if file.is_relative_to(folder)), None)


def is_users_own_disk(error: BaseException, config: RunConfig, folders: list[Path]) -> bool:
    """Whether users' code has hit a full disk that the fleet does not use, so that waiting would not help."""
    return comes_from_users_code(error, config) and _full_folder(error, folders) not in folders


def explain(error: BaseException, cause: FailureCause, config: RunConfig, folders: list[Path]) -> str:
    """The message for the user. `folders` are the folders to which a task writes."""
    match cause:
        case "disk" if isinstance(error, StoreError):
            return f"On {socket.gethostname()}: {error} The sweep goes on by itself once it can be used."
        case "disk":
            fullest = _full_folder(error, folders) or min(folders, key=disk_room)
            return (
                f"The disk that holds {fullest} on {socket.gethostname()} is full. The sweep goes on by itself once "
                "there is room. `tunefleet delete` frees what old sweeps hold."
            )
        case "kernel" | "missing":
            return f"On {socket.gethostname()}: {error}"
        case "memory":
            room = " ".join([_memory_at_hand(), *getattr(error, "__notes__", [])])
            changes = "; ".join(_savings(config))
            return f"Out of memory. {room} To fit it, {changes}. The error was: {type(error).__name__}: {error!s:.400}"
        case _:
            return describe(error)[:2000]


def _memory_at_hand() -> str:
    if not torch.cuda.is_initialized():
        return f"The machine has {shown(memory_limit())}."
    total = torch.cuda.get_device_properties(0).total_memory
    return f"The GPU has {shown(total)}, of which this worker held {shown(torch.cuda.max_memory_reserved())}."


@contextmanager
def noting_sizes(trainer: FleetTrainer, config: RunConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if cause_of(error) == "memory":
            error.add_note(_sizes(trainer, config))
        raise


def _sizes(trainer: FleetTrainer, config: RunConfig) -> str:
    parameters, args = list(trainer.model.parameters()), trainer.args
    weights = sum(shards.local(parameter).nbytes for parameter in parameters)
    trained = sum(shards.local(parameter).nbytes for parameter in parameters if parameter.requires_grad)
    length = getattr(args, config.trainer_info.length_argument)
    return (
        f"The weights take {shown(weights)}, and gradients and Adam's moments {shown(3 * trained)} more. "
        f"A batch has {args.per_device_train_batch_size} rows{f' of up to {length} tokens' if length else ''}, "
        f"and {args.per_device_eval_batch_size} in evaluation."
    )


def _savings(config: RunConfig) -> Iterator[str]:
    """The ways to save memory that this run does not use yet, from the least to the most drastic."""
    args = config.args
    if not config.trains:
        yield "lower args.per_device_eval_batch_size"
        yield "or take a smaller model" if config.model.is_quantized else "or set model.quantization to nf4"
        return
    if args.get("per_device_train_batch_size") != 1:
        yield "lower args.per_device_train_batch_size and raise args.gradient_accumulation_steps to match"
    if config.data.eval and args.get("per_device_eval_batch_size") != 1:
        yield "lower args.per_device_eval_batch_size"
    if args.get("activation_checkpointing") is False:
        yield "turn args.activation_checkpointing on"
    yield f"lower args.{config.trainer_info.length_argument}"
    if config.lora is None and not config.model.adapter:
        yield "add lora"
    else:
        yield "take a smaller model" if config.model.is_quantized else "set model.quantization to nf4"
    if config.is_sharded:
        yield "or raise devices_per_run"
    else:
        yield "or shard the model over several GPUs, with devices_per_run and args.fsdp: true"
