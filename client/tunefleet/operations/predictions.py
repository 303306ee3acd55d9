"""Each eval row's result as a table, and as a file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tunefleet.fleet.api import Api
from tunefleet_common.errors import InputError, NotFoundError, shortened
from tunefleet_common.protocol.predictions import Predictions
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN
from tunefleet_common.statistics.missing_rows import why_no_rows
from tunefleet_common.store.archive import Archive
from tunefleet_common.system.files import replacing
from tunefleet_common.system.installation import require_parquet

if TYPE_CHECKING:
    import pandas

_WRITERS: dict[str, Callable[["pandas.DataFrame", Path], object]] = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    ".parquet": lambda frame, path: frame.to_parquet(path, index=False),
}


def read_config(reader: Api | Archive, sweep: SweepView, number: int) -> RunConfig:
    return reader.config(sweep.reference, number) if isinstance(reader, Api) else reader.configs(sweep)[number]


def read_predictions(reader: Api | Archive, sweep: SweepView, number: int) -> Predictions:
    """If the run has none because of its configuration, the error says what to change."""
    run = sweep.run(number)
    if run.evaluated_step and not run.predictions and (reason := why_no_rows(read_config(reader, sweep, run.id))):
        raise NotFoundError(f"Run {run.id} of '{sweep.name}' has no predictions: {reason}.")
    return reader.predictions(sweep, run.id)


def predictions_frame(predictions: Predictions) -> "pandas.DataFrame":
    """A row for each eval row. A score is NaN where the row does not count towards it."""
    import numpy  # These would slow every command's start.
    import pandas

    from tunefleet_common.statistics.formulas import scores_from

    columns: dict[str, object] = {
        "row": range(1, len(predictions.prompts) + 1),
        "prompt": predictions.prompts,
        "reference": predictions.references,
    }
    if predictions.texts is not None:
        columns["prediction"] = predictions.texts
    for name, statistics in predictions.statistics.items():
        columns[name] = scores_from(statistics.formula, numpy.array(statistics.values))
    if losses := predictions.statistics.get(LOSS_PER_TOKEN):
        columns["tokens"] = [int(tokens) for _, tokens in losses.values]
    frame = pandas.DataFrame(columns)
    frame.attrs["step"] = predictions.step
    return frame


def require_writable(path: Path) -> None:
    """Call this before the evaluation, which may take long."""
    name = shortened(str(path))
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot tell the format of {name}. Give a name that ends in {', '.join(_WRITERS)}.")
    if path.suffix.lower() == ".parquet":
        require_parquet(name)
    try:
        if path.exists():  # It may be the very data that is evaluated.
            raise InputError(f"{name} exists. Remove it, or give another file for the predictions.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Give another file.") from None


def write_predictions(by_run: Mapping[int, Predictions], path: Path) -> None:
    import pandas

    frames = {run: predictions_frame(predictions) for run, predictions in sorted(by_run.items())}
    table = pandas.concat(frames, names=["run"]).reset_index(level="run")
    try:
        with replacing(path) as unfinished:
            _WRITERS[path.suffix.lower()](table, unfinished)
    except OSError as error:
        raise InputError(f"Cannot write {shortened(str(path))}: {error.strerror}. Give another file.") from None
