"""Handles the tensors of a run under FSDP2, of which each rank holds a slice along the first dimension."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_map_only

T = TypeVar("T")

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


def placement_of(tensor: DTensor) -> int | str | None:
    """The dimension that is sliced, or how the ranks' values add up to the whole, or None if each has the whole."""
    (placement,) = tensor.placements
    if type(placement) is Shard:
        return placement.dim
    if type(placement) is Partial:
        return placement.reduce_op
    if type(placement) is Replicate:
        return None
    raise TypeError(f"a tensor that is sharded as {placement} cannot be written to a snapshot")


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with these strides, on which a product's last bits depend. A snapshot holds tensors without gaps."""
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@dataclass(frozen=True)
class SavedShard:
    """A sharded tensor as it comes out of a snapshot, before the model has its mesh of devices."""

    local: torch.Tensor
    local_stride: list[int]
    shape: list[int]
    stride: list[int]
    placement: int | str | None

    def on(self, mesh: DeviceMesh) -> DTensor:
        if self.placement is None:
            placement = Replicate()
        else:
            placement = Shard(self.placement) if isinstance(self.placement, int) else Partial(self.placement)
        layout = {"shape": torch.Size(self.shape), "stride": tuple(self.stride)}
        return DTensor.from_local(with_strides(self.local, self.local_stride), mesh, [placement], **layout).to(
            self.local.device
        )


def restored(values: T, weights: Iterable[torch.Tensor]) -> T:
    """`values` with each `SavedShard` in them as a sharded tensor, on the devices over which `weights` are sharded."""
    mesh = next((weight.device_mesh for weight in weights if is_sharded(weight)), None)
    return values if mesh is None else tree_map_only(SavedShard, lambda shard: shard.on(mesh), values)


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
