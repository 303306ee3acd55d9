"""The queue of a sweep's runs that are ready for a worker. It stays sorted, so choosing a run needs no full scan."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from tunefleet_controller.scheduler.run_record import Run


class Needs(NamedTuple):
    """Everything, beside a run's progress, that decides which workers can take the run and which are preferred."""

    host: str | None
    """The host that has the run's snapshot, unless that host is silent."""
    worker: str | None
    """The worker that is still writing the run's latest state. No other worker can continue from that state."""
    moving: bool
    """Whether the run is leaving its host. False while its checkpoint cannot be written, so the run keeps its turn."""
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
        """The first run of each group of runs with the same needs."""
        return ((needs, group[0]) for needs, group in self._groups.items())

    def tails(self) -> Iterator[tuple[Needs, Place]]:
        return ((needs, group[-1]) for needs, group in self._groups.items())

    def count_moving(self) -> int:
        return sum(len(group) for needs, group in self._groups.items() if needs.moving)
