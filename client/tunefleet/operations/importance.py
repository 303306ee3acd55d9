"""What mattered in a sweep, as a DataFrame."""

from typing import TYPE_CHECKING

from tunefleet.display.terminal import notify
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.views import SweepView

if TYPE_CHECKING:
    import pandas


def importance_frame(sweep: SweepView) -> "pandas.DataFrame":
    """Prints the caveats, and keeps them in the frame's `attrs`."""
    import pandas

    from tunefleet_common.statistics.importance import importance_of

    importance = importance_of(sweep)
    if importance.refusal:
        raise InputError(" ".join([importance.refusal, *importance.notes]))
    for note in importance.notes:
        notify(f"note: {note}")
    frame = pandas.DataFrame([share.model_dump() for share in importance.shares])
    frame.attrs = importance.model_dump(exclude={"shares", "refusal"})
    return frame
