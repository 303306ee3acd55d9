"""The selftest's temporary folders, and an environment that keeps its processes within them and off the network."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunefleet.fleet.local_record import socket_folder
from tunefleet_common.system.settings import NO_TELEMETRY, PREFIX, STORE_VARIABLES

_SHARED_MEMORY = "/dev/shm"
_USER_PREFIXES = (PREFIX, "HF_", "HUGGING", "TRANSFORMERS_", "MLFLOW_", "TENSORBOARD_", "WANDB_", *STORE_VARIABLES)
"""The prefixes of the environment variables that hold the user's settings, folders and tokens."""
_CACHES = ("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}


@dataclass(frozen=True)
class Sandbox:
    root: Path
    shared_memory: Path

    @property
    def homes(self) -> Path:
        """Holds a home for each fleet."""
        return self.root / "homes"

    def environment(self, parent: Mapping[str, str]) -> dict[str, str]:
        kept = {name: value for name, value in parent.items() if not name.startswith(_USER_PREFIXES)}
        kept.pop("CI", None)  # With CI set, Transformers logs each line twice, and the checks count lines.
        folders = {name: str(self.root / "caches" / name.lower()) for name in _CACHES}
        folders |= {"TMPDIR": str(self.root), f"{PREFIX}SHM_DIR": str(self.shared_memory)}
        return kept | folders | _OFFLINE | NO_TELEMETRY

    def anonymized(self, text: str) -> str:
        """Masks the folders that could name the user, and the UUIDs that identify cards."""
        text = re.sub(r"\b(GPU|MIG)-[0-9a-f-]{36}", "<uuid>", text.replace(str(self.root), "<temporary>"))
        home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111 - pathlib raises if the user has no home.
        return text.replace(f"{home}/", "~/") if home else text


@contextmanager
def temporary_sandbox() -> Iterator[Sandbox]:
    shared_memory = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with _temporary_folder(None) as root, _temporary_folder(shared_memory) as snapshots:
        sandbox = Sandbox(Path(root).absolute(), Path(snapshots).absolute())
        sandbox.homes.mkdir()
        try:
            yield sandbox
        finally:
            for home in sandbox.homes.iterdir():  # The fleets are killed, so they do not clean up after themselves.
                shutil.rmtree(socket_folder(home), ignore_errors=True)


def _temporary_folder(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tunefleet-selftest-", dir=parent, ignore_cleanup_errors=True)
