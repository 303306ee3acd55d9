"""A container's health check: it succeeds if a Celery worker of this machine answers."""

import socket
import sys

from tunefleet_common import broker
from tunefleet_common.settings import load_settings

if __name__ == "__main__":
    control = broker.celery_app(load_settings().require_redis_url()).control
    sys.exit(not control.ping(timeout=5, limit=1, pattern=f"*@{socket.gethostname()}*", matcher="glob"))
