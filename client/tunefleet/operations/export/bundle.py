"""Writes `bundle/`: a spec, with its code, data and parent models, from which another fleet trains the same weights."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tunefleet.fleet.api import Api
from tunefleet.operations.export.bases import ADAPTER_CONFIG, name_base
from tunefleet.operations.export.bundled_code import write_code
from tunefleet.operations.export.downloads import write_within
from tunefleet.operations.export.exported import Exported
from tunefleet.operations.export.markdown import as_yaml
from tunefleet.operations.export.secrets import remove_secrets, without_secrets
from tunefleet_common.errors import InputError, dotted
from tunefleet_common.limits import MAX_NAME_LENGTH
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec import space
from tunefleet_common.spec.config import RewardModel
from tunefleet_common.spec.functions import Bundle, Function
from tunefleet_common.spec.key_patterns import FUNCTION_KEYS, MODEL_KEYS, SOURCE_KEYS
from tunefleet_common.spec.reproduces import Original, removed_secrets
from tunefleet_common.store import layout
from tunefleet_common.store.archive import Archive
from tunefleet_common.store.run_inputs import RunInputs, stored_folders

_ONE_FILE = re.compile(r"\w[\w.-]*\.\w+")


def inputs_for(reader: Api | Archive, sweep: SweepView, run: RunView) -> RunInputs:
    """Raises if no spec can train the run's weights."""
    if run.start != "fresh":
        raise InputError(
            f"Run {run.id} began from the {run.start} that run {run.parent} had when it was cloned, which no spec can "
            "describe. Export it without --bundle, or clone it 'fresh' and bundle that run."
        )
    inputs = reader.inputs(sweep, run.id)
    for reward in [each.model for each in inputs.config.rewards if isinstance(each, RewardModel)]:
        if reward.sweep and reward.adapter and reward.is_quantized:
            raise InputError(
                f"The reward from the sweep '{reward.sweep}' is an adapter on a quantized base. A spec that names its "
                "folder would merge the two, and so train other weights. Export the run without --bundle."
            )
    return inputs


def write(reader: Api | Archive, model: Exported, inputs: RunInputs, export: Path, with_data: bool) -> list[str]:
    """Returns what whoever submits the bundle has to know."""
    return _Bundler(reader, model, inputs, export / "bundle", with_data).write()


class _Bundler:
    def __init__(
        self, reader: Api | Archive, model: Exported, inputs: RunInputs, folder: Path, with_data: bool
    ) -> None:
        self._reader, self._model, self._folder, self._with_data = reader, model, folder, with_data
        self._config, self._files = inputs.config, inputs.files
        self._data_files: dict[str, str] = {}
        """Paths within the bundle, by their rows' hashes."""
        self._parents = {each: f"./models/{number}" for number, each in enumerate(stored_folders(inputs.config), 1)}
        self._notes: list[str] = []

    def write(self) -> list[str]:
        for location, path in self._parents.items():
            self._copy_parent(location, self._folder / path)
        run = without_secrets(self._config.model_dump(mode="json", exclude_defaults=True, exclude={"reproduces"}))
        for key in SOURCE_KEYS:
            run = space.rewrite(run, key, partial(self._source, key.split(".")[1]))
        run = space.rewrite_all(run, FUNCTION_KEYS, self._function)
        run = space.rewrite_all(run, MODEL_KEYS, self._model_spec)
        self._notes += [*_on_removed_secrets(run), *self._on_other_causes()]
        write_within(self._folder, "spec.yaml", [as_yaml(self._spec(run)).encode()])
        return list(dict.fromkeys(self._notes))

    def _spec(self, run: space.Tree) -> space.Tree:
        """Pruning, budgets and `select` only decide at which step a run ends or is exported, so they are left out."""
        model = self._model
        ending = f"-run{model.run.id}"  # On the original's own fleet, its name is taken.
        spec: space.Tree = {"name": model.sweep.name[: MAX_NAME_LENGTH - len(ending)] + ending} | run
        # A reward model's own metrics are named after its sweep or folder.
        objective = {name: way for name, way in model.sweep.objective.items() if not self._parents or "/" not in name}
        if objective:
            spec["objective"] = objective
        hashes = {split: [each.upload for each in uploads] for split, uploads in self._config.data.uploads.items()}
        original = Original(
            step=model.step, weights=model.checksum, data=hashes, pins=model.pins, environment=model.environment
        )
        return spec | {"reproduces": original.model_dump(exclude_defaults=True)}

    def _read(self, location: str) -> Iterator[bytes]:
        return self._reader.read_input(self._model.sweep, self._model.run.id, location)

    def _copy_parent(self, location: str, folder: Path) -> None:
        for file in [each for each in self._files if each.startswith(f"{location}/")]:
            if (name := file.removeprefix(f"{location}/")) != "README.md":  # PEFT's blank card.
                write_within(folder, name, self._read(file))
        remove_secrets(folder)
        if (folder / ADAPTER_CONFIG).exists() and (folder / "base").is_dir():  # It names a place in the store.
            name_base(folder, f"./models/{folder.name}/base")

    def _source(self, split: str, source: Any) -> Any:
        if not isinstance(source, dict) or "upload" not in source:
            return source
        sha256, name = source["upload"], source["name"]
        if sha256 not in self._data_files:
            file = name if _ONE_FILE.fullmatch(name) else f"{split}.jsonl"
            file = f"{file.partition('.')[0]}.jsonl" if self._with_data else file
            is_taken = f"data/{file}".lower() in map(str.lower, self._data_files.values())
            path = self._data_files[sha256] = f"data/{sha256[:8]}-{file}" if is_taken else f"data/{file}"
            if self._with_data:
                write_within(self._folder, path, self._read(layout.upload(sha256)))
            else:
                (self._folder / "data").mkdir(parents=True, exist_ok=True)
                self._notes.append(f"The bundle lacks {name}. Put it at bundle/{path}. Other rows are refused.")
        return self._data_files[sha256]

    def _function(self, written: Any) -> Any:
        if not space.is_function(written):  # A reward model.
            return written
        function = Function(**written)
        if function.code is None:
            self._notes.append(f"The workers need the module {function.module}, which is not in the bundle.")
            return written
        place = f"code/{function.code[:8]}"
        code = Bundle.model_validate_json(b"".join(self._read(layout.upload(function.code))))
        call = write_code(function, code, self._folder / place)
        if code.pickle:
            self._notes.append(
                f"{function.call} is a pickle, which needs Python {function.python}. It holds all the values that the "
                "function uses, with any secrets among them."
            )
        return {"call": f"{place}/{call}"} | ({"kwargs": function.kwargs} if function.kwargs else {})

    def _model_spec(self, model: space.Tree) -> space.Tree:
        spec = {key: value for key, value in model.items() if key not in ("sweep", "top", "rank")}
        for key in [key for key in ("name", "adapter", "tokenizer") if key in spec]:
            if spec[key].startswith(layout.STORED):
                location = spec[key].removeprefix(layout.STORED)
                parent = location.removesuffix("/base")
                spec[key] = self._parents[parent] + location.removeprefix(parent)
            elif spec[key].startswith("/"):
                self._notes.append(
                    f"The folder {spec[key]} is not in the bundle. If your copy is elsewhere, change the spec."
                )
        return spec

    def _on_other_causes(self) -> Iterator[str]:
        """What else the weights depend on, and the bundle cannot hold."""
        config, model = self._config, self._model
        if factories := [each.factory.call for each in config.models if each.factory]:
            yield f"Whatever {factories[0]} reads is not in the bundle, and is not pinned."
        if template := config.args.get("chat_template_path"):
            yield f"The chat template {template} is not in the bundle, and is not pinned."
        if len(model.run.platforms) > 1:
            yield "The run has moved between unlike workers, so no single worker trains the same last bits."
        if any(each.device != "CPU" for each in model.run.platforms) and not config.args.get("full_determinism"):
            yield "The run was on a GPU without args.full_determinism, so its last bits may differ each time."
        if model.pins.threads is None:
            yield "The release that trained the run did not record its threads, on which a CPU's last bits depend."


def _on_removed_secrets(run: space.Tree) -> Iterator[str]:
    for path in removed_secrets(run):
        yield f"{dotted(path)} looked like a secret, and has been removed. Fill it in before you submit the spec."
