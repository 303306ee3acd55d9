"""Carries the layout of DDP's gradient buckets over to a rebuilt run.

DDP lays its buckets out anew after its first step, in the order in which the gradients came. With three or more ranks,
a gradient's place in its bucket decides the order in which the ranks' values are added. So a rebuilt run must take its
first step with the layout that it had, and not with the layout of a first step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Layout = list[list[int]]
"""For each bucket, the positions of its weights among all that DDP reduces."""


class GradientBuckets:
    def __init__(self) -> None:
        self._weights: list[torch.nn.Parameter] = []
        self._layout: Layout | None = None

    @contextmanager
    def laid_out_as(self, saved: Layout | None) -> Iterator[None]:
        """Wrap the model within this block. `saved` is ignored for a clone that trains other weights."""
        assign = dist._compute_bucket_assignment_by_size

        def assign_as_saved(
            weights: list[torch.nn.Parameter], limits: list[int], *others: object
        ) -> tuple[Layout, list[int]]:
            self._weights = weights
            if saved and _fits(saved, weights):
                return saved[::-1], limits[-1:] * len(saved)  # DDP reverses the order.
            return assign(weights, limits, *others)

        with mock.patch.object(dist, "_compute_bucket_assignment_by_size", assign_as_saved):
            yield

    def capture(self, model: torch.nn.Module) -> Layout | None:
        """The layout of the next step, or None without DDP. Call this on every rank, after a step."""
        model = getattr(model, "_orig_mod", model)  # A compiled model.
        if not isinstance(model, DistributedDataParallel):
            return None
        if model.reducer._rebuild_buckets() or self._layout is None or model.static_graph:
            positions = {id(weight): position for position, weight in enumerate(self._weights)}
            buckets = model.reducer._get_zeros_like_grad_buckets()
            self._layout = [[positions[id(weight)] for weight in bucket.parameters()] for bucket in buckets]
        return self._layout

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)


def _fits(layout: Layout, weights: list[torch.nn.Parameter]) -> bool:
    if sorted(position for bucket in layout for position in bucket) != list(range(len(weights))):
        return False
    return all(len({weights[position].dtype for position in bucket}) == 1 for bucket in layout)
