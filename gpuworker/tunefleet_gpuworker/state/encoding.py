"""Turns nested Python values into JSON plus named tensors, and back, exactly and without pickle."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from tunefleet_gpuworker.state import shards

_PLAIN = {type(None), bool, int, float, str}
_TEXT = {str}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict}
_DEFAULTS: dict[str, Any] = {"int": int, "float": float, "dict": dict, "set": set}
"""What a `defaultdict` may make, beside a list."""


class Unencodable(TypeError):
    pass


def encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """The JSON for `value`. Its tensors and arrays are added to `tensors`, and are not copied."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is torch.Tensor:
        tensors[name := str(len(tensors))] = value
        return {"cpu" if value.is_cpu else "cuda": name}
    if shards.is_sharded(value) and not isinstance(value, torch.nn.Parameter):
        local = shards.local(value)
        parts = [local, list(local.stride()), list(value.shape), list(value.stride()), shards.placement_of(value)]
        return {"shard": encode(parts, tensors)}
    if kind is list:
        if _PLAIN.issuperset(map(type, value)):
            return value
        return [encode(item, tensors) for item in value]
    if kind is dict and _TEXT.issuperset(map(type, value)):
        return {"map": {key: item if type(item) in _PLAIN else encode(item, tensors) for key, item in value.items()}}
    if kind is dict or (kind is defaultdict and value.default_factory is list):
        return {kind.__name__: [[encode(key, tensors), encode(item, tensors)] for key, item in value.items()]}
    if kind in _MAPPINGS.values():
        return {"mapping": [kind.__name__, encode(dict(value), tensors)]}
    if kind is defaultdict and value.default_factory in _DEFAULTS.values():
        return {"defaults": [value.default_factory.__name__, encode(dict(value), tensors)]}
    if kind in _SEQUENCES.values():
        return {kind.__name__: encode(list(value), tensors)}
    if kind is deque:
        return {"deque": [encode(list(value), tensors), value.maxlen]}
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        tensors[name := str(len(tensors))] = torch.from_numpy(numpy.array(value))
        return {"array" if kind is numpy.ndarray else "scalar": name}
    raise Unencodable(f"a {kind.__module__}.{kind.__qualname__} cannot be written to a snapshot")


class _LazyMap(Mapping[str, Any]):
    """Decodes a value on each access."""

    def __init__(self, trees: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        self._trees, self._tensors = trees, tensors

    def __getitem__(self, key: str) -> Any:
        return decode(self._trees[key], self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._trees)

    def __len__(self) -> int:
        return len(self._trees)


def decode(tree: Any, tensors: dict[str, torch.Tensor], lazy_at: tuple[str, ...] | None = None) -> Any:
    """The value that `tree` stands for. Its tensors are copies, so that no mapped file is kept open.

    `lazy_at` is a path of keys. The mapping at that path copies its tensors only when it is read.
    """
    if isinstance(tree, list):
        return [decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, body),) = tree.items()
    match kind:
        case "dict":
            return dict(decode(body, tensors))
        case "defaultdict":
            return defaultdict(list, decode(body, tensors))
        case "mapping":
            return _MAPPINGS[body[0]](decode(body[1], tensors))
        case "defaults":
            return defaultdict(_DEFAULTS[body[0]], decode(body[1], tensors))
        case "deque":
            return deque(*decode(body, tensors))
        case "map" if lazy_at == ():
            return _LazyMap(body, tensors)
        case "map":
            within = {lazy_at[0]: lazy_at[1:]} if lazy_at else {}
            return {key: decode(item, tensors, within.get(key)) for key, item in body.items()}
        case "cpu" | "cuda":
            return tensors[body].to(kind if torch.cuda.is_available() else "cpu", copy=True)
        case "shard":
            return shards.SavedShard(*decode(body, tensors))
        case "array":
            return tensors[body].numpy().copy()
        case "scalar":
            return tensors[body].numpy()[()]
    return _SEQUENCES[kind](decode(body, tensors))
