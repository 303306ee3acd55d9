"""Writes a sweep's report to a file."""

from functools import partial
from pathlib import Path

from tunefleet.datafiles.paths import is_file
from tunefleet.fleet.api import Api
from tunefleet_common.errors import InputError, shortened
from tunefleet_common.store.archive import Archive, read_history, read_log, read_predictions
from tunefleet_common.system.files import write_atomically


def write_report(reader: Api | Archive, name: str, path: Path) -> Path:
    if is_file(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and is not an HTML page. Give a name that ends in .html.")
    page = reader.report(name) if isinstance(reader, Api) else _from_store(reader, name)
    try:
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {shortened(str(path))}: {error.strerror}. Give another file.") from None
    return path


def _from_store(archive: Archive, name: str) -> bytes:
    from tunefleet_dashboard.report import report_page  # It imports NumPy, which the other commands do without.

    sweep, store = archive.sweep(name), archive.store
    return report_page(
        sweep,
        archive.configs(sweep),
        partial(read_history, store),
        partial(read_log, store),
        partial(read_predictions, store),
    )
