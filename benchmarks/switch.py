"""The time from one run's last step to the next run's first, beside stock TRL resume and beside a plain copy."""

import argparse
import contextlib
import copy
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks import setting
from support.fleets import Fleet
from tunefleet import choice

RUNS = 3


def switches(
    fleet: Fleet, options: argparse.Namespace, lora: dict | None, chunks: int, devices: int = 1
) -> list[float]:
    """Each sweep's median, between two runs that have both had a chunk, and will have another."""
    medians = []
    for repeat in range(options.repeats):
        spec = setting.spec(options, str(repeat), lora, max_steps=chunks, seed=choice(*range(RUNS)))
        runs = setting.train(fleet, spec | {"chunks": chunks, "devices_per_run": devices})
        gaps = [
            after["first_step_at"] - before["last_step_at"]
            for before, after in itertools.pairwise(setting.turns(runs))
            if before["run"] != after["run"] and after["from_step"] and not before["last"]
        ]
        medians.append(statistics.median(gaps))
        fleet.client().sweep(spec["name"]).delete()
    return medians


def on_one_worker(options: argparse.Namespace, lora: dict | None, live_budget: int, chunks: int) -> list[float]:
    with setting.home(options, TUNEFLEET_LIVE_BUDGET=str(live_budget)) as fleet:
        return switches(fleet, options, lora, chunks)


class OneStep(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.time())

    def on_step_end(self, args: object, state: object, control: object, **_: object) -> None:
        control.should_save = control.should_training_stop = True
        self.times.append(time.time())


def stock_resumes(options: argparse.Namespace, base: torch.nn.Module, folder: str | Path) -> list[float]:
    """`folder` is in shared memory. Each trainer gets the loaded base and the tokenized rows for nothing."""
    tokenizer, timer, count = AutoTokenizer.from_pretrained(options.model), OneStep(), 2 * options.repeats + 3
    rows = Dataset.from_list([dict(tokenizer(row["prompt"] + row["completion"])) for row in setting.orders()])
    bases = [
        copy.deepcopy(base, {id(each): torch.nn.Parameter(each.data) for each in base.parameters()})
        for _ in range(count)
    ]
    args = setting.ARGS | {"use_cpu": options.device == "cpu", "bf16": False, "disable_tqdm": True}
    with contextlib.redirect_stdout(sys.stderr):
        for turn in range(count):
            config = SFTConfig(f"{folder}/{turn % 2}", dataset_kwargs={"skip_prepare_dataset": True}, **args)
            parts = {"processing_class": tokenizer, "peft_config": LoraConfig(**setting.LORA), "callbacks": [timer]}
            SFTTrainer(bases.pop(), config, train_dataset=rows, **parts).train(resume_from_checkpoint=turn > 1)
    return [began - ended for ended, began in zip(timer.times[3::2], timer.times[4::2], strict=False)]


def plain_copies(base: torch.nn.Module, repeats: int) -> tuple[list[float], list[float]]:
    """The weights and Adam's two moments, out to the host and back: through new memory, and through used memory."""
    state, new, used = [weight.detach().clone() for weight in base.parameters() for _ in range(3)], [], []
    for _ in range(repeats):
        for times in (new, used):
            began = time.monotonic()
            if times is new:
                held = [torch.empty_like(tensor, device="cpu") for tensor in state]
            for target, source in (*zip(held, state, strict=True), *zip(state, held, strict=True)):
                target.copy_(source)
            times.append(time.monotonic() - began)
        del held
    return new, used


def main() -> None:
    parser = setting.parser(__doc__, setting.SMOLLM)
    parser.add_argument("kinds", nargs="*", default=["live", "rebuilt", "full"], help="live, rebuilt or full")
    options = parser.parse_args()
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    if lora_kinds := [kind for kind in options.kinds if kind != "full"]:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            stock = setting.show("Stock save, build and resume", stock_resumes(options, base, folder), "s")
    for kind in lora_kinds:
        times = on_one_worker(options, setting.LORA, 1 << 40 if kind == "live" else 0, 8 if kind == "live" else 4)
        print(f"  {stock / setting.show(f'Switch to a {kind} LoRA run', times, 's'):.1f} times less")
    if "full" in options.kinds:
        new, used = plain_copies(base, options.repeats)
        copies = [
            setting.show(f"Copy through {kind} memory", times, "s") for kind, times in (("new", new), ("used", used))
        ]
        # The budget is for parked runs, so with this one only the run that trains is in memory.
        ours = setting.show("Switch between full fine-tunes", on_one_worker(options, None, 1, 4), "s")
        print(f"  {ours / copies[0]:.1f} and {ours / copies[1]:.1f} times as long")


if __name__ == "__main__":
    main()
