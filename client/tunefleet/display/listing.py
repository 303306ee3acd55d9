"""Prints the table of `tunefleet ls`. A narrow terminal gets less detail, and no value is ever cut."""

from datetime import datetime

from rich.cells import cell_len
from rich.table import Column
from rich.text import Text

from tunefleet.display.tables import console, number, plain_table, state_or_failures
from tunefleet_common.protocol.housekeeping import ListedSweep
from tunefleet_common.system.capacity import shown

_NUMBERS = ("runs", "device hours", "hours", "size")
_GAP = 2


def _state(sweep: ListedSweep) -> str:
    is_marked = sweep.priority != "normal" and sweep.state != "finished"
    return f"{sweep.state} ({sweep.priority})" if is_marked else state_or_failures(sweep)


def _cells(sweep: ListedSweep, is_brief: bool) -> dict[str, str]:
    """By heading."""
    date_format = "%Y-%m-%d" if is_brief else "%Y-%m-%d %H:%M"
    is_named = sweep.best_score is not None and not is_brief
    cells = {
        "sweep": sweep.name,
        "owner": sweep.owner,
        "submitted": datetime.fromtimestamp(sweep.submitted_at).strftime(date_format) if sweep.submitted_at else "-",
        "state": _state(sweep),
        "runs": str(sweep.runs),
        "best": f"{number(sweep.best_score)} {sweep.metric}" if is_named else number(sweep.best_score),
        "hours" if is_brief else "device hours": f"{sweep.device_hours:,.{2 if sweep.device_hours >= 0.1 else 4}f}",
        "size": shown(sweep.bytes),
        "tags": ", ".join(sweep.tags),
    }
    return {heading: cell for heading, cell in cells.items() if not (is_brief and heading in ("runs", "tags"))}


def _columns(sweeps: list[ListedSweep], is_brief: bool) -> dict[str, list[str]]:
    """By heading, the columns that have something to show."""
    rows = [_cells(sweep, is_brief) for sweep in sweeps]
    return {heading: [row[heading] for row in rows] for heading in rows[0] if any(row[heading] for row in rows)}


def _width(columns: dict[str, list[str]]) -> int:
    return sum(max(map(cell_len, [heading, *cells])) + _GAP for heading, cells in columns.items()) - _GAP


def print_listing(sweeps: list[ListedSweep]) -> None:
    terminal = console()
    if _width(columns := _columns(sweeps, is_brief=False)) > terminal.width:
        columns = _columns(sweeps, is_brief=True)
    terminal.width = max(terminal.width, _width(columns))  # What is still too long, the terminal wraps.
    table = plain_table(*(Column(heading, justify="right" if heading in _NUMBERS else "left") for heading in columns))
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    terminal.print(table)
