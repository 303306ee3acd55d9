"""TensorBoard: a folder per sweep, and in it a folder with one event file per run."""

import io
import math
import os
import re
import time
from pathlib import Path
from typing import Any

from tunefleet_common.protocol.messages import Row
from tunefleet_common.system.files import write_atomically
from tunefleet_controller.trackers.base import RunMissing, TrackedRun

_FILE = "events.out.tfevents.tunefleet"
_FRAME_BYTES = 16
"""The bytes that a record adds to its event: a length and two checksums."""


class TensorBoardTracker:
    """Appends to each event file directly. TensorBoard's writer always starts a new file, and delays its writes."""

    title = "TensorBoard"

    def __init__(self, home: Path) -> None:
        self._root = Path(os.environ.get("TENSORBOARD_LOGGING_DIR") or home / "tensorboard")
        self._last_steps: dict[str, int] = {}
        """The last logged step of each file that is known to end in a whole record."""

    def start(self, run: TrackedRun) -> str:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        sweep = self._root / run.key.sweep
        for path in (sweep / str(run.view.id) / _FILE, *sweep.glob(f"{run.view.id} */{_FILE}")):
            if path.exists():  # A run's label changes as runs are added.
                return str(path)
        path = sweep / re.sub(r"[^A-Za-z0-9=.,+ -]", "_", run.name) / _FILE
        params = {name: value if isinstance(value, int | float) else str(value) for name, value in run.params.items()}
        header = Event(wall_time=time.time(), file_version="brain.Event:2")
        write_atomically(path, _records([header, Event(wall_time=time.time(), summary=hparams_pb(params))]))
        self._last_steps[str(path)] = -1
        return str(path)

    def log(self, handle: str, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        last, events = self._last_step(handle), []
        for row in [row for row in rows if row.step > last]:
            events.append(event := Event(wall_time=row.at, step=row.step))
            for name, value in row.curves.items():
                event.summary.value.add(tag=name, simple_value=math.nan if value is None else value)
        self._append(handle, events)

    def set_state(self, handle: str, state: str, outcome: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        summary = text_pb("state", state if state == "running" else f"{state}: {outcome}")
        self._append(handle, [Event(wall_time=time.time(), step=max(0, self._last_step(handle)), summary=summary)])

    def _append(self, handle: str, events: list[Any]) -> None:
        last = self._last_steps.pop(handle)  # If the write fails half way, the file is read again.
        with Path(handle).open("ab") as file:
            file.write(_records(events))
        self._last_steps[handle] = max([last, *(event.step for event in events if _has_scalars(event))])

    def _last_step(self, handle: str) -> int:
        """The file's last logged step. Also truncates a record cut short by a crash, which would hide later records."""
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event

        if not Path(handle).exists():
            raise RunMissing
        if handle not in self._last_steps:
            records = list(RawEventFileLoader(handle).Load())
            os.truncate(handle, sum(len(record) + _FRAME_BYTES for record in records))
            steps = [event.step for event in map(Event.FromString, records) if _has_scalars(event)]
            self._last_steps[handle] = max(steps, default=-1)
        return self._last_steps[handle]


def _has_scalars(event: Any) -> bool:
    return any(value.HasField("simple_value") for value in event.summary.value)


def _records(events: list[Any]) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(buffer := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
