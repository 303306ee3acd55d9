"""A sweep as one HTML file: the dashboard's page, with all that it would ask the controller for."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tunefleet.api import Api
from tunefleet.paths import is_file
from tunefleet_common import curves, pages
from tunefleet_common.archive import Archive
from tunefleet_common.errors import InputError, shortened
from tunefleet_common.files import write_atomically
from tunefleet_common.results import RunChunk, SweepView

# What all the runs share, so that the file stays small enough to send.
_POINTS_PER_METRIC = 20_000
_LOG_BYTES = 4 << 20
_SAMPLES = 2000


def write_report(reader: Api | Archive, name: str, path: Path) -> Path:
    if is_file(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and is no HTML page. Give a name that ends in .html.")
    page = pages.report(_gather(reader, reader.sweep(name)))
    try:
        write_atomically(path, page.encode())
    except OSError as error:
        raise InputError(f"Cannot write {shortened(str(path))}: {error.strerror}. Give another file.") from None
    return path


def _gather(reader: Api | Archive, sweep: SweepView) -> dict[str, Any]:
    count, configs = max(1, len(sweep.runs)), reader.configs(sweep)
    lines: dict[str, list[curves.Curve]] = {}
    chunks, runs = [], {}
    for run in sweep.runs:
        history = reader.history(sweep, run.id)
        for metric, packed in curves.pack(history.rows).items():
            lines.setdefault(metric, []).append(curves.thinned(run.id, packed, max(50, _POINTS_PER_METRIC // count)))
        chunks += [RunChunk(run=run.id, **dict(chunk)) for chunk in history.chunks]
        runs[run.id] = {
            "config": configs[run.id],
            "log": reader.log(sweep, run.id, tail=min(1 << 18, _LOG_BYTES // count)),
            "samples": history.samples[-max(4, _SAMPLES // count) :],
        }
    return {"sweep": sweep, "curves": lines, "chunks": chunks, "runs": runs, "written_at": datetime.now(UTC)}
