"""Waits for the temporary sweeps that `estimate` and `evaluate` submit, and deletes them afterwards."""

from collections.abc import Callable

from tunefleet.fleet.connection import Connection
from tunefleet.operations.waiting import Show, follow
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol.views import SweepView


def outcome(
    connection: Connection,
    sweep: SweepView,
    show: Show = lambda _: None,
    collect: Callable[[SweepView], None] = lambda _: None,
) -> SweepView:
    """Waits for the sweep, and deletes it whatever happens. Raises if none of its runs has completed.

    `collect` gets the sweep once it has ended, while its files are still there.
    """
    try:
        (sweep,) = follow(connection, [sweep.reference], show=show)
        collect(sweep)
    finally:
        connection.controller().order("delete", sweep.reference, None)
    if not any(run.state == "completed" for run in sweep.runs):
        problems = [problem for run in sweep.runs if (problem := run.error or run.reason)] or ["It was stopped."]
        raise (InputError if any(run.bad_input for run in sweep.runs) else FleetError)(problems[0])
    return sweep
