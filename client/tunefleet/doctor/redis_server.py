"""Checks that Redis answers, and persists its data."""

import contextlib
import re
import subprocess
from collections.abc import Iterator
from typing import Any

import psutil
from redis import RedisError, ResponseError

from tunefleet.doctor.finding import Finding, ok, problem, warning
from tunefleet.doctor.urls import address_of, malformed
from tunefleet.fleet.local_control import redis_server
from tunefleet.fleet.local_record import running_fleet
from tunefleet_common.protocol import broker
from tunefleet_common.store import formats
from tunefleet_common.system.settings import Settings

_OLDEST_REDIS = (6, 2)
"""The first version with XTRIM MINID."""
_WANTED = "appendonly yes, appendfsync always and maxmemory-policy noeviction"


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
    if (address := address_of(url)) is None:
        yield malformed("TUNEFLEET_REDIS_URL", "redis://:PASSWORD@HOST:6379/0 or unix://PATH")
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
