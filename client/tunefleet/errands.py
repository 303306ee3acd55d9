"""Sweeps that exist only to answer a question."""

from tunefleet.connection import Connection
from tunefleet.progress import Show, follow
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.results import SweepView


def outcome(connection: Connection, errand: SweepView, show: Show = lambda _: None) -> SweepView:
    """Waits for the sweep, and deletes it whatever happens. Raises if none of its runs has an answer."""
    try:
        (errand,) = follow(connection, [errand.name], show=show)
    finally:
        connection.controller().order("delete", errand.name, None)
    if not any(run.state == "completed" for run in errand.runs):
        failed = next((run for run in errand.runs if run.error), None)
        raise (InputError if failed and failed.bad_input else FleetError)(failed.error if failed else "It was stopped.")
    return errand
