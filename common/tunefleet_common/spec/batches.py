"""The size of a run's batches over all its devices, and the rules that a trainer which generates has for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tunefleet_common.errors import Fault
from tunefleet_common.spec.config import RunConfig

DEFAULT_BATCH = 8
"""Transformers' default for `per_device_train_batch_size`."""


@dataclass(frozen=True)
class Batch:
    """The rows of one optimizer step. For a trainer that generates, each completion counts as a row."""

    per_device: int
    devices: int
    accumulation: int

    @property
    def size(self) -> int:
        return self.per_device * self.devices * self.accumulation


def _count(config: RunConfig, key: str, default: int) -> int:
    """The argument's value. An invalid value has a fault of its own, and counts as the default here."""
    value = config.args.get(key)
    return value if type(value) is int and value > 0 else default


def train_batch(config: RunConfig) -> Batch:
    per_device = _count(config, "per_device_train_batch_size", DEFAULT_BATCH)
    return Batch(per_device, config.devices_per_run, _count(config, "gradient_accumulation_steps", 1))


def splits_batches(config: RunConfig) -> bool:
    """Whether Accelerate divides each batch among the devices, in place of giving each device a whole batch."""
    options = config.args.get("accelerator_config")
    return isinstance(options, dict) and bool(options.get("split_batches"))


def _generations(config: RunConfig) -> int:
    return _count(config, "num_generations", config.trainer_info.default_generations or 1)


def eval_generations(config: RunConfig) -> int:
    """How many completions are generated for each eval prompt."""
    return _count(config, "num_generations_eval", _generations(config))


def eval_batch_multiple(config: RunConfig) -> int:
    """The number that must divide `per_device_eval_batch_size`, so that the devices together hold whole groups."""
    return _share_of(eval_generations(config), config.devices_per_run)


def _share_of(group: int, factor: int) -> int:
    """The smallest number that, multiplied by `factor`, gives a multiple of `group`."""
    return group // math.gcd(group, factor)


def generation_faults(config: RunConfig) -> Iterator[Fault]:
    """The batches that would cut through a prompt's group of completions."""
    devices, multiple = config.devices_per_run, eval_batch_multiple(config)
    if config.data.eval and _count(config, "per_device_eval_batch_size", multiple) % multiple:
        whose = "a batch" if devices == 1 else f"the batches of {devices} devices together"
        problem = f"{whose} must hold whole groups of {eval_generations(config)} generations."
        yield Fault(("args", "per_device_eval_batch_size"), f"{problem} Use a multiple of {multiple}.")
    if devices > 1:  # On one device TRL's own message says it all, and fails only that run.
        yield from _generation_batch_faults(config)


def _generation_batch_faults(config: RunConfig) -> Iterator[Fault]:
    batch, group = train_batch(config), _generations(config)
    together = f"{batch.devices} devices x {batch.per_device} completions"
    if size := _count(config, "generation_batch_size", 0):
        multiple = math.lcm(batch.devices * batch.per_device, group)
        if config.args.get("steps_per_generation") is not None:
            yield Fault(("args", "steps_per_generation"), "generation_batch_size decides this. Keep one of them.")
        elif size % multiple:
            problem = f"this must hold whole batches of {together}, and whole groups of {group} generations."
            yield Fault(("args", "generation_batch_size"), f"{problem} Use a multiple of {multiple}.")
        return
    batches = _count(config, "steps_per_generation", batch.accumulation)
    if (size := batch.devices * batch.per_device * batches) % group:
        factors = together if batches == 1 else f"{together} x {batches} batches"
        problem = f"the run generates {factors} = {size} at once, which must be whole groups of {group} generations."
        fix = f"Use a multiple of {_share_of(group, batch.devices * batches)}, or change num_generations."
        yield Fault(("args", "per_device_train_batch_size"), f"{problem} {fix}")
