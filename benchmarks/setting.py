"""What the benchmarks on real models share: their options, a fleet, and the same training under plain TRL."""

import argparse
import atexit
import contextlib
import csv
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from support.fleets import Fleet

SMOLLM, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
LORA = {"r": 16, "target_modules": "all-linear"}
ARGS = {"per_device_train_batch_size": 1, "learning_rate": 1e-4, "logging_steps": 1, "activation_checkpointing": False}


def named_or_random(model: str) -> str:
    """For `random:WIDTHxLAYERS`, the folder of a new Llama with random weights, which needs no network."""
    if not (size := re.fullmatch(r"random:(\d+)x(\d+)", model)):
        return model
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    from support.tiny import make_tokenizer

    (width, layers), tokenizer, folder = map(int, size.groups()), make_tokenizer(), tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": max(1, width // 64)}
    tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    set_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, **shape, **tokens)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.chat_template = None  # The benchmarks' rows are plain text.
    tokenizer.save_pretrained(folder)
    return folder


def parser(description: str, model: str, repeats: int = 3) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default=model, type=named_or_random, help="a name, a folder or random:WIDTHxLAYERS")
    options.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options.add_argument("--repeats", type=int, default=repeats)
    return options


def orders() -> list[dict]:
    with (Path(__file__).parents[1] / "examples/orders/orders.csv").open(encoding="utf-8") as file:
        return [{"prompt": f"{row['order']}\n", "completion": row["ticket"]} for row in csv.DictReader(file)]


def spec(options: argparse.Namespace, name: str, lora: dict | None = LORA, **args: object) -> dict:
    """The base is in float32 on either device, as under plain TRL."""
    model, data = {"name": options.model, "dtype": "float32"}, {"train": orders()}
    return {"name": name, "trainer": "sft", "model": model, "data": data, "lora": lora, "args": ARGS | args}


@contextlib.contextmanager
def home(options: argparse.Namespace, workers: int = 1, **variables: str) -> Iterator[Fleet]:
    """A new home, whose fleet is not up yet."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if options.device == "cuda" else ""
    variables = {"CUDA_VISIBLE_DEVICES": visible, "OMP_NUM_THREADS": os.environ["OMP_NUM_THREADS"]} | variables
    gpus = "all" if options.device == "cuda" else None  # The baselines compute there too, so the GPU is not idle.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleet(folder, None, workers, gpus=gpus, **variables)) as fleet,
    ):
        yield fleet


def train(fleet: Fleet, spec: dict) -> list[dict]:
    runs = fleet.train(spec, seconds=None)["runs"]
    assert not any(run["error"] or run["retries"] for run in runs), runs
    return runs


def plain_script(options: argparse.Namespace, *specs: dict) -> list[dict]:
    """Trains them in turn, in one new process."""
    command = [sys.executable, Path(__file__).with_name("script.py"), options.device]
    result = subprocess.run(command, input=json.dumps(specs), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def turns(runs: list[dict]) -> list[dict]:
    """All the chunks in the order of their starts."""
    chunks = [
        chunk | {"run": run["id"], "last": chunk["to_step"] == run["step"]} for run in runs for chunk in run["chunks"]
    ]
    return sorted(chunks, key=lambda chunk: chunk["first_step_at"])


def show(title: str, values: Sequence[float], unit: str) -> float:
    median = statistics.median(values)
    print(f"{title}: {median:.4g} {unit} (median of {', '.join(f'{value:.4g}' for value in values)})", flush=True)
    return median
