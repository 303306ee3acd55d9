"""Copies a run's model out of the fleet."""

import json
import subprocess
import tempfile
from pathlib import Path

from tunefleet.display.tables import number
from tunefleet.display.terminal import notify
from tunefleet.display.transfer_bars import transfer
from tunefleet.fleet.connection import Connection
from tunefleet.operations.late_models import await_models
from tunefleet_common.errors import FleetError, InputError, TunefleetError
from tunefleet_common.protocol.views import SweepView, badness
from tunefleet_common.spec.config import ModelSpec
from tunefleet_common.spec.content_pins import FolderPins
from tunefleet_common.system.processes import worker_program


def download_model(
    connection: Connection, sweep: str, run: int, folder: Path, merge: bool, at: int | str | None
) -> Path:
    """Downloads a run's model. The files appear in `folder` only once all of them are ready.

    `at` is a step, "best", or None for the run's last model.
    """
    await_models(connection, sweep, [run])
    reader = connection.reader()
    step = _best_step(reader.sweep(sweep, history=True), run) if at == "best" else _as_step(at)
    files = reader.model_files(sweep, run, step)
    with _scratch_in(folder) as scratch:
        ready = Path(scratch).resolve() / "downloaded"
        with transfer("Downloading", sum(files.values())) as counted:
            for name in files:
                if not (path := (ready / name).resolve()).is_relative_to(ready):
                    raise FleetError(f"The controller named a file outside the model's folder: {name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(counted(reader.read_model_file(sweep, run, step, name)))
        _check_base(ready, connection.settings.cache_dir, merge)
        if merge and "adapter_config.json" in files:
            _point_at_base(ready, ready)
            ready = _merged(ready, connection.settings.environment())
        _point_at_base(ready, folder.absolute())
        for path in list(ready.iterdir()):
            path.rename(folder / path.name)
    if (folder / "base").is_dir():
        notify(
            f"The adapter names its base by the path {folder.absolute() / 'base'}. If you move it, change that in "
            "adapter_config.json, or export it merged."
        )
    return folder


def _as_step(at: int | str | None) -> int | None:
    if at is not None and not str(at).isdecimal():
        raise InputError(f"'{at}' is not a step. Give a step's number, or best.")
    return None if at is None else int(at)


def _best_step(sweep: SweepView, run_id: int) -> int | None:
    """None for a run that does not train. Asking for its model then says why it has none."""
    run, direction = sweep.run(run_id), sweep.objective[sweep.metric]
    if not sweep.is_trained(run):
        return None
    if run.selected_step is not None and run.selected_step in run.models:
        return run.selected_step
    scores = {int(row["step"] or 0): row[sweep.metric] for row in run.history or () if sweep.metric in row}
    best_first = sorted(scores.keys() - {0}, key=lambda step: (badness(scores[step], direction), -step))
    if (kept := next((step for step in best_first if step in run.models), None)) is None:
        raise InputError(
            f"Run {run.id} has no model at a step that logged {sweep.metric}. Name a step, or leave it out."
        )
    if scores[best := best_first[0]] != scores[kept]:
        notify(
            f"warning: run {run.id} was best at step {best}, with {sweep.metric} {number(scores[best])}, but has no "
            f"model from there. This is the model of step {kept}, with {number(scores[kept])}. Set cadence.model to "
            f"keep more models, such as {{chunks: 1}}."
        )
    if 0 in scores and badness(scores[kept], direction) > badness(scores[0], direction):
        notify(
            f"warning: this model is worse than the one that run {run.id} started from. It has {sweep.metric} "
            f"{number(scores[kept])}, and the start had {number(scores[0])}."
        )
    return kept


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and an export overwrites nothing. Give a new or empty folder.")
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror}. Give a new or empty folder.") from None


def _check_base(model: Path, cache_dir: Path, merge: bool) -> None:
    """Warns if the files of the adapter's base model have changed since training. With `merge`, raises instead."""
    if not (model / "adapter_config.json").exists() or (model / "base").is_dir():
        return
    trained_on = json.loads((model / "tunefleet.json").read_bytes())["model"]
    keys = trained_on.keys() & {"name", "revision", "kwargs", "tokenizer_kwargs"}
    base = ModelSpec(**{key: trained_on[key] for key in keys})
    for folder in FolderPins(cache_dir).changed(base):
        problem = f"the base in {folder} has changed since this adapter was trained on it. Put the earlier files back."
        if merge:
            raise InputError(f"The adapter cannot be merged: {problem}")
        notify(f"warning: {problem}")


def _point_at_base(folder: Path, destination: Path) -> None:
    """If the adapter comes with its base model, rewrites the base's path in the adapter's config for `destination`."""
    if (folder / "base").is_dir():
        path = folder / "adapter_config.json"
        config = json.loads(path.read_bytes()) | {"base_model_name_or_path": str(destination / "base")}
        path.write_text(json.dumps(config, indent=2))


def _merged(adapter: Path, environment: dict[str, str]) -> Path:
    merged = adapter.with_name("merged")
    command = worker_program("models.merge", str(adapter), str(merged))
    result = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    if result.returncode:
        reason = (
            result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed, perhaps for memory"
        )
        raise TunefleetError(f"The adapter could not be merged on this machine: {reason}")
    return merged
