"""Lets the runs on a worker, and the workers on a host, share one copy of each model's frozen weights."""

import copy
import pickle
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import length_hint
from pathlib import Path

import cloudpickle
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tunefleet_common.spec.strict import digest
from tunefleet_common.system.files import replacing, write_atomically
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.inputs.user_code import UserCode
from tunefleet_gpuworker.models.loading import Recipe
from tunefleet_gpuworker.models.shared_weights import ModelTemplate
from tunefleet_gpuworker.process import hub_kernels, progress_signal

_HOLLOW = "hollow "


def storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Maps each tensor's address to its size in bytes, so that shared memory is counted once."""
    return {tensor.data_ptr(): tensor.nbytes for tensor in tensors}


@dataclass(frozen=True)
class _Base:
    key: str
    template: ModelTemplate
    tokenizer: PreTrainedTokenizerBase

    def build(self) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """Builds a model, and a tokenizer with its own settings. The vocabulary is slow to copy, so it is shared."""
        parts = getattr(self.tokenizer, "__dict__", {}).values()
        shared = {id(part): part for part in parts if isinstance(part, Tokenizer) or length_hint(part) > 1000}
        return self.build_model(), copy.deepcopy(self.tokenizer, shared)

    def build_model(self) -> PreTrainedModel:
        model = self.template.build()
        hub_kernels.attach(model)
        return model


class Models:
    """Hands out models. `shared` holds the models made on this host; if it is None, each process makes its own."""

    def __init__(self, code: UserCode, shared: HostFolder | None) -> None:
        self._code, self._shared = code, shared
        self._bases: dict[str, _Base] = {}

    def view(self, recipe: Recipe) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """A model on the shared weights, and a tokenizer. Call `unshare` before training the model."""
        if recipe.is_sharded:  # FSDP2 replaces the weights with the run's own slices.
            return recipe.make(self._code)
        name = _name(recipe)
        self._import_factory(recipe)
        if name not in self._bases:
            self._bases[name] = self._from_host(recipe) if self._is_shared(recipe) else self._made(recipe)
        return self._bases[name].build()

    def private(self, recipe: Recipe, seed: int) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """A model whose weights may be written to."""
        if recipe.is_sharded or not (recipe.is_made and self._shared):
            return recipe.make(self._code, seed)
        self._import_factory(recipe)
        base = self._from_host(recipe)
        return base.build_model(), copy.deepcopy(base.tokenizer)

    def in_full(
        self, recipe: Recipe, seed: int, restored: Collection[str]
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """A private model for a full fine-tune. Skips loading the weights if `restored` names all of them."""
        if recipe.is_made:
            return self.private(recipe, seed)
        key = _HOLLOW + _name(recipe)
        if restored and (hollow := self._bases.get(key)):
            model, tokenizer = hollow.build()
            if all(name in restored for name, _ in model.named_parameters()):
                return model, tokenizer
        model, tokenizer = self.private(recipe, seed)
        if key not in self._bases:
            self._bases[key] = _Base(recipe.spec.key, ModelTemplate.hollow(model), copy.deepcopy(tokenizer))
        return model, tokenizer

    def _import_factory(self, recipe: Recipe) -> None:
        """A factory is called once per host, but every run needs the classes and patches of its module."""
        if recipe.spec.factory:
            self._code.load(recipe.spec.factory)

    def _is_shared(self, recipe: Recipe) -> bool:
        """Whether the model needs a copy in shared memory.

        Transformers maps a checkpoint's files, so workers share those pages already, unless the dtype is converted.
        """
        if self._shared is None or recipe.is_made:
            return self._shared is not None
        on_cpu = not torch.cuda.is_available()
        return on_cpu and recipe.dtype != "auto" and recipe.checkpoint_dtype() != getattr(torch, recipe.dtype)

    def _made(self, recipe: Recipe) -> _Base:
        model, tokenizer = recipe.make(self._code)
        hub_kernels.detach(model)
        return _Base(recipe.spec.key, ModelTemplate.of(model), tokenizer)

    def _from_host(self, recipe: Recipe) -> _Base:
        """Maps the host's shared copy of the model. The first worker to ask writes that copy."""
        assert self._shared is not None
        weights = self._shared.models / recipe.spec.key / f"{_name(recipe)}.weights"
        tokenizer = weights.with_suffix(".tokenizer")
        self._shared.make()
        made = None
        try:
            with progress_signal.locked(weights.with_suffix(".lock")):
                if not weights.exists():
                    made = self._made(recipe)
                    with replacing(weights) as partial:
                        self._shared.reserve(partial, sum(storages(made.template.tensors).values()))
                        made.template.write(partial)
                        write_atomically(tokenizer, cloudpickle.dumps(made.tokenizer))
        except OSError as error:
            if made is None:
                raise
            print(f"Shared memory cannot hold {recipe.spec.label}, so this worker keeps its own copy: {error}")
            return made
        if made and torch.cuda.is_available():  # Reading the file back would put a second copy on the GPU.
            return made
        if made is None and not recipe.spec.factory:
            recipe.checkpoint_dtype()  # Reading the configuration imports any code that came with the model.
        # Read without the lock, so that the host's workers fill their GPUs in parallel.
        return _read_base(recipe, weights, tokenizer) or made or self._made(recipe)

    def unshare(self, model: torch.nn.Module, overwritten: Collection[str]) -> None:
        """Gives the run its own copy of each shared weight that it trains, such as a bias, or that it will load."""
        shared = self.storages([base.key for base in self._bases.values()])
        for name, parameter in model.named_parameters():
            if (parameter.requires_grad or name in overwritten) and parameter.data_ptr() in shared:
                parameter.data = parameter.data.clone()

    def storages(self, keys: Collection[str]) -> dict[int, int]:
        held = (tensor for base in self._bases.values() if base.key in keys for tensor in base.template.tensors)
        return storages(filter(torch.is_tensor, held))

    def keep_only(self, keys: Collection[str]) -> bool:
        """Drops the models whose keys are not in `keys`. Returns whether any was dropped."""
        before, self._bases = self._bases, {name: base for name, base in self._bases.items() if base.key in keys}
        return len(before) > len(self._bases)

    def keep_only_views(self, recipes: Collection[Recipe]) -> bool:
        """Like `keep_only`, but tells the dtypes and merges of one model apart. Returns whether any was dropped."""
        names, before = set(map(_name, recipes)), self._bases
        self._bases = {name: base for name, base in before.items() if name in names or name.startswith(_HOLLOW)}
        return len(before) > len(self._bases)


def _read_base(recipe: Recipe, weights: Path, tokenizer: Path) -> _Base | None:
    try:
        base = _Base(recipe.spec.key, ModelTemplate.read(weights), pickle.loads(tokenizer.read_bytes()))
        base.template.build()  # A trial: the pickle may need classes that exist only in a process that made the model.
    except (OSError, ModuleNotFoundError) as error:
        print(f"The host's copy of {recipe.spec.label} cannot be used, so this worker keeps its own: {error}")
        return None
    return base


def _name(recipe: Recipe) -> str:
    device = "cuda" if torch.cuda.is_available() and not recipe.is_sharded else "cpu"
    dtype = None if recipe.spec.factory else recipe.dtype
    options = (recipe.merges, recipe.scorer, recipe.trust_remote_code, recipe.swaps_layers, recipe.adds_dropped_tokens)
    return digest(recipe.spec, dtype, *options, recipe.keeps_quantized_base, device)
