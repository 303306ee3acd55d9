"""The command `tunefleet compare`. It has a module of its own, since NumPy and SciPy would slow the other commands."""

from pydantic_core import to_json
from rich.table import Column
from rich.text import Text

from tunefleet.display.tables import console, fixed, number, plain_table
from tunefleet.display.terminal import notify
from tunefleet.fleet.connection import Connection
from tunefleet.operations.compare import Comparison
from tunefleet.operations.compare import compare as compare_runs
from tunefleet_common.errors import InputError
from tunefleet_common.protocol.views import label
from tunefleet_common.statistics.pairs import RowPair
from tunefleet_common.system.settings import load_settings

_SHOWN_ROWS, _SHOWN_CHARACTERS = 5, 200


def compare(first: str, second: str, json: bool) -> None:
    connection = Connection(load_settings())
    try:
        comparison = compare_runs((connection, *sweep_and_run(first)), (connection, *sweep_and_run(second)))
    finally:
        connection.end_own_fleet()
    for warning in comparison.warnings:
        notify(f"warning: {warning}")
    if json:
        print(to_json(comparison).decode())
    else:
        print_comparison(comparison)


def sweep_and_run(text: str) -> tuple[str, int]:
    """Splits at the last colon, since a sweep's name may hold colons too."""
    name, _, run = text.rpartition(":")
    if not (name and run.isdecimal() and len(run) < 10):
        raise InputError(
            f"'{text}' does not name a run. Write the sweep's name, a colon and the run's id, as in demo:2."
        )
    return name, int(run)


def print_comparison(comparison: Comparison) -> None:
    first, second = comparison.first, comparison.second
    table = plain_table(fixed("", right=False), *(Column(Text(each.name), overflow="fold") for each in (first, second)))
    table.add_row(Text(comparison.metric), number(first.score), number(second.score))
    for heading, trains in (("step", True), ("prompts", False)):
        if trains in (first.trains, second.trains):
            table.add_row(heading, *(str(each.step) if each.trains == trains else "-" for each in (first, second)))
    for key, values in comparison.settings.items():
        table.add_row(Text(key), *(Text(_setting(value)) for value in values))
    print(comparison.finding, end="\n\n")
    console().print(table)
    interval = "none" if comparison.interval is None else " to ".join(f"{end:+.4g}" for end in comparison.interval)
    print(f"\nDifference: {comparison.difference:+.4g}. Its 95% interval: {interval}.", end=" ")
    print(f"Rows: {comparison.shared_rows:,}. Distinct prompts: {comparison.prompts:,}.")
    for note in comparison.notes:
        print(note)
    print("\nThe rows on which they differ most:" if comparison.rows else "\nThey differ on no row.")
    for pair in comparison.rows[:_SHOWN_ROWS]:
        _print_row(pair, first.name, second.name)


def _setting(value: object) -> str:
    return "-" if value is None else label({"": value}).removeprefix("=")


def _print_row(pair: RowPair, first: str, second: str) -> None:
    prompt = pair.prompt if len(pair.prompt) <= _SHOWN_CHARACTERS else f"...{pair.prompt[-_SHOWN_CHARACTERS:]}"
    lines = [(f"row {pair.row}", repr(prompt))]
    lines += [("reference", _quoted(pair.reference))] if pair.reference else []
    for name, score, text in ((first, pair.first, pair.first_text), (second, pair.second, pair.second_text)):
        parts = [None if score is None else number(score), None if text is None else _quoted(text)]
        lines.append((name, "  ".join(filter(None, parts)) or "-"))
    width = max(len(name) for name, _ in lines)
    print("", *(f"  {name:{width}}  {text}" for name, text in lines), sep="\n")


def _quoted(text: str) -> str:
    """On one line, and without control characters that a terminal would act on."""
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}...")
