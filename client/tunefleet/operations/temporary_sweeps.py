"""Waits for the temporary sweeps that `estimate` and `evaluate` submit, and deletes them afterwards."""

from tunefleet.fleet.connection import Connection
from tunefleet.operations.waiting import Show, follow
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol.results import SweepView


def outcome(connection: Connection, errand: SweepView, show: Show = lambda _: None) -> SweepView:
    """Waits for the sweep, and deletes it whatever happens. Raises if none of its runs has completed."""
    try:
        (errand,) = follow(connection, [errand.reference], show=show)
    finally:
        connection.controller().order("delete", errand.reference, None)
    if not any(run.state == "completed" for run in errand.runs):
        problems = [problem for run in errand.runs if (problem := run.error or run.reason)] or ["It was stopped."]
        raise (InputError if any(run.bad_input for run in errand.runs) else FleetError)(problems[0])
    return errand
