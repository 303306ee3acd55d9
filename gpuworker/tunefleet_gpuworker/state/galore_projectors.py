"""Converts the gradient projector that GaLore and APOLLO keep among their moments to snapshot values, and back."""

import importlib
from typing import Any

import torch

from tunefleet_gpuworker.state import shards

_CLASSES = {
    "galore_torch.galore_projector.GaLoreProjector",
    "apollo_torch.random_projector.GradientProjector",
    "apollo_torch.svd_projector.GaLoreProjector",
}
"""The only classes that a snapshot can make a worker import."""

Moments = dict[str, Any]


def _matrices(values: dict[str, Any]) -> list[torch.Tensor]:
    """The projector's matrices. A two-sided projection has two."""
    matrix = values["ortho_matrix"]
    return matrix if isinstance(matrix, list) else [matrix]


def to_values(moments: Moments) -> Moments:
    if "projector" not in moments:
        return moments
    kind = type(moments["projector"])
    if (name := f"{kind.__module__}.{kind.__qualname__}") not in _CLASSES:
        return moments
    values = dict(vars(moments["projector"]))
    strides = [matrix.stride() for matrix in _matrices(values)]
    return moments | {"projector": {"class": name, "values": values, "strides": strides}}


def from_values(moments: Moments, device: torch.device) -> Moments:
    """Rebuilds the projector.

    Each matrix is a slice of an SVD's result. Its strides are restored, because a product's last bits depend on them.
    """
    saved = moments.get("projector")
    if not isinstance(saved, dict) or saved.get("class") not in _CLASSES:
        return moments
    values = saved["values"]
    matrices = [
        matrix if shards.is_sharded(matrix) else shards.with_strides(matrix.to(device), stride)
        for matrix, stride in zip(_matrices(values), saved["strides"], strict=True)
    ]
    module, _, name = saved["class"].rpartition(".")
    projector = object.__new__(getattr(importlib.import_module(module), name))
    vars(projector).update(values, ortho_matrix=matrices if len(matrices) > 1 else matrices[0])
    return moments | {"projector": projector}
