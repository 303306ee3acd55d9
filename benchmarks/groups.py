"""A run on two devices, beside plain TRL under torchrun: a switch under DDP, and a rank's peak memory under FSDP2."""

import argparse
import contextlib
import json
import os
import re
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import setting, switch
from support import two_gpus
from support.fleets import Fleet, wait_until
from support.plain import train
from support.torchrun import torchrun

RANKS = 2


def visible_gpus(options: argparse.Namespace) -> str | None:
    return os.environ.get("CUDA_VISIBLE_DEVICES") if options.device == "cuda" else ""


@contextlib.contextmanager
def pair(options: argparse.Namespace, live_budget: int) -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory() as folder:
        up, variables = ["--workers", RANKS], {}
        if options.device == "cuda":
            up, variables = two_gpus.fleet_options(Path(folder), visible_gpus(options))
        with setting.home(options, RANKS, TUNEFLEET_LIVE_BUDGET=str(live_budget), **variables) as fleet:
            fleet.cli("up", *up)
            yield fleet


def sharded_spec(options: argparse.Namespace) -> dict:
    return setting.spec(options, "sharded", None, max_steps=4, fsdp=True) | {"devices_per_run": RANKS, "chunks": 2}


def under_torchrun(options: argparse.Namespace, kind: str) -> list[float]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        own = [f"--{name}={getattr(options, name)}" for name in ("model", "device", "repeats")]
        torchrun(RANKS, "benchmarks.groups", kind, *own, f"--baseline-in={folder}", gpus=visible_gpus(options))
        return json.loads(Path(folder, "result").read_text())


def baseline_on_a_rank(options: argparse.Namespace, folder: Path) -> None:
    two_gpus.share_one_gpu_under_torchrun()
    if options.kinds == ["memory"]:
        train(sharded_spec(options), options.device, folder / "model")
        on_gpu = options.device == "cuda"
        result = [torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(0).ru_maxrss << 10]
    else:
        device = f"cuda:{os.environ['LOCAL_RANK']}" if options.device == "cuda" else "cpu"
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
        result = switch.stock_resumes(options, base, folder)
    if os.environ["RANK"] == "0":
        (folder / "result").write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # gloo's threads now and then abort a process that is shutting down.


def peak_of_a_rank(options: argparse.Namespace) -> int:
    """The run is rebuilt for its second chunk. On a CPU the peak covers the loading, snapshots and export too."""
    with pair(options, live_budget=0) as fleet:
        statuses = [Path(f"/proc/{worker['pid']}/status") for worker in fleet.wait_for_workers()]
        sweep, peaks = fleet.submit(sharded_spec(options)), []

        def has_ended() -> bool:  # A worker resets its high-water mark at each chunk, so the mark is read often.
            peaks.extend(int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) << 10 for status in statuses)
            return len(peaks) % 100 == 0 and sweep.state == "finished"

        wait_until(has_ended, seconds=3600, pause=0.02)
        (run,) = fleet.sweep(sweep.name)["runs"]
        assert (run["state"], run["retries"]) == ("completed", 0), run
        return run["throughput"]["peak_memory"] if options.device == "cuda" else max(peaks)


def main() -> None:
    parser = setting.parser(__doc__, setting.SMOLLM)
    parser.add_argument("kinds", nargs="*", default=["live", "rebuilt", "memory"], help="live, rebuilt or memory")
    parser.add_argument("--baseline-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.baseline_in:
        baseline_on_a_rank(options, options.baseline_in)
    if switch_kinds := [kind for kind in options.kinds if kind != "memory"]:
        stock = setting.show("Stock save, build and resume under DDP", under_torchrun(options, "live"), "s")
    for kind in switch_kinds:
        with pair(options, live_budget=1 << 40 if kind == "live" else 0) as fleet:
            times = switch.switches(fleet, options, setting.LORA, 8 if kind == "live" else 4, devices=RANKS)
        print(f"  {stock / setting.show(f'Switch to a {kind} LoRA run under DDP', times, 's'):.1f} times less")
    if "memory" in options.kinds:
        repeats = range(options.repeats)
        plain = setting.show(
            "A rank of plain FSDP2", [under_torchrun(options, "memory")[0] / 2**20 for _ in repeats], "MiB"
        )
        ours = setting.show("A rank on the fleet", [peak_of_a_rank(options) / 2**20 for _ in repeats], "MiB")
        print(f"  {ours / plain:.2f} times as much")


if __name__ == "__main__":
    main()
