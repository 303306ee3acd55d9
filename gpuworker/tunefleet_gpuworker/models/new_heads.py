"""The scoring head that a language model gets when it is loaded as a reward model.

The model notes which of its modules the checkpoint lacked. Runs with different seeds can then share all its other
weights, while each draws its own head.
"""

from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForSequenceClassification, PreTrainedModel, set_seed

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import ModelSpec
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.process.random_state import RandomState, get_rng
from tunefleet_gpuworker.trainers import compat

SCORING_TASK = "SEQ_CLS"


def load_scorer(name: str | None, options: dict[str, Any]) -> PreTrainedModel:
    options = {"num_labels": 1} | options
    model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **options)
    model.untrained_modules = {key.rpartition(".")[0] for key in report["missing_keys"]}
    return model


def untrained_modules(model: PreTrainedModel) -> set[str]:
    """The names of the modules whose weights are random. A model from a factory has none that are known."""
    return getattr(model, "untrained_modules", set())


def fit_adapter(config: PeftConfig, model: PreTrainedModel, spec: ModelSpec, trainable: bool) -> None:
    """Readies an adapter's config for the kind of model that it is about to be loaded onto."""
    is_scorer, has_head = hasattr(model, "untrained_modules"), config.task_type == SCORING_TASK
    if has_head and model.can_generate():
        raise InputError(f"The adapter of {spec.label} belongs to a reward model, which cannot generate text.")
    if is_scorer and has_head:
        model.untrained_modules = set()
    elif is_scorer and trainable:
        raise InputError(
            "The starting adapter has no scoring head, so it cannot go on training as a reward model. Add lora: the "
            "adapter is then merged, and a new one is trained with a head."
        )
    elif is_scorer:
        config.task_type = None  # PEFT would look for the methods of a model that generates.


def draw(model: PreTrainedModel, seed: int) -> RandomState | None:
    """Gives the model a head of its own, as loading it under `seed` would. Returns the generators after that."""
    if not (names := untrained_modules(model)):
        return None
    # On several devices, TRL loads an unquantized model into the host's memory, and so draws there.
    draws_on_host = ranks.count() > 1 and not getattr(model, "is_quantized", False)
    set_seed(seed)
    for module in [module for name, module in model.named_modules() if name in names]:
        device = next(module.parameters()).device
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(
                module, key, torch.nn.Parameter(torch.empty_like(weight, device="cpu" if draws_on_host else device))
            )
        compat.initialize_weights(model, module)
        module.to(device)
    return get_rng()


def left_untrained(model: PreTrainedModel) -> Iterator[str]:
    """Warns of new modules that an adapter neither trains nor holds, such as BERT's pooler."""
    if not isinstance(model, PeftModel):
        return
    base = model.get_base_model()
    trained = [name for name, weight in base.named_parameters() if weight.requires_grad and ".lora_" not in name]
    for name in sorted(untrained_modules(base)):
        if not any(name.startswith(each.partition(".modules_to_save")[0]) for each in trained):
            yield (
                f"The checkpoint has no weights for {name}, and the adapter leaves that module random. So the export "
                "will score differently. Name the module in lora.modules_to_save."
            )
