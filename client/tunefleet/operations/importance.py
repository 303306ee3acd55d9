"""What mattered in a sweep, as a DataFrame."""

from typing import TYPE_CHECKING

from tunefleet.display.terminal import notify
from tunefleet.fleet.api import Api
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.importance import Importance
from tunefleet_common.store.archive import Archive

if TYPE_CHECKING:
    import pandas


def read_importance(reader: Api | Archive, name: str) -> Importance:
    """The controller does the fit, because the light client has neither Optuna nor scikit-learn."""
    if isinstance(reader, Api):
        return reader.importance(name)
    from tunefleet_common.statistics.importance import importance_of  # NumPy would slow every command's start.

    return importance_of(reader.sweep(name))


def importance_frame(importance: Importance) -> "pandas.DataFrame":
    """Prints the caveats, and keeps them in the frame's `attrs`."""
    import pandas

    if importance.refusal:
        raise InputError(" ".join([importance.refusal, *importance.notes]))
    for note in importance.notes:
        notify(f"note: {note}")
    frame = pandas.DataFrame([share.model_dump() for share in importance.shares])
    frame.attrs = importance.model_dump(exclude={"shares", "refusal"})
    return frame
