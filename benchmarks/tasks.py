"""Four fine-tuning tasks on public data, each with 64 random configurations, for the benchmarks of pruning."""

import csv
import itertools
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PYTHIA = "EleutherAI/pythia-14m"
RUNS = 64


def e2e(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [{"prompt": f"{row['mr']}\n", "completion": row["ref"]} for row in csv.DictReader(file)]


def preferences(path: Path) -> list[dict]:
    return [
        {"prompt": f"{row['instruction']} {row['input']}".strip() + "\n"}
        | {name: row[name] for name in ("chosen", "rejected")}
        for row in json.loads(path.read_text(encoding="utf-8"))
    ]


def instructions(path: Path) -> list[dict]:
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in preferences(path)]


def split(rows: list[dict], held_out: int) -> dict[str, list[dict]]:
    """Each eval row has a prompt of its own, which no train row has. Both parts are in random order."""
    rows = random.Random(0).sample(rows, len(rows))
    unseen = dict(itertools.islice({row["prompt"]: row for row in rows}.items(), held_out))
    return {"train": [row for row in rows if row["prompt"] not in unseen], "eval": list(unseen.values())}


@dataclass(frozen=True)
class Task:
    trainer: str
    read: Callable[[Path], list[dict]]
    steps: int
    batch: int
    eval_rows: int
    rates: tuple[float, float]
    has_lora: bool = True

    def configs(self, name: str) -> list[dict]:
        chance = random.Random(name)
        return [self._draw(chance) for _ in range(RUNS)]

    def _draw(self, chance: random.Random) -> dict:
        args = {
            "learning_rate": float(f"{math.exp(chance.uniform(*map(math.log, self.rates))):.3g}"),
            "lr_scheduler_type": chance.choice(["linear", "cosine", "constant_with_warmup"]),
            "warmup_steps": chance.choice([0, 0.03, 0.1]),
            "weight_decay": chance.choice([0, 0.1]),
        }
        lora = {
            "r": chance.choice([4, 16, 64]),
            "lora_alpha": chance.choice([16, 32]),
            "target_modules": chance.choice(["all-linear", ["query_key_value"]]),
        }
        return {"args": args, "lora": lora if self.has_lora else None}


TASKS = {
    "e2e-lora": Task("sft", e2e, steps=128, batch=4, eval_rows=128, rates=(2e-5, 1e-2)),
    "e2e-full": Task("sft", e2e, steps=128, batch=2, eval_rows=64, rates=(5e-6, 3e-3), has_lora=False),
    "instructions-full": Task(
        "sft", instructions, steps=128, batch=4, eval_rows=128, rates=(2e-6, 2e-3), has_lora=False
    ),
    "preferences-dpo": Task("dpo", preferences, steps=128, batch=2, eval_rows=64, rates=(5e-6, 3e-3)),
}
