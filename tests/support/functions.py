"""Functions such as users write."""

import asyncio
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling


def distinct_letters(completions, **kwargs):
    return [float(len(set(completion))) for completion in completions]


async def noisy_length(completions, log_metric, **kwargs):
    await asyncio.sleep(0)
    log_metric("longest", max(map(len, completions)))
    return [len(completion) + random.random() for completion in completions]


def noisy_model(name):
    model = AutoModelForCausalLM.from_pretrained(name)
    print("The factory is called.")
    with torch.no_grad():
        model.model.norm.weight += torch.rand_like(model.model.norm.weight)
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 0.5)
    return model, AutoTokenizer.from_pretrained(name)


def freezing_layer_0(model, tokenizer):
    model.model.layers[0].requires_grad_(False)
    return {}


def masking_collator(model, tokenizer):
    pad = DataCollatorForLanguageModeling(tokenizer.pad_token_id)

    def collate(rows):
        batch = pad(rows)
        batch["input_ids"][torch.rand(batch["input_ids"].shape) < random.random() / 2] = tokenizer.pad_token_id
        return batch

    return {"data_collator": collate}


class Averaging(TrainerCallback):
    """Pulls the weights towards their running mean, cuts the first epoch short, and stops early."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.means = [weight.detach().clone() for weight in model.parameters() if weight.requires_grad]
        self.steps = 0

    def on_step_end(self, args, state, control, model, **kwargs):
        self.steps += 1
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for mean, weight in zip(self.means, trained, strict=True):
            weight.data.lerp_(mean.lerp_(weight.data, 0.5), 0.1 * random.random())
        control.should_epoch_stop = self.steps == 4
        control.should_training_stop |= self.steps == 8


def stateful_callback(model, tokenizer):
    return {"callbacks": [Averaging()]}


class Recorder(TrainerCallback):
    """Writes each event that it hears to a file."""

    def __init__(self, path):
        self.path, self.heard = path, 0

    def record(self, event, state):
        self.heard += 1
        with self.path.open("a") as file:
            file.write(f"{self.heard} {event} {state.global_step} {state.epoch}\n")


for event in [name for name in vars(TrainerCallback) if name.startswith("on_")]:
    setattr(Recorder, event, lambda self, args, state, control, event=event, **kwargs: self.record(event, state))
