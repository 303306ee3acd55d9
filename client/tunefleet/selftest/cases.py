"""The specs that the selftest trains: each trainer, with each method and precision."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from tunefleet_common.protocol.selftest import PlainFolder
from tunefleet_common.spec.trainers import TRAINERS

METHODS = ("lora", "qlora", "full")
PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
"""Maps each precision to the dtype of a frozen base. Trained weights stay in float32, as mixed precision needs."""
STEPS = 10
GROUP_SIZE = 2
SLOTS = 2

_TRIED_IN_EVERY_WAY = ("sft", "dpo", "grpo")
_LORA = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.2, "target_modules": "all-linear"}
_ARGS = {"learning_rate": 5e-3, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
_TRAINER_ARGS: dict[str, dict[str, Any]] = {
    "sft": {"gradient_accumulation_steps": 2},
    "dpo": {"disable_dropout": False},
    # A generation batch lasts three steps, so that chunks end in the middle of a generation batch.
    "grpo": {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "steps_per_generation": 3},
    "kto": {"disable_dropout": False},
    "rloo": {"max_completion_length": 4, "steps_per_generation": 3},
    "reward": {"disable_dropout": False},
    "distillation": {"max_completion_length": 4, "gradient_accumulation_steps": 2},
}

Spec = dict[str, Any]


def function(name: str) -> str:
    return f"tunefleet_gpuworker.selftest.functions:{name}"


@dataclass(frozen=True)
class Case:
    trainer: str
    method: str
    precision: str

    @property
    def name(self) -> str:
        return f"{self.trainer} {self.method} {self.precision}"

    def spec(self, folder: PlainFolder) -> Spec:
        model = {"name": str(folder.tiny_model), "dtype": "float32"}
        if self.method != "full":
            model["dtype"] = PRECISIONS[self.precision]
        if self.method == "qlora":
            model["quantization"] = "nf4"
        own_args = {
            "bf16": self.precision == "bf16",
            "fp16": self.precision == "fp16",
            "full_determinism": True,
            "max_steps": STEPS,
            "logging_steps": 1,
            "log_level": "info",  # So that the run's log shows each build of its trainer.
        }
        spec: Spec = {
            "trainer": self.trainer,
            "model": model,
            "lora": None if self.method == "full" else _LORA,
            "args": _ARGS | _TRAINER_ARGS[self.trainer] | own_args,
            "data": {split: str(folder.rows(self.trainer, split)) for split in ("train", "eval")},
        }
        if TRAINERS[self.trainer].takes_rewards:
            spec["rewards"] = [function("distinct_letters")]
        if TRAINERS[self.trainer].takes_teacher:
            spec["teacher"] = str(folder.tiny_teacher)
        return spec


@dataclass(frozen=True)
class GroupCase(Case):
    """A case that is trained on GROUP_SIZE devices, and on the plain side under torchrun."""

    parallelism: Literal["ddp", "fsdp2"]

    @property
    def name(self) -> str:
        return f"{self.parallelism} {super().name}"

    def spec(self, folder: PlainFolder) -> Spec:
        spec: Spec = super().spec(folder) | {"devices_per_run": GROUP_SIZE}
        if self.parallelism == "fsdp2":
            spec["args"]["fsdp"] = True
        return spec


GROUP_CASES = (GroupCase("sft", "lora", "fp32", "ddp"), GroupCase("sft", "full", "fp32", "fsdp2"))


def all_cases() -> list[Case]:
    """The other trainers share most of their code with these three, so they try each method and precision once."""
    cases = [Case(*parts) for parts in itertools.product(_TRIED_IN_EVERY_WAY, METHODS, PRECISIONS)]
    others = [trainer for trainer in TRAINERS if trainer not in _TRIED_IN_EVERY_WAY]
    return cases + [Case(trainer, *way) for trainer in others for way in zip(METHODS, PRECISIONS, strict=True)]


def timing_spec(folder: PlainFolder, steps: int) -> Spec:
    """A LoRA run as users train it: without `full_determinism`, and without a log at each step."""
    return {
        "trainer": "sft",
        "model": {"name": str(folder.tiny_model), "dtype": "float32"},
        "lora": _LORA,
        "args": _ARGS | {"bf16": False, "max_steps": steps},
        "data": {"train": str(folder.rows("sft", "train"))},
    }


def sweep_of(name: str, specs: list[Spec], chunks: int) -> Spec:
    """Returns a sweep with a run for each spec, in order. The specs must have the same trainer."""
    configs = [{key: value for key, value in spec.items() if key != "trainer"} for spec in specs]
    return {
        "name": name,
        "trainer": specs[0]["trainer"],
        "configs": configs,
        "chunks": chunks,
        "cadence": {"evaluate": None},
        "trackers": [],
    }
