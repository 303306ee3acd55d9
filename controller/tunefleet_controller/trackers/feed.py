"""Feeds a tracker from the recorded history, so that the tracker gets each step of each run once."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_controller.follower import for_each
from tunefleet_controller.loop import Controller
from tunefleet_controller.trackers.base import RunMissing, TrackedRun, Tracker
from tunefleet_controller.views import Views

_BATCH = 500


class _Cursor(BaseModel):
    """How much of a run the tracker has."""

    handle: str
    step: int = -1
    state: str = "running"


class Feed:
    def __init__(self, name: str, tracker: Tracker, controller: Controller, views: Views, redis: Any) -> None:
        self._name, self._tracker, self._controller, self._views, self._redis = name, tracker, controller, views, redis
        self._cursors = f"tunefleet:{name}"

    def __call__(self, sweep_id: str, changed: Iterable[int]) -> None:
        with self._controller.reading() as fleet:
            if sweep_id not in fleet.sweeps or self._name not in fleet.sweeps[sweep_id].trackers:
                return
        sweep = self._views.sweep(sweep_id)
        runs = {run.id: run for run in sweep.runs}
        for_each(changed, lambda number: self._feed(RunKey(sweep.id, number), sweep, runs.get(number)))

    def _feed(self, key: RunKey, sweep: SweepView, run: RunView | None) -> None:
        try:
            if run is None:
                self._forget(key)
            elif (run.total_steps or run.error) and not run.saving:  # A saving run's last step may yet be evaluated.
                self._update(key, sweep, run)
        except RunMissing:
            self._redis.hdel(self._cursors, str(key))
            if run:
                self._update(key, sweep, run)

    def _load(self, key: RunKey) -> _Cursor | None:
        stored = self._redis.hget(self._cursors, str(key))
        return _Cursor.model_validate_json(stored) if stored else None

    def _save(self, key: RunKey, cursor: _Cursor) -> None:
        self._redis.hset(self._cursors, str(key), cursor.model_dump_json())

    def _forget(self, key: RunKey) -> None:
        """A deleted run's curves stay, for the tracker's users to delete."""
        if cursor := self._load(key):
            if cursor.state == "running":
                self._tracker.set_state(cursor.handle, "stopped", "deleted")
            self._redis.hdel(self._cursors, str(key))

    def _update(self, key: RunKey, sweep: SweepView, run: RunView) -> None:
        if (cursor := self._load(key)) is None:
            params = self._controller.definitions.runs[key].config.flat()
            self._save(key, cursor := _Cursor(handle=self._tracker.start(TrackedRun(key, sweep, run, params))))
        while rows := self._controller.redis_records.histories.rows(key, after=cursor.step, most=_BATCH):
            self._tracker.log(cursor.handle, rows)
            cursor.step = rows[-1].step
            self._save(key, cursor)
            if len(rows) < _BATCH and run.state in ("waiting", "running"):
                break  # A run that logs quickly must not keep the others waiting.
        if cursor.state != (state := "running" if run.state == "waiting" else run.state):
            otherwise = "evaluated" if state == "completed" else "on request"
            self._tracker.set_state(cursor.handle, state, run.error or run.reason or run.model or otherwise)
            cursor.state = state
            self._save(key, cursor)
