"""Checks that this worker's GPU computes, before the worker takes any task."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

_ANSWER_SECONDS = 120
_LONGEST_PAUSE = 60


def gpu_memory() -> int:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def _compute() -> None:
    """Takes memory, launches kernels, calls cuBLAS and copies back, as a step does."""
    ones = torch.ones(64, 64, device="cuda")
    if (total := (ones @ ones).sum().item()) != 64**3:
        raise RuntimeError(f"A product of matrices gave {total}, and should give {64**3}.")


def _answer(connection: Connection) -> None:
    try:
        _compute()
    except Exception as error:  # noqa: BLE001 - torch raises several kinds, an AssertionError among them.
        connection.send(str(error).strip().partition("\n")[0] or type(error).__name__)
    else:
        connection.send(None)


def device_problem() -> str | None:
    """Tests the GPU in a subprocess, and returns what is wrong, if anything.

    A subprocess is needed because CUDA remembers a failed start, and a context would hold an idle GPU's memory. The
    caller must not have started CUDA, which does not survive a fork.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=[sender])
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_ANSWER_SECONDS) else f"The test gave no answer in {_ANSWER_SECONDS} s."
    except EOFError:
        return "The test's process crashed."
    finally:
        receiver.close()
        process.kill()
        process.join(_ANSWER_SECONDS)  # A process that hangs in the driver does not end even now.


def wait_for_device(on_problem: Callable[[str], None]) -> None:
    """Returns once the GPU computes, or at once on a CPU worker."""
    gpu, pause = os.environ.get("CUDA_VISIBLE_DEVICES"), 1
    while gpu and (problem := device_problem()):
        on_problem(
            f"torch {torch.__version__} cannot compute on GPU {gpu} ({problem:.300}). `tunefleet doctor` on its "
            "machine says what to change. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty value."
        )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
