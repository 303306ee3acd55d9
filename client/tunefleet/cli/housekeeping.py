"""Implements `tunefleet ls` and `tunefleet gc`."""

import sys
from collections.abc import Sequence
from functools import partial

from rich.table import Column, Table
from rich.text import Text

from tunefleet.display.listing import print_listing
from tunefleet.display.tables import console, fixed, plain_table
from tunefleet.display.terminal import confirm, notify
from tunefleet.fleet.connection import Connection
from tunefleet.operations import housekeeping
from tunefleet.operations.steering import warn_of_other_owner
from tunefleet_common.errors import suggest
from tunefleet_common.protocol.housekeeping import GcReport
from tunefleet_common.system.capacity import shown
from tunefleet_common.system.settings import load_settings

_MOST_IDS = 8


def ls(since: str | None, owner: str | None, tags: Sequence[str], json: bool) -> None:
    sweeps = housekeeping.listing(connection := Connection(load_settings()), since, owner, tags)
    if json:
        for sweep in sweeps:
            print(sweep.model_dump_json())
    elif sweeps:
        print_listing(sweeps)
    elif (since or owner or tags) and (others := housekeeping.listing(connection, None, None, ())):
        hints = ["No sweep matches."]
        owners, known_tags = {each.owner for each in others}, {tag for each in others for tag in each.tags}
        hints += [suggest(owner, owners, "owners")] if owner and owner not in owners else []
        hints += [suggest(tag, known_tags, "tags") for tag in tags if tag not in known_tags][:1]
        notify(" ".join(hints))
    else:
        notify("No sweeps.")


def gc(
    names: Sequence[str], keep_top: int | None, older_than: str | None, dry_run: bool, yes: bool, json: bool
) -> None:
    connection = Connection(load_settings())
    collect = partial(housekeeping.collect_garbage, connection, names or None, keep_top, older_than)
    plan = None
    try:
        if not (dry_run or yes) and sys.stdin.isatty():
            plan = collect(dry_run=True)
            _warn_of_other_owners(connection, plan)
            if any(sweep.freed_runs for sweep in plan.sweeps):
                console(stderr=True).print(_table(plan))
                confirm(f"Free {shown(plan.bytes)}? These runs' checkpoints and models cannot be brought back.")
        report = collect(dry_run=dry_run, confirmed=plan)
    finally:
        connection.end_own_fleet()
    if plan is None:
        _warn_of_other_owners(connection, report)
    if json:
        print(report.model_dump_json())
        return
    if report.sweeps:
        console().print(_table(report))
    else:
        notify(f"{connection.settings.user} has no sweeps. Name other users' sweeps to free theirs.")
    cache = f" of checkpoints and models, and {shown(report.cache_bytes)} of tokenized data" * bool(report.cache_bytes)
    print(f"{'Would free' if dry_run else 'Freed'} {shown(report.bytes - report.cache_bytes)}{cache}.")


def _warn_of_other_owners(connection: Connection, report: GcReport) -> None:
    for sweep in report.sweeps:
        warn_of_other_owner(connection, sweep.name, sweep.owner)


def _ids(runs: list[int]) -> str:
    if len(runs) > _MOST_IDS:
        return f"{len(runs):,} runs"
    return ", ".join(map(str, runs)) or "none"


def _table(report: GcReport) -> Table:
    table = plain_table(
        Column("sweep", overflow="fold"), fixed("size"), "runs to free" if report.dry_run else "freed runs", "kept runs"
    )
    for sweep in report.sweeps:
        kept = f"all, because {sweep.skipped}" if sweep.skipped else _ids(sweep.kept_runs)
        table.add_row(Text(sweep.name), shown(sweep.bytes), _ids(sweep.freed_runs), Text(kept))
    return table
