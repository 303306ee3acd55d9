"""The `Client` class, which submits sweeps to a fleet and looks them up from Python."""

import os
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from pydantic import SecretStr

from tunefleet.fleet.connection import Connection
from tunefleet.fleet.worker_options import WorkerOptions
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.submission import submit_all
from tunefleet.sweep import Sweep
from tunefleet_common.system.settings import load_settings


class Client:
    """Talks to the controller at `url` or TUNEFLEET_URL, or else to the local fleet.

    The first submit starts the local fleet if none is up, with `workers`, `gpus` and `slots` as for `tunefleet up`.
    Results can be read while the local fleet is down.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        workers: int | None = None,
        gpus: str | None = None,
        slots: int | None = None,
    ) -> None:
        settings = load_settings()
        settings.url = url or settings.url
        settings.token = SecretStr(token) if token else settings.token
        self._connection = Connection(settings, WorkerOptions(workers, gpus, slots))

    def submit(self, spec: Mapping[str, Any] | str | os.PathLike[str], *, replace: bool = False) -> Sweep:
        """Submits a spec, or the path of a spec file. Once this call returns, the sweep outlives this process.

        An existing sweep of the same name is continued. With `replace`, the existing sweep is kept as `NAME.1` instead.
        """
        (sweep,) = submit_all(self._connection, [load_spec(spec)], replace)
        return Sweep(self._connection, sweep.name, sweep.id)

    def sweep(self, name: str) -> Sweep:
        sweep = self._connection.reader().sweep(name)
        return Sweep(self._connection, sweep.name, sweep.id)

    def sweeps(self) -> list[Sweep]:
        return [Sweep(self._connection, sweep.name, sweep.id) for sweep in self._connection.reader().status().sweeps]

    def close(self) -> None:
        """Stops the fleet if this client started it, unless a sweep is still active."""
        self._connection.end_own_fleet()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
