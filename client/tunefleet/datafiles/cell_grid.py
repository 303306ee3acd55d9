"""Finds the header and the rows in a grid of text cells. A spreadsheet may also hold a title and empty rows."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunefleet.datafiles.base import Located, Reading
from tunefleet_common.data.rows import fold
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_COLUMNS

Record = tuple[int, list[str]]
"""A line's number and its cells."""

SAMPLE_RECORDS = 200
_TITLE_RECORDS = 30


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def not_empty(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(map(str.strip, record[1])))


@dataclass(frozen=True, order=True)
class Layout:
    """One way to read a grid. Layouts are ordered, and the greater layout is the more likely."""

    recognized: int
    """How many of the header's names are in `Reading.expected`."""
    regular: bool
    """Whether there are several columns, and most rows have a cell for each column."""
    share_fitting: float
    header: int


def find_layout(sample: list[Record], reading: Reading) -> Layout:
    """Picks as the header the row with the most expected column names.

    If no row has an expected name, the header is the first row with as many filled cells as the data rows.
    """
    if not sample:
        return Layout(0, False, 0, 0)
    expected = set(map(fold, reading.expected))
    usual = max(statistics.multimode(_filled(cells) for _, cells in sample[len(sample) // 2 :]))
    # pandas writes its index under an empty name.
    full = [index for index, (_, cells) in enumerate(sample) if _filled(cells) + (not cells[0] and usual > 2) >= usual]
    if _filled(sample[0][1]) >= max(2, usual - 1) and len(sample[0][1]) == len(sample[-1][1]):
        full.insert(0, 0)  # A first row that leaves one column unnamed is still a header, not a title.
    counts = [len(expected & set(map(fold, cells))) for _, cells in sample[:_TITLE_RECORDS]]
    header = counts.index(max(counts))
    # A single expected name in a data row does not make it the header, if a full row stands above it.
    if not counts[header] or (counts[header] == 1 and usual > 1 and full[0] < header):
        header = full[0]
    width, rows = len(sample[header][1]), sample[header:]
    share = sum(len(cells) == width for _, cells in rows) / len(rows)
    return Layout(counts[header] if header < len(counts) else 0, width > 1 and share > 0.5, share, header)


def _within_limit(records: Iterable[Record], name: str, unit: str) -> Iterator[Record]:
    for number, cells in records:
        if len(cells) > MAX_COLUMNS:
            raise InputError(
                f"{name}, {unit} {number}: this row has {len(cells):,} cells, and the limit is {MAX_COLUMNS:,}. "
                "Check its separators and line ends."
            )
        yield number, cells


def read_grid(records: Iterable[Record], reading: Reading, name: str, unit: str) -> Located:
    """Yields the rows below the header. For messages, `unit` says what the records' numbers count: "line" or "row"."""
    records = not_empty(_within_limit(records, name, unit))
    sample = list(itertools.islice(records, SAMPLE_RECORDS))
    if not sample:
        return
    index = find_layout(sample, reading).header
    number, header = sample[index]
    if index:
        reading.notes.append(f"{name}: the header is taken to be {unit} {number}, and what is above it a title.")
    names = {position: cell.strip() for position, cell in enumerate(header) if cell.strip()}
    if repeated := next((each for each, count in Counter(names.values()).items() if count > 1), None):
        raise InputError(f"{name}, {unit} {number}: the header has '{repeated}' twice. Rename one of them.")
    first, last = min(names), max(names)
    for number, cells in itertools.chain(sample[index + 1 :], records):
        if cells == header:
            reading.notes.append(f"{name}: {unit} {number} repeats the header, and is left out.")
            continue
        unnamed = [
            position for position in range(first, len(cells)) if position not in names and cells[position].strip()
        ]
        if unnamed or len(cells) <= last:
            problem = (
                f"its cell {unnamed[0] + 1} has no column" if unnamed else f"it has only {len(cells)} of its cells"
            )
            raise InputError(
                f"{name}, {unit} {number}: this row is broken: {problem}. The columns are: "
                f"{', '.join(names.values())}. Check its separators and quotes."
            )
        yield f"{name}, {unit} {number}", {column: cells[position] for position, column in names.items()}
