"""Lists what a run reads from the store: its rows, its code, and the models of its parent sweeps."""

from pydantic import BaseModel

from tunefleet_common.errors import NotFoundError
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.store import Store, layout


class RunInputs(BaseModel):
    config: RunConfig
    """With the models of its parent sweeps filled in."""
    files: list[str]
    """Locations in the store."""


def stored_folders(config: RunConfig) -> list[str]:
    """The locations of the models that the run has from parent sweeps. An adapter's folder may hold its base."""
    names = [model.adapter or model.name or "" for model in config.models]
    return list(dict.fromkeys(name.removeprefix(layout.STORED) for name in names if name.startswith(layout.STORED)))


def inputs_of(store: Store, config: RunConfig) -> RunInputs:
    hashes = [each.upload for uploads in config.data.uploads.values() for each in uploads]
    hashes += [function.code for function in config.functions if function.code]
    files = [layout.upload(sha256) for sha256 in dict.fromkeys(hashes)]
    gone = [location for location in files if not store.exists(location)]
    for folder in stored_folders(config):
        names = store.files(folder)
        files += [f"{folder}/{name}" for name in names]
        gone += [] if names else [folder]
    if gone:
        raise NotFoundError(f"The run's input {store.url_of(gone[0])} is gone. Put it back.")
    return RunInputs(config=config, files=files)
