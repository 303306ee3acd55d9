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
    devices: int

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
            run.devices,
        )

    @classmethod
    def of_next_task(cls, run: Run) -> "Needs":
        """Like `of`, but any host can write the model of a run that has ended, once the store has its state."""
        needs = cls.of(run)
        return needs._replace(host=None) if run.checkpointed and not run.active else needs

    @property
    def is_choosy(self) -> bool:
        """Whether earlier failures keep the run off some of the usable workers."""
        return self.outgrown is not None or self.sound_worker


Place = tuple[float, int]
"""A run's progress and its number."""


class RunQueue:
    def __init__(self) -> None:
        self.places: dict[int, tuple[Needs, Place]] = {}
        self._lines: dict[Needs, list[Place]] = {}

    def put(self, run: Run, progress: float) -> None:
        self.remove(number := run.key.run)
        needs, place = self.places[number] = Needs.of(run), (progress, number)
        bisect.insort(self._lines.setdefault(needs, []), place)

    def remove(self, number: int) -> None:
        if number in self.places:
            needs, place = self.places.pop(number)
            line = self._lines[needs]
            del line[bisect.bisect_left(line, place)]
            if not line:
                del self._lines[needs]

    def heads(self) -> Iterator[tuple[Needs, Place]]:
        """The first run of each line of runs with the same needs."""
        return ((needs, line[0]) for needs, line in self._lines.items())

    def tails(self) -> Iterator[tuple[Needs, Place]]:
        return ((needs, line[-1]) for needs, line in self._lines.items())

    def counts(self) -> Iterator[tuple[Needs, int]]:
        return ((needs, len(line)) for needs, line in self._lines.items())

    def numbers_with(self, needs: Needs) -> list[int]:
        return [number for _, number in self._lines[needs]]

    def count_moving_devices(self) -> int:
        return sum(len(line) * needs.devices for needs, line in self._lines.items() if needs.moving)
