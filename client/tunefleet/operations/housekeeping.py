"""Lists the sweeps, and frees the space of the runs that have lost."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

from tunefleet.fleet.api import Api
from tunefleet.fleet.connection import Connection
from tunefleet_common.errors import InputError, excerpt
from tunefleet_common.protocol.housekeeping import GcReport, GcRequest, ListedSweep, SweepFilter
from tunefleet_common.store.listing import list_sweeps

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

Moment = str | date | timedelta
"""An age such as `7d`, or a date such as `2026-03-01`, in this machine's time zone unless it names another."""


def timestamp_of(moment: Moment) -> float:
    if isinstance(moment, timedelta):
        return time.time() - moment.total_seconds()
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhdw])", str(moment).strip()):
        return time.time() - float(age[1]) * _SECONDS[age[2]]
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(str(moment).strip()).timestamp()
    raise InputError(
        f"{excerpt(moment)} is no age or date. Give an age such as 12h, 7d or 2w, or a date such as 2026-03-01."
    )


def listing(connection: Connection, since: Moment | None, owner: str | None, tags: Sequence[str]) -> list[ListedSweep]:
    """`tags` may hold several tags with commas between them, since no tag has a comma."""
    wanted = SweepFilter(
        since=None if since is None else timestamp_of(since),
        owner=owner,
        tag=[tag.strip() for each in tags for tag in each.split(",") if tag.strip()],
    )
    if isinstance(reader := connection.reader(), Api):
        return reader.listing(wanted)
    return list_sweeps(reader.store, reader.sweeps().values(), wanted)


def collect_garbage(
    connection: Connection,
    names: Sequence[str] | None,
    keep_top: int | None,
    older_than: Moment | None,
    dry_run: bool,
    confirmed: GcReport | None = None,
) -> GcReport:
    """Goes through the sweeps in `names`, or with None through the user's own. It needs the controller.

    `confirmed` is the report of a dry run that the user has seen. No run is then freed that it does not list.
    """
    if keep_top is not None and (type(keep_top) is not int or keep_top < 1):
        raise InputError(f"keep_top must be a whole number of 1 or more, and is {keep_top!r}.")
    age = 0 if older_than is None else time.time() - timestamp_of(older_than)
    if age < -1:
        raise InputError(f"{excerpt(str(older_than))} is in the future. Give an age such as 7d.")
    # A wrong name is refused before a fleet is started for it.
    references = None if names is None else [connection.reader().sweep(name).reference for name in names]
    request = GcRequest(
        user=connection.settings.user, sweeps=references, keep_top=keep_top, older_than=max(0, age), dry_run=dry_run
    )
    if confirmed:
        request.confirmed = {sweep.name: sweep.freed_runs for sweep in confirmed.sweeps}
    return connection.controller().collect_garbage(request)
