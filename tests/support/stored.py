"""The sweeps in the stored homes. They must stay as they are, or those homes no longer match them."""

from support import hub, tiny

_COMMON = {
    "model": "team/tiny",
    "chunks": 6,
    "trackers": [],
    "lora": {"r": 2, "lora_dropout": 0.1, "target_modules": ["q_proj"]},
}
_ARGS = {"learning_rate": 5e-3, "per_device_train_batch_size": 2, "max_steps": 12, "logging_steps": 1}
_GRPO = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 3}

SPECS = {
    name: _COMMON | {"name": name, "trainer": trainer, "data": {"train": rows, "eval": rows[:2]}, "args": _ARGS | args}
    for name, trainer, rows, args in [
        ("finished", "sft", tiny.rows(9), {"max_steps": 4}),
        ("sft", "sft", tiny.rows(9), {}),
        ("dpo", "dpo", tiny.pairs(9), {}),
        ("grpo", "grpo", tiny.rows(9), _GRPO),
    ]
}

SHARDED = SPECS["sft"] | {"name": "sharded", "devices_per_run": 2, "chunks": 3, "args": _ARGS | {"fsdp": True}}
"""In the homes from format 3 on."""

OWN_CLASS = SPECS["dpo"] | {
    "name": "own class",
    "trainer": {"class": {"call": "functions.py:Fading", "kwargs": {"rate": 0.8}}, "base": "reward"},
    "data": {
        "train": [{"file": tiny.pairs(4), "repeat": 2}, {"file": tiny.pairs(6, seed=1), "repeat": 0.5}],
        "eval": tiny.pairs(3, seed=2),
    },
    "objective": {"eval_loss": "min"},
    "seeds": [7],
    "select": "best",
}
"""In the homes from format 3 on: a reward model, whose class has parameters and state, on a mixture. It has
seeds, and is ranked at its best evaluation."""


IN_ROUNDS = SPECS["sft"] | {
    "name": "in rounds",
    "data": {"train": tiny.rows(9), "eval": tiny.rows(40, seed=1)},
    "args": _ARGS | {"learning_rate": {"choice": [1e-5, 1e-4, 5e-3]}},
    "prune": "auto",
    "budget": {"steps": 20},
}
"""In the homes from format 3 on: runs that have been set aside with partial scores, and one that goes on."""

COLLECTED = SPECS["finished"] | {
    "name": "collected",
    "args": _ARGS | {"max_steps": 2, "learning_rate": {"choice": [5e-3, 1e-5]}},
    "priority": "low",
    "tags": ["kept"],
}
"""In the homes from format 4 on: `gc` has freed its second run."""
FROM_A_BUNDLE = "from a bundle"
"""In the homes from format 4 on: the name of a sweep that has trained the best run of `COLLECTED` again."""


def hub_variables(url, folder):
    return {"HF_ENDPOINT": url, "HF_HOME": str(folder / "hf"), "HF_TOKEN": hub.TOKEN, "NO_PROXY": "127.0.0.1"}
