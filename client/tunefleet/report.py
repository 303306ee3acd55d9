"""Writes a sweep's report to a file."""

from pathlib import Path

from tunefleet.api import Api
from tunefleet.paths import is_file
from tunefleet_common.archive import Archive
from tunefleet_common.errors import InputError, shortened
from tunefleet_common.files import write_atomically


def write_report(reader: Api | Archive, name: str, path: Path) -> Path:
    if is_file(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and is no HTML page. Give a name that ends in .html.")
    page = reader.report(name)
    try:
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {shortened(str(path))}: {error.strerror}. Give another file.") from None
    return path
