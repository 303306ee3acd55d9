"""Carries out `tunefleet gc`: frees the checkpoints and models of the runs that have lost, and unused data."""

import time
from dataclasses import dataclass
from pathlib import Path

from redis import Redis

from tunefleet_common.protocol.housekeeping import CollectedSweep, GcReport, GcRequest
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.store import data_cache, layout
from tunefleet_common.store.listing import stored_chunks
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import Collected
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.archiving import Archiver
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.views import Views

KEPT_BY_DEFAULT = 3
_TIES_SECONDS = 60


def winners(sweep: SweepView, keep_top: int | None) -> set[int]:
    """The runs of the best configurations that still have files.

    By default also of those that lead, are tied, or are on the Pareto front.
    """
    standings = [each for each in sweep.standings() if not (each.runs[0].is_baseline or each.runs[0].is_freed)]
    kept = standings[: keep_top or KEPT_BY_DEFAULT]
    kept += [each for each in standings if any(run.id == sweep.best for run in each.runs)]
    if keep_top is None:
        kept += [
            each for each in standings if any(run.tied or run.pareto or run.id == sweep.leader for run in each.runs)
        ]
    return {run.id for standing in kept for run in standing.runs}


def _is_unfinished(sweep: Sweep, run: Run) -> bool:
    """Whether the run has neither won nor lost. Stopping a run by its id says that it has lost."""
    may_come_back = sweep.has_more_to_come and run.is_in_rounds
    return may_come_back or run.state == "failed" or (run.state == "stopped" and run.stopped_by != "user")


def _has_files(run: Run) -> bool:
    return bool(run.weight_locations or run.saves.snapshot)


def _why_needed(fleet: Fleet, definitions: Definitions, sweep_id: str) -> str | None:
    """Why none of the sweep's files may be freed now."""
    if fleet.is_active(sweep_id):
        return "it is still training"
    for other in [each for each in fleet.sweeps.values() if not each.deleted]:
        definition = definitions.sweeps[other.id]
        if definition.evaluated_sweep == sweep_id and fleet.is_active(other.id):
            return "it is being evaluated"
        if any(parent.id == sweep_id for parent in definition.parents.values()):
            # A run that its parent has left without a model could get one only if the parent trained further.
            waiting = [run for run in fleet.runs[other.id].values() if run.awaits_parent and run.state != "deleted"]
            if other.trials_left or any(run.stopped_by != "parent" for run in waiting):
                return f"{other.name} has yet to take models from it"
    return None


@dataclass(frozen=True)
class _Choice:
    """Which of a sweep's runs lose their files, and which keep them."""

    freed: list[int]
    kept: list[int]
    locations: set[str]
    """The freed runs' files in the store."""
    releases_data: bool


def _choose(fleet: Fleet, view: SweepView, request: GcRequest, winning: set[int]) -> _Choice:
    sweep, runs = fleet.sweeps[view.id], fleet.runs[view.id]
    with_files = {number for number, run in runs.items() if _has_files(run)}
    unfinished = {number for number, run in runs.items() if _is_unfinished(sweep, run)}
    freed = with_files - winning - unfinished
    if request.confirmed is not None:
        freed &= set(request.confirmed.get(view.name, ()))
    locations = {location for number in freed for location in runs[number].weight_locations}
    return _Choice(sorted(freed), sorted(with_files - freed), locations, releases_data=not unfinished)


class GarbageCollector:
    def __init__(
        self,
        controller: Controller,
        views: Views,
        run_creator: RunCreator,
        archiver: Archiver,
        redis: Redis,
        cache_dir: Path,
    ) -> None:
        self._controller, self._views, self._intake_lock = controller, views, run_creator.lock
        self._archiver, self._redis, self._cache_dir = archiver, redis, cache_dir

    def collect(self, request: GcRequest) -> GcReport:
        """Safe to repeat. Returns once the space is free."""
        with self._controller.reading() as fleet:
            owned = [each for each in fleet.sweeps.values() if each.owner == request.user and not each.deleted]
            own_ids = [each.id for each in owned if each.purpose == "train"]
        ids = own_ids if request.sweeps is None else [self._views.named(name).id for name in request.sweeps]
        collected, released = [], set[str]()
        cache_before = data_cache.unneeded_bytes(self._redis, self._cache_dir, released=ids)
        for sweep_id in dict.fromkeys(ids):
            outcome, releases_data = self._collect(self._views.sweep(sweep_id), request)
            collected.append(outcome)
            released |= {sweep_id} if releases_data else set()
        if request.dry_run:
            cache_bytes = data_cache.unneeded_bytes(self._redis, self._cache_dir, released)
        else:  # This host's janitor may be removing the same folders, so only the difference can be measured.
            data_cache.remove_unneeded(self._redis, self._cache_dir)
            cache_bytes = max(0, cache_before - data_cache.unneeded_bytes(self._redis, self._cache_dir, released=ids))
        collected.sort(key=lambda each: each.name)
        return GcReport(dry_run=request.dry_run, sweeps=collected, cache_bytes=cache_bytes)

    def _collect(self, view: SweepView, request: GcRequest) -> tuple[CollectedSweep, bool]:
        """Also returns whether the sweep's tokenized data is released."""
        outcome = CollectedSweep(name=view.name, owner=view.owner, skipped=self._why_skipped(view, request))
        if outcome.skipped:
            return outcome, False
        winning = winners(view, request.keep_top)
        # With these locks, no clone or chained sweep can come to need a file between the check and the change.
        with self._controller.archiving, self._intake_lock:
            with self._controller.reading() as fleet:
                outcome.skipped = self._why_skipped_after_all(fleet, view)
                if outcome.skipped:
                    return outcome, False
                choice = _choose(fleet, view, request, winning)
                if not request.dry_run:
                    self._controller.apply([Collected(view.id, choice.freed, choice.releases_data)])
            outcome.bytes = self._size(view.id, choice.locations)  # The archiver, which removes them, awaits its lock.
        outcome.freed_runs, outcome.kept_runs = choice.freed, choice.kept
        if choice.freed and not request.dry_run:
            self._archiver.copy(view.id, choice.freed)
        return outcome, choice.releases_data

    def _size(self, sweep_id: str, locations: set[str]) -> int:
        """The bytes that removing the locations frees. A file that a clone has linked stays."""
        store, folder = self._controller.store, layout.sweep(sweep_id)
        return store.size(folder) - store.size(folder, without=locations) if locations else 0

    def _why_skipped_after_all(self, fleet: Fleet, view: SweepView) -> str | None:
        """What has changed since `view` was taken, while its ties were worked out."""
        if reason := _why_needed(fleet, self._controller.definitions, view.id):
            return reason
        return "it has just changed" if _results(self._views.sweep(view.id)) != _results(view) else None

    def _why_skipped(self, view: SweepView, request: GcRequest) -> str | None:
        """Also fills in the view's ties."""
        with self._controller.reading() as fleet:
            sweep = fleet.sweeps[view.id]
            if reason := _why_needed(fleet, self._controller.definitions, view.id):
                return reason
        if request.older_than and time.time() - self._used_at(view, sweep.trained_at) < request.older_than:
            return "it is not that old"
        if view.best is None:
            return "no run has a score, so none has lost"
        if request.keep_top is None:
            self._views.ties.mark(view, _TIES_SECONDS)
            if view.intervals_pending or self._views.ties.problem(view.id):
                return "its ties are not known yet. Try again, or give --keep-top"
        return None

    def _used_at(self, view: SweepView, trained_at: float | None) -> float:
        if trained_at is None and view.submitted_at is None:
            return max((chunk.last_step_at for chunk in stored_chunks(self._controller.store, view)), default=0)
        return trained_at or view.submitted_at or 0


def _results(sweep: SweepView) -> list[tuple[object, ...]]:
    return [(run.id, run.state, run.step, run.score) for run in sweep.runs]
