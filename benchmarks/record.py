"""Trains all the configurations of a task under plain TRL, and writes their curves for `benchmarks.replay`."""

import argparse
import contextlib
import csv
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks import tasks

SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
ROW_COUNTS, EVAL_BATCH = (8, 16, 32, 64), 8
TRAINERS = {"sft": (SFTTrainer, SFTConfig), "dpo": (DPOTrainer, DPOConfig)}


def save_with_small_vocabulary(rows: list[dict], folder: str) -> None:
    """Saves Pythia with only the tokens that the rows need. The other tokens' logits would take most of each step."""
    tokenizer = AutoTokenizer.from_pretrained(tasks.PYTHIA)
    texts = [row["prompt"] + text for row in rows for name, text in row.items() if name != "prompt"]
    texts += [row["prompt"] for row in rows]
    needed = {token for text in texts for token in tokenizer.tokenize(text)} | {tokenizer.eos_token}
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    for first, second in reversed(layout["model"]["merges"]):
        if first + second in needed:
            needed |= {first, second}
    old_ids = sorted(tokenizer.convert_tokens_to_ids(list(needed)))
    layout["model"]["vocab"] = {token: new for new, token in enumerate(tokenizer.convert_ids_to_tokens(old_ids))}
    layout["model"]["merges"] = [pair for pair in layout["model"]["merges"] if {*pair, "".join(pair)} <= needed]
    layout["added_tokens"] = [each for each in layout["added_tokens"] if each["content"] in needed]
    layout["post_processor"] = None
    small = Tokenizer.from_str(json.dumps(layout))
    ends = dict.fromkeys(["eos_token", "pad_token"], tokenizer.eos_token)
    PreTrainedTokenizerFast(tokenizer_object=small, **ends).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(tasks.PYTHIA, dtype=torch.float32)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[: len(old_ids)] = layer.weight.data[old_ids]
    model.resize_token_embeddings(len(old_ids))
    model.save_pretrained(folder)


class Recorder(TrainerCallback):
    """`eval_loss` is a mean over batches, so one evaluation also gives the loss of its first rows."""

    def __init__(self, trainer: SFTTrainer | DPOTrainer) -> None:
        self.curve: dict[str, float] = {}
        self._batch_losses: list[float] = []
        self._prediction_step, trainer.prediction_step = trainer.prediction_step, self._noting_loss
        trainer.add_callback(self)

    def _noting_loss(self, *arguments: object, **keywords: object) -> tuple:
        outputs = self._prediction_step(*arguments, **keywords)
        self._batch_losses.append(outputs[0].item())
        return outputs

    def on_step_end(self, args: object, state: object, control: object, **_: object) -> None:
        control.should_evaluate = control.should_log = state.global_step / state.max_steps in SHARES

    def on_log(self, args: object, state: object, control: object, logs: dict, **_: object) -> None:
        if "loss" in logs:
            self.curve[f"{state.global_step}/train"] = logs["loss"]

    def on_evaluate(self, args: object, state: object, control: object, metrics: dict, **_: object) -> None:
        losses, self._batch_losses = self._batch_losses, []
        self.curve[f"{state.global_step}"] = metrics["eval_loss"]
        for rows in [rows for rows in ROW_COUNTS if rows < len(losses) * EVAL_BATCH]:
            self.curve[f"{state.global_step}/{rows}"] = statistics.fmean(losses[: rows // EVAL_BATCH])


def train(task: tasks.Task, config: dict, data: dict[str, Dataset], folder: str, with_start: bool) -> dict[str, float]:
    trainer_class, config_class = TRAINERS[task.trainer]
    sizes = {"max_steps": task.steps, "per_device_train_batch_size": task.batch}
    fixed = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "logging_strategy": "no"}
    fixed |= {"precompute_ref_log_probs": True} if task.trainer == "dpo" else {}
    set_seed(42)
    trainer = trainer_class(
        folder,
        args=config_class(folder, disable_tqdm=True, save_strategy="no", **sizes, **fixed, **config["args"]),
        train_dataset=data["train"],
        eval_dataset=data["eval"],
        peft_config=config["lora"] and LoraConfig(task_type="CAUSAL_LM", **config["lora"]),
    )
    recorder = Recorder(trainer)
    if with_start:
        trainer.evaluate()
    trainer.train()
    return recorder.curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks.TASKS)
    parser.add_argument("data", type=Path, help="the task's data, as docs/performance.md names it")
    options = parser.parse_args()
    task = tasks.TASKS[options.task]
    parts, configs = tasks.split(task.read(options.data), task.eval_rows), task.configs(options.task)
    data = {name: Dataset.from_list(part[: task.steps * task.batch]) for name, part in parts.items()}
    path = Path(__file__).with_name("curves") / f"{options.task}.csv"
    with tempfile.TemporaryDirectory() as folder, path.open("w", buffering=1) as file:
        save_with_small_vocabulary([*data["train"], *data["eval"]], folder)
        writer, start = csv.writer(file, lineterminator="\n"), {}
        for number, config in enumerate(configs, 1):
            with contextlib.redirect_stdout(sys.stderr):
                curve = start | train(task, config, data, folder, with_start=not start)
            start = {name: value for name, value in curve.items() if name.partition("/")[0] == "0"}
            values = {"run": number} | config["args"] | (config["lora"] or {})
            if number == 1:
                writer.writerow([*values, *curve])
            writer.writerow([*values.values(), *(f"{value:.5g}" for value in curve.values())])


if __name__ == "__main__":
    main()
