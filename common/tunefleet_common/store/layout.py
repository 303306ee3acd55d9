"""Where things are in the store. A location is a relative path, so the store can be moved or copied elsewhere."""

from tunefleet_common.protocol.messages import RunKey

FORMAT = "format"
OWNER = "fleet.json"
UPLOADS = "uploads"
SWEEPS = "sweeps"

STORED = "store:"
"""The prefix that marks a model's name as a location in the store. No Hub name has a colon."""


def upload(sha256: str) -> str:
    return f"{UPLOADS}/{sha256}"


def sweep(id: str) -> str:
    return f"{SWEEPS}/{id}"


def spec(id: str) -> str:
    return f"{sweep(id)}/spec.json"


def definitions(id: str) -> str:
    return f"{sweep(id)}/definitions.json"


def records(id: str) -> str:
    return f"{sweep(id)}/records.json"


def summary(id: str) -> str:
    return f"{sweep(id)}/summary.json"


def base_model(id: str, key: str) -> str:
    """A base model that exists nowhere else. The models that need this base link to its files, or copy them."""
    return f"{sweep(id)}/bases/{key}"


def parent_model(id: str, parent: RunKey, step: int) -> str:
    """A sweep's own copy of a model that it starts from."""
    return f"{sweep(id)}/parents/{parent.sweep}-run{parent.run}-step{step}"


def run(key: RunKey) -> str:
    return f"{sweep(key.sweep)}/runs/{key.run}"


def history(key: RunKey) -> str:
    return f"{run(key)}/history.json"


def logs(key: RunKey) -> str:
    """The run's log is all the files in this folder, in the order of their names."""
    return f"{run(key)}/logs"


def output(key: RunKey) -> str:
    """The trainer's `output_dir`, to which callbacks may write."""
    return f"{run(key)}/output"


def predictions_folder(key: RunKey) -> str:
    return f"{run(key)}/predictions"


def predictions(key: RunKey, step: int, lease: str) -> str:
    """The path includes the lease, so that a file never changes once it has been named."""
    return f"{predictions_folder(key)}/step-{step}-{lease}.json"


def resampled(key: RunKey) -> str:
    """The result of a run of a temporary sweep that resamples a user's metric."""
    return f"{run(key)}/resampled.json"


def checkpoints(key: RunKey) -> str:
    return f"{run(key)}/checkpoints"


def checkpoint(key: RunKey, state_id: str) -> str:
    return f"{checkpoints(key)}/{state_id}.safetensors"


def models(key: RunKey) -> str:
    return f"{run(key)}/models"


def model(key: RunKey, step: int, lease: str) -> str:
    """The path includes the lease, so a worker that has lost its lease cannot overwrite a committed model."""
    return f"{models(key)}/step-{step}-{lease}"


def step_of_model(location: str) -> int:
    return int(location.rpartition("/")[2].split("-")[1])
