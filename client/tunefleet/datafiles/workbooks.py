"""Reads Excel workbooks. Each cell becomes the text that Excel shows for it."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from tunefleet.datafiles.base import Located, Reading
from tunefleet.datafiles.cell_grid import SAMPLE_RECORDS, Record, find_layout, not_empty, read_grid
from tunefleet.datafiles.unpack_limits import require_plausible
from tunefleet_common.errors import InputError


def read_workbook(path: Path, reading: Reading) -> Located:
    import openpyxl

    try:
        with path.open("rb") as file:
            with zipfile.ZipFile(file) as archive:  # zipfile never reads a part past its declared size.
                unpacked = sum(part.file_size for part in archive.infolist())
            require_plausible(path, path.stat().st_size, unpacked, "Save its rows as CSV.")
            with warnings.catch_warnings(action="ignore"):  # openpyxl's warnings are about styles.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                if sheet := _choose_sheet(book, path, reading):
                    yield from read_grid(_records(sheet), reading, str(path), "row")
    except (zipfile.BadZipFile, KeyError, ParseError, OSError) as error:
        raise InputError(f"{path}: this cannot be read as a workbook ({error}). Save it again as .xlsx.") from None


def _choose_sheet(book: Any, path: Path, reading: Reading) -> Any:
    """Returns the visible sheet with the most likely header. In a tie, the first sheet wins."""
    sheets = []
    for sheet in book.worksheets:
        sample = list(itertools.islice(not_empty(_records(sheet)), SAMPLE_RECORDS))
        if sample and sheet.sheet_state == "visible":
            layout = find_layout(sample, reading)
            sheets.append(((layout.recognized, layout.regular, len(sample) > layout.header + 1), sheet))
    if not sheets:
        return None
    _, chosen = max(sheets, key=lambda option: option[0])
    if others := [f"'{sheet.title}'" for _, sheet in sheets if sheet is not chosen]:
        reading.notes.append(f"{path}: only the sheet '{chosen.title}' is read, and not {', '.join(others)}.")
    return chosen


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs write a size that is too small, which would cut rows off.
    width = 0
    for number, row in enumerate(sheet.iter_rows(min_row=1, min_col=1), 1):
        cells = [_shown(cell.value, cell.number_format or "") for cell in row]
        width = max(width, len(cells))
        yield number, cells + [""] * (width - len(cells))


def _shown(value: Any, number_format: str) -> str:
    from openpyxl.utils.escape import unescape

    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return unescape(str(value)).replace("\r\n", "\n")
    if not (shape := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", number_format)):
        return f"{value:.15g}"  # Excel's own precision.
    grouped, whole, decimals, percent = (part or "" for part in shape.groups())
    width = len(whole) + (len(decimals) + 1 if decimals else 0) + len(percent)
    return format(value, f"0{width}{',' * bool(grouped)}.{len(decimals)}{percent or 'f'}")
