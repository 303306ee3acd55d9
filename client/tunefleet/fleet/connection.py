"""Connects to a remote controller or the local fleet. While the local fleet is down, reads come from its store."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from urllib.parse import urlencode

from tunefleet.display.terminal import notify
from tunefleet.fleet import local_control
from tunefleet.fleet.api import Api
from tunefleet.fleet.local_record import FleetRecord, running_fleet
from tunefleet.fleet.worker_options import WorkerOptions
from tunefleet_common.errors import InputError
from tunefleet_common.protocol import login_tickets, releases
from tunefleet_common.protocol.views import SweepView
from tunefleet_common.spec.catalog import Catalog, load_catalog
from tunefleet_common.spec.policies import is_above
from tunefleet_common.store import store_of
from tunefleet_common.store.archive import Archive
from tunefleet_common.system.settings import Settings


class Connection:
    def __init__(self, settings: Settings, options: WorkerOptions | None = None) -> None:
        self.settings = settings
        self.started_fleet = False
        self._options = options or WorkerOptions()
        self._has_said_it_is_up = False
        self._api: Api | None = None
        self._pauses: dict[str, str | None] = {}
        self._warned: set[tuple[str, str]] = set()

    def _api_at(self, url: str) -> Api:
        if self._api is None or self._api.url != url:
            self.close()
            local = not self.settings.url
            if not (local or self.settings.token or (self.settings.home / "token").exists()):
                raise InputError(f"There is no token for {url}. Set TUNEFLEET_TOKEN to the controller's token.")
            coming_back = partial(running_fleet, self.settings.home) if local else None  # The local daemon restarts it.
            self._api = Api(url, self.settings.api_token(), local=local, coming_back=coming_back)
        return self._api

    def reader(self) -> Api | Archive:
        """Returns the source of results, and starts nothing. Each call looks again, as a local fleet comes and goes."""
        if self.settings.url:
            return self._api_at(self.settings.url)
        record = running_fleet(self.settings.home)
        return self._api_at(record.url) if record else Archive(store_of(self.settings))

    def controller(self, group_size: int = 1) -> Api:
        """Returns the controller's API. Starts the local fleet if no URL is set and no fleet is up.

        `group_size` is the most devices that one run will need. A new fleet on CPUs gets that many.
        """
        url, started = self.settings.url, False
        if not url:
            record, started = local_control.start(self.settings, self._options, pages=False, group_size=group_size)
            url = record.url
        if started:
            self.started_fleet = True
            notify(f"Started a local fleet on {_described(record)}.")
        elif not (self.started_fleet or self._has_said_it_is_up) and self._options.flags():
            self._has_said_it_is_up = True
            notify("The fleet is up already, so it keeps the workers that it has.")
        return self._api_at(url)

    def catalog(self) -> Catalog:
        """Returns the catalog of TRL's and PEFT's fields. For a remote fleet, the fleet's own libraries count."""
        if not self.settings.url:
            return load_catalog(self.settings.cache_dir)
        catalog = (api := self._api_at(self.settings.url)).catalog()
        if api.release and releases.is_newer(api.release, than=releases.own()):  # A spec is checked here first.
            notify(f"warning: this client may refuse keys that the controller knows. {api.upgrade_advice}")
        return catalog

    def dashboard(self, sweep: str) -> str:
        """Returns a dashboard link that logs in and shows `sweep`, which this connection must have submitted."""
        assert self._api is not None
        return f"{login_tickets.login_link(self._api.url, self.settings.api_token())}&{urlencode({'sweep': sweep})}"

    def warn(self, sweep: SweepView, any_wait: bool = False) -> None:
        """Prints the sweep's warnings that this client has not printed yet.

        Sweeps of one priority take turns all the time, so such a wait is printed only with `any_wait`.
        """
        waits = [f"{sweep.name} waits for {parent} to end." for parent in sweep.waits_for]
        for rival in sweep.waits_behind:
            if any_wait or is_above(rival.priority, sweep.priority):
                waits.append(f"{sweep.name} waits behind {rival}.")
        for line in [*(f"warning: {warning}" for warning in sweep.warnings), *waits]:
            if (sweep.id, line) not in self._warned:
                self._warned.add((sweep.id, line))
                notify(line)
        if sweep.paused and self._pauses.get(sweep.id) != sweep.paused:
            notify(f"warning: {sweep.name} is paused. {sweep.paused}")
        self._pauses[sweep.id] = sweep.paused

    def end_own_fleet(self, despite: Collection[str] = ()) -> bool:
        """Stops the fleet if this connection started it and no sweep is active, apart from the sweeps in `despite`."""
        if not self.started_fleet:
            return False
        sweeps = self.reader().status().sweeps if running_fleet(self.settings.home) else []
        if active := [
            sweep.name for sweep in sweeps if sweep.state in ("waiting", "running") and sweep.name not in despite
        ]:
            notify(f"The fleet stays up for {', '.join(active)}. `tunefleet down` stops it.")
            return False
        self.started_fleet = False
        return local_control.stop(self.settings)

    def close(self) -> None:
        if self._api:
            self._api.close()
            self._api = None


def _described(record: FleetRecord) -> str:
    counts = Counter(record.devices)
    devices = ", ".join(f"{count} x {device}" if count > 1 else device for device, count in counts.items())
    return devices if record.slots == 1 else f"{devices}, with {record.slots} slots on each device"
