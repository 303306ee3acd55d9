"""Tracks which of a model's weights belong to the run, and so go into its snapshots."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, Trainer

from tunefleet_common.errors import InputError
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.state import shards
from tunefleet_gpuworker.state.optimizer_state import RunOptimizer
from tunefleet_gpuworker.state.training_state import OptimizerState, Weights
from tunefleet_gpuworker.state.weight_watch import WeightWatch

_Buffers = list[tuple[str, torch.nn.Module]]


def may_change(buffer: torch.Tensor) -> bool:
    """Whether training may change the buffer. Statistics and counters may change; packed quantized weights do not."""
    return buffer.is_floating_point() or buffer.numel() == 1


def _modules_with_buffers(model: torch.nn.Module) -> _Buffers:
    return [(shards.unwrapped(f"{prefix}."), module) for prefix, module in model.named_modules() if module._buffers]


def _buffers(modules: _Buffers) -> dict[str, torch.Tensor]:
    """Buffers that belong in a saved model, such as running statistics, which change without a gradient."""
    return {
        prefix + name: buffer
        for prefix, module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set and may_change(buffer)
    }


def _local(parameters: dict[str, torch.nn.Parameter]) -> dict[str, torch.Tensor]:
    return {name: shards.local(parameter) for name, parameter in parameters.items()}


def _copy_weights(model: torch.nn.Module, saved_weights: Weights) -> None:
    present = _local(shards.named_parameters(model)) | _buffers(_modules_with_buffers(model))
    with torch.no_grad():
        for name, tensor in saved_weights.items():
            if name not in present or present[name].shape != tensor.shape:
                raise InputError(
                    f"The saved weights have {name} of shape {list(tensor.shape)}, which this run's model lacks. "
                    "Keep the model as it was, or start the run 'fresh'."
                )
            present[name].copy_(tensor)


def modules_in(value: object) -> list[torch.nn.Module]:
    """The models that an attribute of a trainer holds: itself, or its items, as with rewards and teachers."""
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return [each for each in items if isinstance(each, torch.nn.Module)]


def flops_per_token(model: PreTrainedModel) -> int:
    """Each weight costs 2 FLOPs forward, 2 backward, and 2 more if it is trained. An embedding lookup is free."""
    looked_up = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    free = set(map(id, looked_up)) - {id(getattr(model.get_output_embeddings(), "weight", None))}
    return sum(
        math.prod(getattr(getattr(weight, "quant_state", None), "shape", weight.shape))
        * (6 if weight.requires_grad else 4)
        for weight in model.parameters()
        if id(weight) not in free
    )


class TrainedWeights:
    """A weight that has been trained, inherited or written to stays the run's own, even if it is frozen afterwards.

    The list is cached, because a walk through a model with adapters takes as long as copying the adapters.
    `has_users_code` says whether anything but the optimizer may write to a weight or freeze it.
    """

    def __init__(self, trainer: Trainer, has_users_code: bool) -> None:
        self._trainer, self.optimizer = trainer, RunOptimizer(trainer)
        self._watch = WeightWatch(trainer.model) if has_users_code else None
        self._optimized: list[int] = []
        self._parameters: dict[str, torch.nn.Parameter] = {}
        self._modules = _modules_with_buffers(trainer.model)

    def adopt(self, weights: Iterable[torch.nn.Parameter]) -> None:
        wanted = {*map(id, weights), *map(id, self._parameters.values())}
        if len(wanted) > len(self._parameters):
            self._parameters = {name: each for name, each in self._named().items() if id(each) in wanted}

    def _named(self) -> dict[str, torch.nn.Parameter]:
        return shards.named_parameters(self._trainer.model)

    @contextmanager
    def following_replacements(self) -> Iterator[None]:
        """Within the block FSDP2 replaces each weight with a sharded weight of the same name."""
        self._adopt_rewritten()
        rewritten = self._trainer.inputs.rewritten_weights
        rewritten_ids = set(map(id, rewritten))
        rewritten_names = [name for name, each in self._named().items() if id(each) in rewritten_ids]
        own_names, was_watching = list(self._parameters), self._watch is not None
        self._parameters, self._watch, rewritten[:] = {}, None, []  # These would keep the whole weights in memory.
        yield
        named = self._named()
        self._parameters = {name: named[name] for name in own_names}
        rewritten[:] = [named[name] for name in rewritten_names]
        self._watch = WeightWatch(self._trainer.model) if was_watching else None
        self._modules = _modules_with_buffers(self._trainer.model)

    def _adopt_rewritten(self) -> None:
        """Call this on every rank. A write may have changed only one rank's slice of a weight."""
        if self._watch:
            rewritten = set(map(id, self._watch.rewritten(but=set(map(id, self._parameters.values())))))
            named = self._named()
            names = ranks.gather([name for name, each in named.items() if id(each) in rewritten])
            self.adopt(named[name] for of_rank in names for name in of_rank)

    def load(self, saved_weights: Weights) -> None:
        _copy_weights(self._trainer.model, saved_weights)
        self.adopt(each for name, each in self._named().items() if name in saved_weights)

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]:
        self._adopt_optimized()
        return self._parameters

    def _adopt_optimized(self) -> None:
        optimized = self.optimizer.parameters()
        if (ids := list(map(id, optimized))) != self._optimized:  # A callback may change them.
            self._optimized = ids
            # GaLore and LOMO are given the frozen base too, which only users' code could make them train.
            self.adopt(each for each in optimized if each.requires_grad or self._watch)

    def update(self) -> None:
        """Finds the weights that users' code has written to. Call this on every rank."""
        self._adopt_optimized()
        self._adopt_rewritten()

    def weights(self) -> Weights:
        """Call this on every rank. Of a sharded weight, the result has this rank's slice."""
        self.update()
        return _local(self._parameters) | _buffers(self._modules)

    @torch.no_grad()
    def is_finite(self) -> bool:
        """Whether all weights are finite. A norm is the quick test, but it can overflow, so a failure is rechecked."""
        weights = [weight for weight in _local(self.parameters).values() if weight.numel()]
        if not weights or torch.stack(torch._foreach_norm(weights)).isfinite().all():
            return True
        return all(weight.isfinite().all() for weight in weights)

    def capture_optimizer(self) -> OptimizerState:
        captured = self.optimizer.capture(self.parameters)
        if self._watch:
            captured.trainable = [name for name, each in self._named().items() if each.requires_grad]
            captured.members = self.optimizer.members(self.parameters)
        return captured

    def restore(self, saved_weights: Weights, saved: OptimizerState) -> None:
        self.load(saved_weights)
        parameters = self.parameters
        for name in saved.frozen:
            parameters[name].requires_grad_(False)
        if saved.trainable is not None:
            trainable = set(saved.trainable)
            for name, parameter in self._named().items():
                parameter.requires_grad_(name in trainable)
            self.optimizer.set_members(saved.members, parameters)
        self.optimizer.restore(saved, parameters)

    def updated_tensors(self) -> list[torch.Tensor]:
        """The tensors that only the optimizer's step changes."""
        return [*self.parameters.values(), *self.optimizer.moments()]

    def tensors(self) -> list[torch.Tensor]:
        """All that the run holds in memory between steps."""
        models = {id(each): each for value in vars(self._trainer).values() for each in modules_in(value)}.values()
        return [*(shards.local(each) for model in models for each in model.parameters()), *self.optimizer.moments()]
