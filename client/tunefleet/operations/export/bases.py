"""Lets an exported adapter find the base that it was trained on."""

import json
from pathlib import Path
from typing import Any

from tunefleet.display.terminal import notify
from tunefleet.operations.export.downloads import write_within
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import ModelSpec
from tunefleet_common.spec.content_pins import FolderPins, is_content_pin
from tunefleet_common.system.weight_files import tensor_names, with_empty_tensor

ADAPTER_CONFIG = "adapter_config.json"
_INDEX = "base.safetensors.index.json"
_NOTICE, _NOTICE_FILE = "without_peft_installed_this_loads_only_the_untuned_base", "notice/peft.safetensors"


def check_base(trained_on: dict[str, Any], cache_dir: Path, merge: bool) -> None:
    """Warns if the files of the adapter's base model have changed since training. With `merge`, raises instead."""
    keys = trained_on.keys() & {"name", "revision", "kwargs", "tokenizer_kwargs"}
    base = ModelSpec(**{key: trained_on[key] for key in keys})
    for folder in FolderPins(cache_dir).changed(base):
        problem = f"the base in {folder} has changed since this adapter was trained on it. Put the earlier files back."
        if merge:
            raise InputError(f"The adapter cannot be merged: {problem}")
        notify(f"warning: {problem}")


def name_base(adapter: Path, name: str, revision: str | None = None) -> None:
    """An adapter that has gone on training still names the base that it first had, which may be another copy."""
    path = adapter / ADAPTER_CONFIG
    place = {"base_model_name_or_path": name, "revision": None if is_content_pin(revision) else revision}
    _write(path, json.loads(path.read_bytes()) | place)


def embed_base(adapter: Path) -> None:
    """Makes the folder load from any place, with Transformers' `from_pretrained`.

    PEFT can name a base only by an absolute path, or by one that is relative to the working directory. But if an
    adapter's folder has a config.json, Transformers loads the base from that folder, and then the adapter. The config
    names the index of the weights, so other tools do not mistake the base for the tuned model. Without PEFT,
    Transformers skips the adapter in silence. So the index has an empty tensor, whose name its load report shows.
    """
    base = adapter / "base"
    places = {name: f"base/{file.name}" for file in sorted(base.glob("*.safetensors")) for name in tensor_names(file)}
    write_within(adapter, _NOTICE_FILE, [with_empty_tensor(_NOTICE)])
    _write(adapter / _INDEX, {"metadata": {}, "weight_map": places | {_NOTICE: _NOTICE_FILE}})
    _write(adapter / "config.json", json.loads((base / "config.json").read_bytes()) | {"transformers_weights": _INDEX})
    for code in base.glob("*.py"):  # With `trust_remote_code`, the config names these.
        (adapter / code.name).write_bytes(code.read_bytes())


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
