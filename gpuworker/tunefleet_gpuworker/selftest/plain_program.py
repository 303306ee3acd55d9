"""A program that builds the selftest's model and rows, and trains or times its specs under plain TRL."""

import json
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tunefleet_common.protocol.selftest import TIMING_TURNS, PlainFolder, PlainOutcome, PlainTimes
from tunefleet_gpuworker.selftest import plain, tiny
from tunefleet_gpuworker.selftest.functions import Stopwatch

_ROWS: dict[str, Callable[[int, int], list[dict[str, Any]]]] = {
    **dict.fromkeys(("sft", "grpo", "rloo", "distillation"), tiny.rows),
    **dict.fromkeys(("dpo", "reward"), tiny.pairs),
    "kto": tiny.labelled,
}
_ROW_COUNTS = {"train": 14, "eval": 2}
_SWITCHES = 2
"""How many checkpoint-and-resume switches each turn of the timing measures."""


def _describe(device: str) -> str:
    # No matrix product yet: cuBLAS's workspace is fixed at its first use, and `full_determinism` must size it.
    torch.ones(1, device=device).add(1).item()
    if device == "cpu":
        return f"torch {torch.__version__}, with {torch.backends.cpu.get_cpu_capability()} instructions"
    gpu = torch.cuda.get_device_properties(0)
    return (
        f"torch {torch.__version__}, with CUDA {torch.version.cuda}, on {gpu.name} "
        f"(compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / (1 << 30):.0f} GiB)"
    )


def _prepare(folder: PlainFolder, device: str) -> None:
    description = _describe(device)
    tiny.make_model(folder.tiny_model)
    tiny.make_model(folder.tiny_teacher, seed=1)
    for trainer, make_rows in _ROWS.items():
        for seed, (split, count) in enumerate(_ROW_COUNTS.items()):
            lines = [json.dumps(row) + "\n" for row in make_rows(count, seed)]
            folder.rows(trainer, split).write_text("".join(lines))
    folder.device_description.write_text(description)


def _read_spec(path: Path) -> dict[str, Any]:
    """Reads a spec, with rows in place of file names and functions in place of function names."""
    spec = json.loads(path.read_text())
    for split, file in spec["data"].items():
        spec["data"][split] = [json.loads(line) for line in Path(file).read_text().splitlines()]
    if "rewards" in spec:
        spec["rewards"] = [pkgutil.resolve_name(name) for name in spec["rewards"]]
    return spec


def _lacking_precision(args: dict[str, Any], device: str) -> str | None:
    if args["fp16"] and device == "cpu":
        return "Accelerate has no mixed precision in fp16 on a CPU"
    if args["bf16"] and device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "this GPU has no bf16"
    return None


def _train_case(folder: PlainFolder, case: str, device: str) -> PlainOutcome:
    spec = _read_spec(folder.spec(case))
    if reason := _lacking_precision(spec["args"], device):
        return PlainOutcome(skipped=reason)
    try:
        history, evaluation = plain.train(spec, device, folder.trained_model(case))
    except Exception as error:  # noqa: BLE001 - The other cases go on.
        traceback.print_exc()
        return PlainOutcome(error=f"{type(error).__name__}: {error}")
    return PlainOutcome(history=history, final_evaluation=evaluation)


def _train_cases(folder: PlainFolder, device: str) -> None:
    """Trains the cases that have no outcome yet, so that a new process can get past a crash."""
    if not folder.device_description.exists():
        _prepare(folder, device)
    for case in folder.cases():
        if (path := folder.outcome(case)).exists():
            continue
        path.write_text(PlainOutcome(error="its process crashed or hung").model_dump_json())
        path.write_text(_train_case(folder, case, device).model_dump_json())
        if device == "cuda":
            torch.cuda.synchronize()  # Ends this process if the case has ruined the CUDA context.


def _train_rank(folder: PlainFolder, device: str, case: str) -> None:
    """Trains a case as one of torchrun's ranks. The first rank to fail writes the outcome, and otherwise rank 0."""
    outcome, path = _train_case(folder, case, device), folder.outcome(case)
    if not outcome.error:
        torch.distributed.barrier()
    if (outcome.error or os.environ["RANK"] == "0") and not path.exists():
        unfinished = path.with_suffix(f".rank{os.environ['RANK']}")
        unfinished.write_text(outcome.model_dump_json())
        unfinished.rename(path)
    os._exit(bool(outcome.error))  # gloo's threads now and then abort a process that is shutting down.


class _OneStep(TrainerCallback):
    """Has the trainer save a checkpoint and stop after one step."""

    began = ended = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_training_stop = True
        self.ended = time.perf_counter()


def _train_with(
    callback: TrainerCallback, spec: dict[str, Any], output: str, device: str, resume: bool = False
) -> None:
    plain.reset_libraries()
    trainer = plain.make_trainer(spec, output, device)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)


def _time(spec: dict[str, Any], device: str) -> PlainTimes:
    stopwatch, steps = Stopwatch(), [_OneStep() for _ in range(_SWITCHES + 1)]
    with tempfile.TemporaryDirectory() as output:
        _train_with(stopwatch, spec, output, device)
    with tempfile.TemporaryDirectory() as output:
        for number, step in enumerate(steps):
            _train_with(step, spec, output, device, resume=number > 0)
    switches = [after.began - before.ended for before, after in pairwise(steps)]
    return PlainTimes(step_starts=stopwatch.step_starts, switches=switches)


def _time_in_turns(folder: PlainFolder, device: str) -> None:
    """Times plain TRL in turns with the fleet, and idles during the fleet's turn."""
    for turn in range(TIMING_TURNS):
        while not folder.timing_spec(turn).exists():
            time.sleep(0.1)
        unfinished = folder.times(turn).with_suffix(".unfinished")
        unfinished.write_text(_time(_read_spec(folder.timing_spec(turn)), device).model_dump_json())
        unfinished.rename(folder.times(turn))


def main(task: str, root: str, *arguments: str) -> None:
    """Runs the task `train`, `time`, or under torchrun `train_rank`, which takes a case's name.

    Each needs its own process, since `full_determinism` slows a process for good.
    """
    # `fast_imports.load` hides W&B while TRL is imported. TRL's model card would fail if it saw W&B afterwards.
    sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]
    device = "cuda" if os.environ["CUDA_VISIBLE_DEVICES"] else "cpu"
    tasks: dict[str, Callable[..., None]] = {"train": _train_cases, "time": _time_in_turns, "train_rank": _train_rank}
    tasks[task](PlainFolder(Path(root)), device, *arguments)
