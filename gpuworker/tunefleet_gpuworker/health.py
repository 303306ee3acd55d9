"""A container's health check: it succeeds if a Celery worker of this host answers."""

import sys

from tunefleet_common.protocol import broker
from tunefleet_common.system.settings import load_settings


def is_healthy() -> bool:
    settings = load_settings()
    control = broker.celery_app(settings.require_redis_url()).control
    host_names = [file.read_text() for file in settings.shm_dir.glob("tunefleet-*/name")]
    return any(control.ping(timeout=5, limit=1, pattern=f"*@{name}", matcher="glob") for name in host_names)


if __name__ == "__main__":
    sys.exit(not is_healthy())
