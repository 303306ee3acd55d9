"""Builds an export's folder: downloads the model, converts it, and adds the bundle and the model card."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunefleet.display.terminal import notify
from tunefleet.display.transfer_bars import transfer
from tunefleet.fleet.connection import Connection
from tunefleet.operations.export import bases, bundle
from tunefleet.operations.export.card import model_card
from tunefleet.operations.export.downloads import write_within
from tunefleet.operations.export.exported import RECORD, Exported, ExportOptions
from tunefleet.operations.export.secrets import remove_secrets, without_secrets
from tunefleet.operations.export.steps import chosen_step
from tunefleet.operations.late_models import await_models
from tunefleet_common.errors import InputError, TunefleetError, dotted
from tunefleet_common.spec.reproduces import removed_secrets
from tunefleet_common.spec.trainers import info_of
from tunefleet_common.store import layout
from tunefleet_common.system.installation import require_whole_package
from tunefleet_common.system.processes import worker_program
from tunefleet_common.system.weight_files import weights_checksum


def export_model(connection: Connection, name: str, run_id: int, folder: Path, options: ExportOptions) -> Path:
    """The files appear in `folder` only once all of them are ready."""
    from tunefleet.operations.export.scores import scores_section  # NumPy would slow every command's start.

    await_models(connection, name, [run_id])
    reader = connection.reader()
    sweep = reader.sweep(name, history=options.step == "best")
    run, asked = sweep.run(run_id), chosen_step(sweep, run_id, options.step)
    if asked is None and run.model:  # The run may be resumed meanwhile, so each request names the step.
        asked = layout.step_of_model(run.model)
    files = reader.model_files(name, run_id, asked)
    if asked is None:  # The run has ended just now.
        return export_model(connection, name, run_id, folder, options)
    record = json.loads(b"".join(reader.read_model_file(name, run_id, asked, RECORD)))
    is_adapter, has_base = bases.ADAPTER_CONFIG in files, "base/config.json" in files
    merges = is_adapter and (options.merge or options.is_for_ollama)
    _require_possible(record, options, merges)
    inputs = bundle.inputs_for(reader, sweep, run) if options.bundle else None
    if is_adapter and not has_base:
        bases.check_base(record["model"], connection.settings.cache_dir, merges)

    with _scratch_in(folder) as scratch:
        ready = Path(scratch).resolve() / "downloaded"
        with transfer("Downloading", sum(files.values())) as counted:
            for file in files:
                write_within(ready, file, counted(reader.read_model_file(name, run_id, asked, file)))
        model = Exported(
            sweep,
            run,
            step=asked,
            record=without_secrets(record),
            checksum=weights_checksum(ready),
            is_adapter=is_adapter,
            has_base=has_base,
            has_generation_config="generation_config.json" in files,
            is_merged=merges,
        )
        ready, ollama_notes = _converted(ready, folder, model, options, connection.settings.environment())
        remove_secrets(ready)
        bundle_notes = bundle.write(reader, model, inputs, ready, options.with_data) if inputs else None
        card = model_card(model, scores_section(reader, model, options), ollama_notes, bundle_notes)
        (ready / "README.md").write_text(card, encoding="utf-8", errors="replace")
        for path in list(ready.iterdir()):
            path.rename(folder / path.name)
    for note in [*(ollama_notes or ()), *(_on_removed_secrets(model) if bundle_notes is None else bundle_notes)]:
        notify(f"note: {note}")
    _compare_with_original(model)
    return folder


def _on_removed_secrets(model: Exported) -> Iterator[str]:
    for path in removed_secrets(model.record):
        yield f"{dotted(path)} looked like a secret, and has been removed from the model card and from {RECORD}."


def _require_possible(record: dict[str, Any], options: ExportOptions, merges: bool) -> None:
    if options.is_for_ollama and info_of(record["trainer"]).is_scorer:
        raise InputError("This is a reward model, which gives scores and no text. Export it without --format ollama.")
    if merges:
        require_whole_package("--merge", "Without it, the export is the adapter.")


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and an export overwrites nothing. Give a new or empty folder.")
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
    except OSError as error:
        raise InputError(f"Cannot export to {folder}: {error.strerror}. Give a new or empty folder.") from None


def _converted(
    downloaded: Path, destination: Path, model: Exported, options: ExportOptions, environment: dict[str, str]
) -> tuple[Path, list[str] | None]:
    """Returns the folder of the model in the form that was asked for, and how Ollama will differ from Transformers."""
    result = downloaded.with_name("merged") if model.is_merged else downloaded
    if model.has_base:
        bases.name_base(downloaded, str((downloaded if model.is_merged else destination.absolute()) / "base"))
    elif model.is_adapter:
        base = json.loads((downloaded / RECORD).read_bytes())["model"]  # In `model`, a name may have lost a "secret".
        bases.name_base(downloaded, base["name"], base.get("revision"))
    if options.is_for_ollama:
        notes = downloaded.with_name("notes.json")
        _run("The model could not be converted for Ollama", environment, "models.ollama", downloaded, result, notes)
        return result, json.loads(notes.read_bytes())
    if model.is_merged:
        _run("The adapter could not be merged", environment, "models.merge", downloaded, result)
    elif model.has_base:
        bases.embed_base(downloaded)
    return result, None


def _run(failure: str, environment: dict[str, str], program: str, *paths: Path) -> None:
    command = worker_program(program, *map(str, paths))
    result = subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TunefleetError(f"{failure} on this machine: {reason or 'it was killed, perhaps for memory'}")


def _compare_with_original(model: Exported) -> None:
    if model.is_the_originals:
        notify("These are the bundle's weights, bit for bit.")
    elif model.is_the_originals is not None:
        step = model.record["reproduces"]["step"]
        fix = "The sweep's warnings say more" if step == model.step else f"Those are of step {step}: give --step {step}"
        notify(f"warning: these are not the weights of the bundle that the run was submitted from. {fix}.")
