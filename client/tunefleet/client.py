"""The `Client` class, which submits sweeps to a fleet and looks them up from Python."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from pydantic import SecretStr

from tunefleet.fleet.connection import Connection
from tunefleet.fleet.worker_options import WorkerOptions
from tunefleet.operations import housekeeping
from tunefleet.operations.housekeeping import Moment
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.submission import submit_all
from tunefleet.sweep import Sweep
from tunefleet_common.protocol.housekeeping import GcReport, ListedSweep
from tunefleet_common.spec.policies import Priority
from tunefleet_common.system.settings import load_settings

if TYPE_CHECKING:
    import pandas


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

    def submit(
        self,
        spec: Mapping[str, Any] | str | os.PathLike[str],
        *,
        replace: bool = False,
        priority: Priority | None = None,
    ) -> Sweep:
        """Submits a spec, or the path of a spec file. Once this call returns, the sweep outlives this process.

        An existing sweep of the same name is continued. With `replace`, the existing sweep is kept as `NAME.1` instead.
        `priority` takes the place of the spec's.
        """
        source = load_spec(spec)
        if priority is not None:
            source = dataclasses.replace(source, values=source.values | {"priority": priority})
        (sweep,) = submit_all(self._connection, [source], replace)
        return Sweep(self._connection, sweep.name, sweep.id)

    def sweep(self, name: str) -> Sweep:
        sweep = self._connection.reader().sweep(name)
        return Sweep(self._connection, sweep.name, sweep.id)

    def sweeps(self) -> list[Sweep]:
        return [Sweep(self._connection, sweep.name, sweep.id) for sweep in self._connection.reader().status().sweeps]

    def ls(
        self, *, since: Moment | None = None, owner: str | None = None, tags: str | Sequence[str] = ()
    ) -> "pandas.DataFrame":
        """Returns a row per sweep, the newest first. `since` is an age such as "7d", a timedelta or a date."""
        import pandas

        listed = housekeeping.listing(self._connection, since, owner, [tags] if isinstance(tags, str) else tags)
        frame = pandas.DataFrame([sweep.model_dump() for sweep in listed], columns=list(ListedSweep.model_fields))
        return frame.assign(submitted_at=pandas.to_datetime(frame["submitted_at"], unit="s", utc=True))

    def gc(
        self,
        sweeps: str | Sweep | Sequence[str | Sweep] | None = None,
        *,
        keep_top: int | None = None,
        older_than: Moment | None = None,
        dry_run: bool = False,
    ) -> GcReport:
        """Frees the checkpoints and models of the runs that have lost, by default in all of this user's sweeps."""
        chosen = [sweeps] if isinstance(sweeps, str | Sweep) else sweeps
        names = None if chosen is None else [each._reference if isinstance(each, Sweep) else each for each in chosen]
        return housekeeping.collect_garbage(self._connection, names, keep_top, older_than, dry_run)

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
