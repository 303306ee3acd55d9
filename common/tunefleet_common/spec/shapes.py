"""Runs have the same shape if they differ only in values that affect neither time nor memory, as the learning rate."""

from typing import Any

from tunefleet_common.spec.config import RunConfig

_COST_NEUTRAL_KEYS = {
    "adam_beta1", "adam_beta2", "adam_epsilon", "data_seed", "epsilon", "epsilon_high", "label_smoothing",
    "learning_rate", "lora_alpha", "lr_scheduler_kwargs", "lr_scheduler_type", "reward_weights", "run_name", "seed",
    "temperature", "use_rslora", "warmup_steps", "weight_decay", "desirable_weight", "undesirable_weight",
    "center_rewards_coefficient", "normalize_advantages", "reward_clip_range",
}  # fmt: skip
"""The keys of `args` and `lora` that affect neither time nor memory."""


def shape_of(config: RunConfig) -> RunConfig:
    def cost_relevant(values: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key not in _COST_NEUTRAL_KEYS}
        if "beta" in kept:  # beta affects the cost only by whether GRPO needs a reference model.
            kept["beta"] = bool(kept["beta"])
        return kept

    model = config.model.model_copy(update={"rank": None})
    lora = None if config.lora is None else cost_relevant(config.lora)
    return config.model_copy(update={"args": cost_relevant(config.args), "lora": lora, "model": model})
