"""Checks that the controller answers, and takes the token."""

import contextlib
from collections.abc import Iterator

from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet.doctor.urls import address_of, malformed
from tunefleet.fleet.api import Api
from tunefleet.fleet.local_record import running_fleet
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.system.installation import is_whole_package
from tunefleet_common.system.settings import Settings

_ANSWER_SECONDS = 20


def check_controller(settings: Settings) -> Iterator[Finding]:
    if not (settings.url or is_whole_package()):
        fix = "Set TUNEFLEET_URL and TUNEFLEET_TOKEN to the controller's address and token."
        yield problem("TUNEFLEET_URL is not set, and the light client cannot start a local fleet.", fix)
        return
    record = None if settings.url else running_fleet(settings.home)
    if not (url := settings.url or (record and record.url)):
        yield ok("TUNEFLEET_URL is not set and no local fleet is up, so `tunefleet run` would start one.")
    elif (address := address_of(url)) is None or not url.startswith(("http://", "https://")):
        yield malformed("TUNEFLEET_URL", "http://HOST:PORT")
    elif not (token := _token(settings)):
        yield problem(f"There is no token for {address}.", "Set TUNEFLEET_TOKEN to the controller's token.")
    else:
        with contextlib.closing(Api(url, token, local=bool(record), timeout=_ANSWER_SECONDS)) as api:
            yield _status(api, address, f"See {settings.home / 'logs'}." if record else "Check TUNEFLEET_URL.")


def _token(settings: Settings) -> str | None:
    """Returns the API token, or None. Unlike `Settings.api_token`, this function never creates a token."""
    if settings.token:
        return settings.token.get_secret_value()
    path = settings.home / "token"
    return path.read_text().strip() if path.exists() else None


def _status(api: Api, address: str, fix: str) -> Finding:
    try:
        count = len(api.status().workers)
    except (InputError, FleetError) as error:
        return problem(str(error).replace(api.url, address), fix)
    if not count:
        return warning(f"{address} takes the token, but has no workers.", "Start `tunefleet worker` on a host.")
    return ok(f"{address} takes the token, and has {count} worker{'s' * (count > 1)}.")
