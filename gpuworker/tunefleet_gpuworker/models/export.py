"""Writes a run's model as a standard PEFT or Transformers folder."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from tunefleet_common.spec.config import RunConfig
from tunefleet_common.system.files import link_or_copy, replacing
from tunefleet_gpuworker.models.end_of_turn import write_generation_config
from tunefleet_gpuworker.process import progress_signal, ranks
from tunefleet_gpuworker.state import shards
from tunefleet_gpuworker.state.pins import Pins, environment
from tunefleet_gpuworker.state.schedule_free import averaged_weights


def _adapter_options(model: PreTrainedModel, config: RunConfig) -> dict[str, Any]:
    """The options for saving an adapter. On "auto", PEFT asks the Hub whether the embeddings have been resized."""
    spec, ends = config.model, (model.get_input_embeddings(), model.get_output_embeddings())
    may_resize = spec.factory or spec.tokenizer or spec.tokenizer_kwargs or spec.adapter or config.may_change_anything
    untouched = not may_resize and all(
        type(layer).__module__.startswith("torch.") for layer in ends if layer is not None
    )
    # DPO and GRPO keep a copy of a starting adapter as their reference. That copy is not saved.
    return {"selected_adapters": ["default"], "save_embedding_layers": False if untouched else "auto"}


def _exported_names(model: PreTrainedModel, weights: dict[str, torch.Tensor], options: dict[str, Any]) -> list[str]:
    if not isinstance(model, PeftModel):
        return list(weights)
    # PEFT renames the weights that it picks, and would gather real weights onto the GPU.
    stand_ins = {name: torch.empty(0) for name in weights}
    picked = get_peft_model_state_dict(model, dict(stand_ins), save_embedding_layers=options["save_embedding_layers"])
    picked_ids = set(map(id, picked.values()))
    return [name for name, stand_in in stand_ins.items() if id(stand_in) in picked_ids]


def _gathered_weights(model: PreTrainedModel, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Gathers a sharded model into rank 0's host memory, one weight at a time. Tied weights stay one tensor."""
    weights = {shards.unwrapped(name): each for name, each in model.state_dict(keep_vars=True).items()}
    gathered: dict[int, torch.Tensor] = {}
    for weight in [weights[name] for name in _exported_names(model, weights, options)]:
        if id(weight) not in gathered:
            whole = weight.detach().full_tensor() if shards.is_sharded(weight) else weight.detach()
            gathered[id(weight)] = whole.cpu() if ranks.is_leader() else torch.empty(0)
            progress_signal.beat()
    return {name: gathered.get(id(weight), torch.empty(0)) for name, weight in weights.items()}


def _is_plain_text(trainer: Trainer) -> bool:
    """Whether none of the train rows went through a chat template."""
    firsts = [part.train[0] for part in trainer.inputs.data.uniform_parts if part.train]
    texts = [next((row[key] for key in ("messages", "prompt", "chosen", "text") if key in row), None) for row in firsts]
    return all(isinstance(text, str) for text in texts)


def write_model(trainer: Trainer, config: RunConfig, pins: Pins, folder: Path) -> None:
    """Call this on every rank. Only rank 0 writes."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # Under FSDP2 it may be a compiled model.
    options = _adapter_options(model, config) if isinstance(model, PeftModel) else {}
    with averaged_weights(trainer):
        if config.is_sharded:
            options["state_dict"] = _gathered_weights(model, options)
        if not ranks.is_leader():
            return
        model.save_pretrained(folder, **options)
    trainer.processing_class.save_pretrained(folder)
    write_generation_config(model, trainer.processing_class, folder)
    resolved = config.model_dump(mode="json", exclude_defaults=True)
    resolved["model"]["dtype"] = str(model.dtype).removeprefix("torch.")
    # With trained tokens, the layer's `weight` is computed, which fails under FSDP2.
    resolved["embeddings"] = max(model.get_input_embeddings().parameters(), key=torch.numel).shape[0]
    resolved["pins"] = asdict(pins.with_loaded_kernels())
    resolved["environment"] = environment()
    resolved["is_plain_text"] = _is_plain_text(trainer)
    (folder / "tunefleet.json").write_text(json.dumps(resolved, indent=2) + "\n")
    open_up_weights(folder)


def open_up_weights(folder: Path) -> None:
    """Gives the weight files their config file's mode, which follows the umask. safetensors writes with mode 0600."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(next(folder.glob("*config.json")), weights)


def warnings(trainer: Trainer, folder: Path) -> Iterator[str]:
    """Warns if users' code has changed weights of the base that the adapter exported to `folder` leaves out."""
    model = trainer.model
    if not isinstance(model, PeftModel):
        return
    own = {id(weight) for weight in (*trainer.trained_weights.parameters.values(), *trainer.inputs.rewritten_weights)}
    names = [
        name for name, each in shards.named_parameters(model).items() if id(each) in own and ".default" not in name
    ]
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        left_out = sorted(set(names) - set(file.keys()))
    if left_out:
        yield (
            f"Your code has changed weights of the base, such as {left_out[0]}, and an exported adapter does not "
            "hold those. So the run's scores are not those of its export. Change the base in model.factory, or name "
            "the layers in lora.modules_to_save."
        )


def include_base(base: Path, folder: Path, url: str) -> None:
    """Copies `base` into an adapter's folder, which will be at `url`, and points the adapter's config at the copy."""
    shutil.copytree(base, folder / "base", copy_function=link_or_copy)
    if (settings := folder / "generation_config.json").exists():  # Whoever loads the adapter gets the base's.
        (folder / "base" / settings.name).unlink(missing_ok=True)  # A link to the file that other runs share.
        shutil.copy(settings, folder / "base")
    path, place = folder / "adapter_config.json", {"base_model_name_or_path": f"{url}/base", "revision": None}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | place, indent=2))


def write_base(make: Callable[[], tuple[PreTrainedModel, PreTrainedTokenizerBase]], folder: Path) -> None:
    with progress_signal.locked(folder.with_suffix(".lock")):
        if not folder.exists():
            with replacing(folder) as partial:
                for part in make():
                    part.save_pretrained(partial)
                open_up_weights(partial)
