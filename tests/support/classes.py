"""Trainer classes such as users write."""

import random
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

with warnings.catch_warnings(action="ignore"):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

__all__ = ["CurriculumConfig", "CurriculumTrainer", "GKDConfig", "GKDTrainer"]


@dataclass
class CurriculumConfig(SFTConfig):
    momentum: float = 0.9


class RunningMean:
    def __init__(self, momentum):
        self.momentum, self.value = momentum, torch.ones(())

    def update(self, value):
        self.value.lerp_(value.detach().cpu().float(), 1 - self.momentum)


class Cooling(TrainerCallback):
    """Shares a list with its trainer, and changes one of the trainer's arguments."""

    def __init__(self, weights):
        self.weights, self.steps = weights, 0

    def on_step_end(self, args, state, control, **kwargs):
        self.steps += 1
        self.weights.append(1 + 1 / self.steps)
        args.max_grad_norm *= 0.8


class CurriculumTrainer(SFTTrainer):
    """Scales its loss by all that it has seen, in evaluations too."""

    def __init__(self, *arguments, scale=1.0, **keywords):
        super().__init__(*arguments, **keywords)
        self.scale, self.mean = scale, RunningMean(self.args.momentum)
        self.widths, self.weights = Counter(), [1.0]
        self.add_callback(Cooling(self.weights))

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.widths[inputs["input_ids"].shape[1]] += 1
        self.mean.update(loss)
        self.last_loss, last_loss = loss, getattr(self, "last_loss", loss)
        weight = self.scale * sum(self.weights) * len(self.widths) / self.widths.total() + 0.01 * last_loss.item()
        if model.training:
            weight *= 1 + random.random()
        self._metrics["train" if model.training else "eval"]["weight"].append(weight)
        loss = loss * weight / self.mean.value.item()
        return (loss, {}) if return_outputs else loss
