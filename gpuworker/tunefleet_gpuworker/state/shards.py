"""Handles the tensors of a run under FSDP2, of which each rank holds a slice along the first dimension."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tunefleet_common.errors import InputError

_WRAPPERS = ("_checkpoint_wrapped_module.", "_orig_mod.")


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's slice, without a copy. Any other tensor is returned as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def unwrapped(name: str) -> str:
    """The name that a weight or module has without the wrappers for FSDP's activation checkpointing and compiling."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def named_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {unwrapped(name): parameter for name, parameter in model.named_parameters()}


def sharded_modules(model: torch.nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def local_moments(moments: Mapping[str, Any], weight: torch.Tensor) -> dict[str, Any]:
    """This rank's slices of an optimizer's moments for one weight."""
    for key, value in moments.items():
        if isinstance(value, DTensor) and (value.shape, value.placements) != (weight.shape, weight.placements):
            raise InputError(
                f"The optimizer's '{key}' is not sharded like its weight, so it cannot go into a snapshot. "
                "Under args.fsdp, use another optimizer, such as adamw_torch."
            )
    return {key: local(value) for key, value in moments.items()}


def sharded_moments(moments: Mapping[str, Any], weight: torch.Tensor) -> dict[str, Any]:
    """The reverse of `local_moments`."""
    restored = dict(moments)
    for key, value in moments.items() if is_sharded(weight) else ():
        if isinstance(value, torch.Tensor) and value.shape == local(weight).shape:
            restored[key] = torch.empty_like(weight, dtype=value.dtype)
            local(restored[key]).copy_(value)
    return restored


class JoinedWeights(Mapping[str, torch.Tensor]):
    """The whole weights in all the ranks' parts of a snapshot. Joins one weight at a time, on access."""

    def __init__(self, parts: list[Mapping[str, torch.Tensor]], sharded: list[str]) -> None:
        self._parts, self._sharded = parts, set(sharded)

    def __getitem__(self, name: str) -> torch.Tensor:
        return torch.cat([part[name] for part in self._parts]) if name in self._sharded else self._parts[0][name]

    def __contains__(self, name: object) -> bool:
        return name in self._parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts[0])

    def __len__(self) -> int:
        return len(self._parts[0])
