"""The functions that the selftest's specs name, as a user's spec would: a reward, a stopwatch and three faults."""

import os
import resource
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback, TrainerState, TrainingArguments

from tunefleet_common.protocol.selftest import FAULT_STEP, print_note

_HEADROOM_BYTES = 64 << 20
"""What a capped process may still allocate."""


def distinct_letters(completions: list[str], **_: object) -> list[float]:
    return [float(len(set(completion))) for completion in completions]


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.step_starts: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.step_starts.append(time.perf_counter())

    def on_train_end(self, *_: object, **__: object) -> None:
        print_note(step_starts=self.step_starts)


class _FaultOnce(TrainerCallback):
    """Provokes a fault when its run first gets to FAULT_STEP, and logs each process that gets to that step.

    In a group, the last rank has the fault, and rank 0 keeps the log.
    """

    def __init__(self, provoke: Callable[[torch.device], None]) -> None:
        self._provoke = provoke

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step != FAULT_STEP:
            return
        last_pid = _from_each_rank(os.getpid(), args)[-1]
        is_first_time = args.process_index == 0 and _note_arrival(last_pid, args)
        if _from_each_rank(is_first_time, args)[0] and os.getpid() == last_pid:
            self._provoke(args.device)
            raise RuntimeError("The selftest could not provoke its fault on this device.")


def _from_each_rank(value: int, args: TrainingArguments) -> list[int]:
    values = [value] * args.world_size
    if args.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _note_arrival(pid: int, args: TrainingArguments) -> bool:
    """Logs that the process has got to FAULT_STEP, and returns whether it is the first of its run to get there."""
    print_note(pid=pid, at=time.time())
    marker = Path(args.output_dir, "provoked")  # A file, since the run goes back to an earlier snapshot.
    is_first = not marker.exists()
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    return is_first


def _kill(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()  # Under MPS, a process that dies within a kernel can crash other processes.
    os.kill(os.getpid(), signal.SIGKILL)


def _exceed_a_memory_cap(device: torch.device) -> None:
    """The cap refuses the request, so no memory is taken from other processes. The fleet then ends this process."""
    if device.type == "cuda":
        cap = torch.cuda.memory_reserved() + _HEADROOM_BYTES
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    else:
        cap = psutil.Process().memory_info().vms + 16 * _HEADROOM_BYTES  # Threads reserve much that they never use.
        resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    torch.empty(cap + _HEADROOM_BYTES, dtype=torch.uint8, device=device)


def _trip_an_assert(device: torch.device) -> None:
    """A failed assert ruins the CUDA context of this process alone. On a CPU the error is simulated."""
    if device.type != "cuda":
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    torch._assert_async(torch.zeros(1, device=device))
    torch.cuda.synchronize()


# For a spec's `trainer_kwargs`


def stopwatch(*_: object) -> dict[str, Any]:
    return {"callbacks": [Stopwatch()]}


def kill(*_: object) -> dict[str, Any]:
    return {"callbacks": [_FaultOnce(_kill)]}


def out_of_memory(*_: object) -> dict[str, Any]:
    return {"callbacks": [_FaultOnce(_exceed_a_memory_cap)]}


def device_assert(*_: object) -> dict[str, Any]:
    return {"callbacks": [_FaultOnce(_trip_an_assert)]}
