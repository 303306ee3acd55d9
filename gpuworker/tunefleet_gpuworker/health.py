"""A container's health check: it succeeds if a Celery worker of this host answers."""

import socket
import sys

from tunefleet_common import broker
from tunefleet_common.settings import load_settings


def is_healthy() -> bool:
    settings = load_settings()
    url, machine = settings.require_redis_url(), socket.gethostname()
    first_host = broker.connect(url).hget(broker.HOST_NAMES, machine)
    control = broker.celery_app(url).control
    for id_file in settings.shm_dir.glob("tunefleet-*/id"):
        host = id_file.read_text()
        # Where machines share a name, the supervisor adds its host's id to that name on all but the first.
        name = machine if host == first_host else f"{machine}-{host[:4]}"
        if control.ping(timeout=5, limit=1, pattern=f"*@{name}", matcher="glob"):
            return True
    return False


if __name__ == "__main__":
    sys.exit(not is_healthy())
