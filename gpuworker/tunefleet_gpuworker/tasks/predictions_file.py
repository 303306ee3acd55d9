"""Writes each eval row's result to the store, and names the file in the report of the evaluation."""

from tunefleet_common.protocol.messages import ChunkTask, Progress
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.store import Store, layout

_NOT_WRITTEN = "The results of a run's eval rows could not be written to the store, so the run may have no interval."


def with_predictions(progress: Progress, predictions: Predictions | None, task: ChunkTask, store: Store) -> Progress:
    """A failed write costs only the predictions."""
    if predictions is None:
        return progress
    location = layout.predictions(task.run, predictions.step, task.lease)
    try:
        store.write(location, predictions.model_dump_json().encode())
    except Exception as error:  # noqa: BLE001 - A store's library may raise anything.
        print(f"Cannot write {store.url_of(location)}: {error}")
        return progress.model_copy(update={"warnings": [*progress.warnings, _NOT_WRITTEN]})
    return progress.model_copy(update={"predictions": location})
