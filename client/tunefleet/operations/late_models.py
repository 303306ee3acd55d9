"""Gets the model and the full score of a run that has ended early, which a worker may have yet to write."""

import time
from collections.abc import Sequence

from tunefleet.display.terminal import notify
from tunefleet.fleet.api import Api
from tunefleet.fleet.connection import Connection
from tunefleet.operations.room_for_groups import require_room


def await_models(connection: Connection, name: str, numbers: Sequence[int]) -> None:
    """A run that was set aside gets both only on request. That needs a worker, so it starts the local fleet."""
    sweep = connection.reader().sweep(name)
    if unasked := [run for run in map(sweep.run, numbers) if run.gets_model_on_request]:
        api = connection.controller(devices := max(run.devices for run in unasked))
        require_room(f"Writing a model of {sweep.name}", devices, api.status().workers)
        api.order("score", sweep.reference, [run.id for run in unasked])
    if not isinstance(reader := connection.reader(), Api):
        return

    def is_saving() -> bool:
        return any(run.saving for run in map(reader.sweep(sweep.reference).run, numbers))

    if is_saving():
        notify("Waiting for a worker to write the model...")
        while is_saving():
            time.sleep(0.2)
