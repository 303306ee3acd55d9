"""Notices the weights that users' code changes without the optimizer, which a snapshot would otherwise leave out."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from tunefleet_gpuworker.state import shards

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(weight: torch.Tensor) -> torch.Tensor:
    """Sums the weight's bits, on the weight's device. A write through `.data` leaves no other trace."""
    flat = shards.local(weight).detach().reshape(-1)
    fills_words = flat.nbytes % 4 == 0 and flat.storage_offset() * flat.element_size() % 4 == 0
    words = flat.view(torch.int32 if fills_words else _INTEGERS[flat.element_size()])
    return words.sum(dtype=torch.int32)


def _plain_weights(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The unquantized weights. bitsandbytes itself repacks quantized weights."""
    weights = dict(model.named_parameters())
    return {name: each for name, each in weights.items() if type(each) is torch.nn.Parameter or shards.is_sharded(each)}


@dataclass(frozen=True)
class _Seen:
    weight: torch.nn.Parameter
    form: tuple[torch.Size, torch.dtype]
    checksum: torch.Tensor


class WeightWatch:
    """Tracks weights by identity and not by name, since PEFT changes their names."""

    def __init__(self, model: torch.nn.Module) -> None:
        weights = _plain_weights(model).values()
        self._seen = {id(each): _Seen(each, (each.shape, each.dtype), checksum(each)) for each in weights}

    def rewritten(self, but: Collection[int] = ()) -> list[torch.nn.Parameter]:
        """The weights that have other values now, in the same shape and dtype. `but` has the ids of those to skip."""
        seen = [
            each
            for key, each in self._seen.items()
            if key not in but and each.form == (each.weight.shape, each.weight.dtype)
        ]
        sums = [(each.checksum, checksum(each.weight)) for each in seen]  # Queue all sums before awaiting any.
        return [each.weight for each, (then, now) in zip(seen, sums, strict=True) if then.item() != now.item()]
