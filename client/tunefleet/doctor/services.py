"""Checks that Redis and the controller answer, and that Redis persists its data. No password is ever shown."""

import contextlib
import re
import subprocess
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import psutil
from pydantic import ValidationError
from redis import RedisError, ResponseError

from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet.fleet.api import Api
from tunefleet.fleet.local_control import redis_server
from tunefleet.fleet.local_record import running_fleet
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol import broker
from tunefleet_common.store import formats
from tunefleet_common.system.settings import Settings

_OLDEST_REDIS = (6, 2)
"""The first version with XTRIM MINID."""
_ANSWER_SECONDS = 20
_WANTED = "appendonly yes, appendfsync always and maxmemory-policy noeviction"


def _address(url: str) -> str | None:
    """Returns the URL without its login and query, or None if it is malformed: any part might then be a password."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises unless the port is a number.
    except ValueError:
        return None
    if not parts.scheme or "://" not in url or "@" in parts.path + parts.query + parts.fragment:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _malformed(variable: str, example: str) -> Finding:
    fix = f"Write it as {example}, and percent-encode any / ? # or @ in a password."
    return problem(f"{variable} is not a URL that can be used.", fix)


def check_redis(settings: Settings) -> Iterator[Finding]:
    if url := settings.redis_url or _local_redis_url(settings):
        yield from _running(url)
    elif settings.url:
        yield ok("A client of the controller at TUNEFLEET_URL needs none.")
    else:
        yield _installed()


def _local_redis_url(settings: Settings) -> str | None:
    """Reads the local fleet's Redis URL from the environment of the daemon's children, the only place that has it."""
    if record := running_fleet(settings.home):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(record.pid).children():
                with contextlib.suppress(psutil.Error):
                    if url := child.environ().get("TUNEFLEET_REDIS_URL"):
                        return url
    return None


def _installed() -> Finding:
    server = redis_server()
    result = subprocess.run([server, "--version"], capture_output=True, text=True)
    if result.returncode or not (found := re.search(r"v=(\d+\.\d+\S*)", result.stdout)):
        said = (result.stderr or result.stdout).strip().partition("\n")[0]
        return problem(f"{server} does not run ({said}).", "Install it again.")
    return _version(found[1], f"A local fleet would start {server}")


def _version(version: str, what: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_REDIS:
        return ok(f"{what}, version {version}.")
    return problem(
        f"{what}, version {version}, and tunefleet needs {'.'.join(map(str, _OLDEST_REDIS))} or later.",
        "Install a newer one, as with `conda install -c conda-forge redis-server`.",
    )


def _running(url: str) -> Iterator[Finding]:
    if (address := _address(url)) is None:
        yield _malformed("TUNEFLEET_REDIS_URL", "redis://:PASSWORD@HOST:6379/0 or unix://PATH")
        return
    try:
        with broker.connect(url) as redis:
            broker.ping(redis)
            yield from _server(redis, address)
            yield from _durability(redis)
            formats.check_records(redis)
            yield ok("Its records have a format that this release reads.")
    except RedisError as error:
        yield problem(f"{address} cannot be used: {error}", "Start it, or correct TUNEFLEET_REDIS_URL.")


def _server(redis: Any, address: str) -> Iterator[Finding]:
    try:
        info = redis.info()
    except ResponseError:
        yield ok(f"{address} answers, but keeps its version to itself.")
        return
    yield _version(str(info.get("redis_version")), f"{address} answers")
    if info.get("role") == "slave":
        yield problem("It is a replica, which takes no writes.", "Set TUNEFLEET_REDIS_URL to the primary.")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield problem("Its last write to disk failed.", "Free some space on its disk, and see its log.")


def _durability(redis: Any) -> Iterator[Finding]:
    try:
        values = [redis.config_get(name).get(name) for name in ("appendonly", "appendfsync", "maxmemory-policy")]
    except ResponseError:
        yield warning("It forbids CONFIG, so its settings cannot be checked.", f"See that it has {_WANTED}.")
        return
    appendonly, fsync, policy = values
    if appendonly != "yes":
        yield warning(
            f"appendonly is {appendonly}, so a restart of Redis loses sweeps, or their latest progress.",
            "Set `appendonly yes` and `appendfsync always` in its configuration.",
        )
    elif fsync != "always":
        yield warning(
            f"appendfsync is {fsync}, so a crash of its host can lose what was just submitted or committed.",
            "Set `appendfsync always` in its configuration.",
        )
    if policy != "noeviction":
        yield problem(
            f"maxmemory-policy is {policy}, so Redis may drop the fleet's records or its lock when memory is short.",
            "Set `maxmemory-policy noeviction` in its configuration.",
        )
    if values == ["yes", "always", "noeviction"]:
        yield ok(f"It has {_WANTED}.")


def check_controller(settings: Settings) -> Iterator[Finding]:
    record = None if settings.url else running_fleet(settings.home)
    if not (url := settings.url or (record and record.url)):
        yield ok("TUNEFLEET_URL is not set and no local fleet is up, so `tunefleet run` would start one.")
    elif (address := _address(url)) is None or not url.startswith(("http://", "https://")):
        yield _malformed("TUNEFLEET_URL", "http://HOST:PORT")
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
    except ValidationError:
        return problem(f"What answers at {address} is not a controller of this release.", fix)
    if not count:
        return warning(f"{address} takes the token, but has no workers.", "Start `tunefleet worker` on a host.")
    return ok(f"{address} takes the token, and has {count} worker{'s' * (count > 1)}.")
