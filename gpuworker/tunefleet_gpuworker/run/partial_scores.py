"""Scores a run on a part of its eval rows, for an early look of `prune: auto`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from tunefleet_gpuworker.trainers.base import FleetTrainer


@lru_cache(maxsize=8)
def _order(total: int) -> list[int]:
    """Eval files are often sorted, so their first rows would be no fair sample."""
    return random.Random(0).sample(range(total), total)


def chosen_rows(trainer: FleetTrainer, count: int) -> list[int] | None:
    """The places of `count` of the run's eval rows. They are the same for all runs, and include those of a lower count.

    None if the run has no more rows than that, or if the trainer's rows cannot be traced to them, as when packed.
    """
    total, numbers = len(trainer.inputs.data.eval or ()), trainer.eval_row_numbers()
    if total <= count or numbers is None:
        return None
    chosen = set(_order(total)[:count])
    return None if chosen.isdisjoint(numbers) else sorted(chosen)


@contextmanager
def only_on(trainer: FleetTrainer, rows: list[int]) -> Iterator[None]:
    """Within the block, the trainer's eval set has only what comes from these of the run's eval rows."""
    whole, chosen = trainer.eval_dataset, set(rows)
    places = [place for place, number in enumerate(trainer.eval_row_numbers() or ()) if number in chosen]
    trainer.eval_dataset = whole.select(places, keep_in_memory=True)
    try:
        yield
    finally:
        trainer.eval_dataset = whole
