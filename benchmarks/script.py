"""A plain TRL script, for the baselines that need a process of their own. It trains the spec on its input."""

import json
import resource
import sys
import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Timer(TrainerCallback):
    def __init__(self) -> None:
        self.steps_began: list[float] = []
        self.last_step_at = 0.0
        self.evaluations: list[tuple[float, float]] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.steps_began.append(time.time())

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self.last_step_at = time.time()

    def on_evaluate(self, *_: object, metrics: dict, **__: object) -> None:
        self.evaluations.append((time.time(), metrics["eval_loss"]))


def train(spec: dict, device: str) -> dict:
    began = time.time()
    timer, data = Timer(), {name: Dataset.from_list(rows) for name, rows in spec["data"].items()}
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = {"use_cpu": True, "bf16": False} if device == "cpu" else {}
        trainer = SFTTrainer(
            spec["model"]["name"],
            SFTConfig(folder, disable_tqdm=True, save_strategy="no", **on_cpu, **spec["args"]),
            train_dataset=data["train"],
            eval_dataset=data.get("eval"),
            peft_config=LoraConfig(task_type="CAUSAL_LM", **spec["lora"]),
            callbacks=[timer],
        )
        trainer.train()
        if "eval" in data:
            trainer.evaluate()
        trainer.save_model(folder)
    return {
        "seconds": time.time() - began,
        "first_step_at": timer.steps_began[0],
        "last_step_at": timer.last_step_at,
        "evaluations": timer.evaluations,
        "trained_bytes": sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad),
        "peak_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss << 10,
    }


if __name__ == "__main__":
    results = [train(spec, sys.argv[1]) for spec in json.load(sys.stdin)]
    print(f"\n{json.dumps(results)}")
