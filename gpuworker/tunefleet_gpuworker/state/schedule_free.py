"""Swaps in a schedule-free optimizer's result: the running average of the weights that it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer

from tunefleet_gpuworker.state import shards


@contextmanager
def averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Within the block the model has the weights that TRL evaluates. Under other optimizers this does nothing.

    The optimizer's own `train()` would swap back with rounding errors, so the weights are restored from a copy.
    """
    groups = trainer.optimizer.param_groups if trainer.optimizer else []
    in_training = [group for group in groups if group.get("train_mode")]
    weights = [shards.local(weight) for group in in_training for weight in group["params"]]
    copies = [(weight, weight.detach().to("cpu", copy=True)) for weight in weights]
    if in_training:
        trainer.optimizer.eval()
    try:
        yield
    finally:
        with torch.no_grad():
            for weight, copy in copies:
                weight.copy_(copy)
        for group in in_training:
            group["train_mode"] = True
