"""A sweep's runs that could go to a worker now, kept in order, so that choosing one does not look at them all."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from tunefleet_controller.scheduler.run_record import Run


class Needs(NamedTuple):
    """All that decides, beside its progress, which workers can take a run and which would rather."""

    host: str | None
    """The one that has its snapshot, unless that host is silent."""
    worker: str | None
    """The one that is still writing its latest state, and alone can go on with it."""
    moving: bool
    """One whose checkpoint cannot be written keeps its turn meanwhile."""
    outgrown: int | None
    sound_worker: bool
    base: str

    @classmethod
    def of(cls, run: Run) -> "Needs":
        moving = run.saves.is_moving and not (run.saves.checkpoint_problem or run.saves.is_stranded)
        host = run.saves.snapshot.host if run.saves.snapshot and not run.saves.is_stranded else None
        return cls(
            host,
            run.saves.writing.worker if run.saves.writing else None,
            moving,
            run.failures.outgrown_memory,
            run.needs_sound_worker,
            run.models[0],
        )


Place = tuple[float, int]
"""A run's progress and its number."""


class RunQueue:
    def __init__(self) -> None:
        self.places: dict[int, tuple[Needs, Place]] = {}
        self._groups: dict[Needs, list[Place]] = {}

    def put(self, run: Run, progress: float) -> None:
        self.remove(number := run.key.run)
        needs, place = self.places[number] = Needs.of(run), (progress, number)
        bisect.insort(self._groups.setdefault(needs, []), place)

    def remove(self, number: int) -> None:
        if number in self.places:
            needs, place = self.places.pop(number)
            group = self._groups[needs]
            del group[bisect.bisect_left(group, place)]
            if not group:
                del self._groups[needs]

    def heads(self) -> Iterator[tuple[Needs, Place]]:
        """The first of each group of runs with the same needs."""
        return ((needs, group[0]) for needs, group in self._groups.items())

    def tails(self) -> Iterator[tuple[Needs, Place]]:
        return ((needs, group[-1]) for needs, group in self._groups.items())

    def count_moving(self) -> int:
        return sum(len(group) for needs, group in self._groups.items() if needs.moving)
