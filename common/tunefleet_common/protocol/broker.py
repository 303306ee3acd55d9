"""The Redis keys that the controller and the workers share, and the Celery app between them."""

import os
import ssl
from typing import Any
from urllib.parse import quote, urlsplit

from celery import Celery
from redis import AuthenticationError, Redis, RedisError
from redis.backoff import ExponentialBackoff
from redis.connection import parse_url
from redis.retry import Retry

from tunefleet_common.errors import InputError
from tunefleet_common.protocol.messages import Report

REPORTS = "tunefleet:reports"
"""A stream, from all workers to the controller."""
SNAPSHOTS = "tunefleet:snapshots"
"""A hash from a run to its SnapshotEntry."""
NEEDED_MODELS = "tunefleet:needed-models"
"""A set of the keys of the models that active runs load."""
KEPT_SWEEPS = "tunefleet:kept-sweeps"
"""A set of the sweeps that have not been deleted."""
RELEASED_DATA = "tunefleet:released-data"
"""A set of the sweeps whose tokenized data the hosts need not keep, since `tunefleet gc` has released it."""
LOOKUPS = "tunefleet:lookups"
"""A list of `Lookup` requests about models and data sets, which any host may answer."""
CONTROLLER_LOCK = "tunefleet:controller"
FLEET_ID = "tunefleet:id"
"""Created with the records, so that a fleet whose Redis was emptied never reissues an old lease."""
STORE_TAKEN = "tunefleet:store-taken"
"""Holds the value of CONTROLLER_LOCK once the controller has marked its store with the fleet's id."""
HOST_NAMES = "tunefleet:host-names"
"""A hash from a machine's name to the first host that used the name."""

CHUNK_TASK = "tunefleet.chunk"
RELEASED, STILL_WRITING = "1", "writing"

BLOCK_SECONDS = 1
"""The longest blocking read. It must stay under redis-py's socket timeout of 5 s."""


def lease_key(lease: str) -> str:
    """A hash that exists while the lease holds. A worker sets `claim` once, and the controller may set `stop`."""
    return f"tunefleet:lease:{lease}"


def lease_news_key(lease: str) -> str:
    """A list that wakes the lease's holder when the controller sets `stop` or ends the lease."""
    return f"tunefleet:lease-news:{lease}"


def janitor_key(host: str) -> str:
    """A list that wakes the host's janitor."""
    return f"tunefleet:janitor:{host}"


def data_key(sweep: str) -> str:
    """A set of the keys under which the hosts cache the sweep's data."""
    return f"tunefleet:data:{sweep}"


def restart_key(session: str) -> str:
    """A list that tells a worker's supervisor to kill the worker, and start it anew."""
    return f"tunefleet:restart:{session}"


def released_key(worker: str) -> str:
    """Set once a leaving worker takes no more steps: to STILL_WRITING, then to RELEASED when no lease is left."""
    return f"tunefleet:released:{worker}"


def vacate_key(worker: str) -> str:
    """Exists while an idle worker should free its share of a GPU, for a run that needs the GPU to itself."""
    return f"tunefleet:vacate:{worker}"


def meeting_key(lease: str, topic: str) -> str:
    """A stream in which the ranks of a task write to each other. `lease` is rank 0's."""
    return f"tunefleet:meeting:{lease}:{topic}"


def queue_name(worker: str) -> str:
    return f"tunefleet.{worker}"


def connect(url: str, *, patient: bool = False) -> Any:
    """A Redis client that returns text. A `patient` client retries for as long as Redis is down.

    A retried write can be applied twice, so use a patient client only for idempotent writes.
    """
    retry = Retry(ExponentialBackoff(cap=1, base=0.05), retries=-1 if patient else 0)
    try:
        redis = Redis.from_url(url, decode_responses=True, retry=retry)
        options = redis.connection_pool.connection_kwargs
        redis.connection_pool.connection_class(**options)  # Opens no connection, but rejects unknown options.
    except (ValueError, TypeError, RedisError):  # The original message may quote a part of the password.
        raise InputError(
            "TUNEFLEET_REDIS_URL is not a Redis URL. Write it as redis://:PASSWORD@HOST:6379/0, "
            "rediss://:PASSWORD@HOST:6380/0?ssl_ca_certs=FILE or unix://PATH, and percent-encode any / ? # or @ in a "
            "password."
        ) from None
    for name in options.keys() & {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}:
        if not os.access(options[name], os.R_OK):
            raise InputError(f"TUNEFLEET_REDIS_URL has {name}={options[name]}, which cannot be read. Correct it.")
    return redis


def ping(redis: Any) -> bool:
    """Raises an InputError for a wrong login or certificate, and a RedisError if Redis does not answer."""
    try:
        return redis.ping()
    except AuthenticationError:
        raise InputError("Redis refuses the login. Put the right user and password in TUNEFLEET_REDIS_URL.") from None
    except RedisError as error:
        if not isinstance(error.__context__, ssl.SSLCertVerificationError):
            raise
        raise InputError(
            f"Redis's certificate is not trusted ({error.__context__.verify_message}). Name the right one with "
            "ssl_ca_certs in TUNEFLEET_REDIS_URL, and use the address that it was made for."
        ) from None


def send(redis: Any, report: Report) -> None:
    redis.xadd(REPORTS, {"json": report.model_dump_json()})


def _for_celery(url: str) -> dict[str, Any]:
    """Settings that make Celery connect as redis-py does. By default Celery verifies no certificate."""
    parts = parse_url(url)
    login = f"{quote(parts.get('username', ''), '')}:{quote(parts['password'], '')}@" if "password" in parts else ""
    if "path" in parts:
        return {"broker_url": f"redis+socket://{login}{parts['path']}?virtual_host={parts.get('db', 0)}"}
    scheme, place = urlsplit(url).scheme, urlsplit(url).netloc.rpartition("@")[2]
    tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | {name: parts[name] for name in parts if name.startswith("ssl_")}
    return {
        "broker_url": f"{scheme}://{login}{place}/{parts.get('db', 0)}",
        "broker_use_ssl": scheme == "rediss" and tls,
    }


def celery_app(url: str) -> Celery:
    app = Celery("tunefleet")
    app.conf.update(
        **_for_celery(url),
        task_serializer="json",
        accept_content=["json"],
        task_ignore_result=True,
        # Only the controller retries. With late acks, Redis would deliver a long task twice.
        task_acks_late=False,
        worker_prefetch_multiplier=1,  # The next task is fetched while the last step of a chunk is under way.
        broker_transport_options={"visibility_timeout": 30 * 24 * 3600},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A new child imports the training stack before it answers, and Celery's default timeout is 4 s.
        worker_proc_alive_timeout=600,
        worker_send_task_events=True,  # Flower would turn events on only after missing the first few.
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    return app
