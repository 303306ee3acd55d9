"""Copies results and records to the store, for reading with the fleet down and for recovery without Redis's data.

A sweep's records are written after the files that they name. A file is removed only after the stored records have
stopped naming it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.store import layout
from tunefleet_common.store.archive import Archive
from tunefleet_common.store.definitions import StoredDefinitions, SweepDefinition
from tunefleet_controller.follower import for_each
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence import recovery
from tunefleet_controller.persistence.redis_records import RUN, SWEEP
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.cleanup import StoreCleaner
from tunefleet_controller.sweeps.resampling import resampled_by
from tunefleet_controller.views import Views

_BRIEF_SECONDS, _TIES_SECONDS = 0.5, 30
"""How long a summary waits for its ties at first, and how long the summary of an ended sweep then waits for them."""


@dataclass
class _Copy:
    """What the store has of a run, or is about to get."""

    record: bytes = b""
    locations: set[str] = field(default_factory=set)
    stage: object = None
    """The value of `_stage` when the run's history was last written."""
    discarded: set[str] = field(default_factory=set)


def _stage(run: Run) -> object:
    """A value that changes whenever the run's stored history must be rewritten.

    A history is rewritten whole, so not at every step. The stored history must never be behind the checkpoint.
    """
    if run.state == "deleted" or (not run.step and run.progress.total_steps is None):
        return None
    return run.saves.checkpoint, (len(run.progress.curve), "on a worker") if run.leased else (run.step, run.state)


class Archiver:
    def __init__(self, controller: Controller, views: Views, cleaner: StoreCleaner) -> None:
        self._controller, self._views, self._cleaner = controller, views, cleaner
        self._store, self._archive = controller.store, Archive(controller.store)
        self._defined: dict[str, tuple[int, SweepDefinition]] = {}
        self._copies: defaultdict[str, defaultdict[int, _Copy]] = defaultdict(lambda: defaultdict(_Copy))

    def __call__(self, sweep_id: str, changed: Iterable[int]) -> None:
        with self._controller.reading() as fleet:
            served = resampled_by(fleet.sweeps[sweep_id]) if sweep_id in fleet.sweeps else None
        if served:  # A sweep that resamples is not stored. Its end adds to the ties of the sweep that it serves.
            with self._controller.archiving:
                self._controller.store_ownership.require()
                is_over = self._cleaner.clean_sweep(sweep_id)
            if is_over:
                self(served, [])
        elif (view := self.copy(sweep_id, changed)) and not view.active and view.intervals_pending:
            # The wait is outside the lock. If it fails, the follower calls again.
            self._views.ties.verdict(view, _TIES_SECONDS)
            self.copy(sweep_id, [])
        elif view and (problem := self._views.ties.problem(sweep_id)):
            raise OSError(problem)

    def copy(self, sweep_id: str, changed: Iterable[int]) -> SweepView | None:
        """Brings the store up to date. Returns the summary that was written, or None for a deleted sweep."""
        with self._controller.archiving:
            self._controller.store_ownership.require()
            if self._cleaner.clean_sweep(sweep_id):
                self._copies.pop(sweep_id, None)
                self._views.ties.forget(sweep_id)
                return None
            try:
                for number in self._write_records(sweep_id, changed):
                    copy = self._copies[sweep_id][number]
                    self._cleaner.clean_run(RunKey(sweep_id, number), copy.discarded, copy.locations)
                    copy.discarded &= copy.locations  # A state may still name the predictions that it came with.
            finally:
                view = self._write_summary(sweep_id)
            return view

    def _write_summary(self, sweep_id: str) -> SweepView:
        view = self._views.sweep(sweep_id)
        if view.active and self._controller.has_backlog:
            view.intervals_pending = True
        else:
            self._views.ties.mark(view, _BRIEF_SECONDS)
        self._archive.write_sweep(view)
        return view

    def _write_records(self, sweep_id: str, changed: Iterable[int]) -> list[int]:
        """Returns the numbers of the runs whose records were refreshed."""
        with self._controller.reading() as fleet:
            fleet_id = fleet.id
            sweep = SWEEP.dump_json(fleet.sweeps[sweep_id])
            count = len(fleet.runs[sweep_id])
        copies = self._copies[sweep_id]
        renewed: list[int] = []
        numbers = range(1, count + 1)

        def renew(number: int) -> None:
            if number <= count:  # A run with a higher number was lost with Redis's data.
                self._renew(RunKey(sweep_id, number), copies[number], fleet_id)
                renewed.append(number)

        for_each(changed, renew)
        for_each([number for number in numbers if not copies[number].record], renew)
        # Written after the records were read, because a record may rely on a changed definition.
        self._write_definitions(sweep_id, count)
        recovery.write_records(self._store, sweep_id, sweep, (copies[number].record for number in numbers))
        return renewed

    def _renew(self, key: RunKey, copy: _Copy, fleet_id: str) -> None:
        with self._controller.reading() as fleet:
            run = fleet.run(key)
            record, locations, stage = RUN.dump_json(run), run.locations, _stage(run)
            copy.discarded |= self._controller.discarded.pop(key, set())
        if stage and stage != copy.stage:
            history = self._controller.redis_records.histories.whole(key)
            self._controller.redis_records.require_fleet(fleet_id)
            self._archive.write_history(key, history)
        copy.record, copy.locations, copy.stage = record, locations, stage

    def _write_definitions(self, sweep_id: str, count: int) -> None:
        definitions = self._controller.definitions
        if self._defined.get(sweep_id) != (defined := (count, definitions.sweeps[sweep_id])):
            runs = {number: definitions.runs[RunKey(sweep_id, number)] for number in range(1, count + 1)}
            stored = StoredDefinitions(sweep=defined[1], runs=runs)
            self._store.write(layout.definitions(sweep_id), stored.model_dump_json().encode())
            self._defined[sweep_id] = defined
