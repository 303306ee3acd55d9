"""Serves Flower on the address and port given as arguments: read-only, with the API's token as its password."""

import signal
import sys

from flower import urls
from flower.app import Flower
from flower.options import default_options as options

from tunefleet_common.protocol import broker
from tunefleet_common.system.processes import run_service
from tunefleet_common.system.settings import load_settings


def main() -> None:
    """Starts Flower in this process. Flower's CLI takes the password as an argument, which every user can see."""
    settings = load_settings()
    options.address, options.port = sys.argv[1], int(sys.argv[2])
    options.basic_auth, options.read_only = [f"tunefleet:{settings.api_token()}"], True
    # Leaves out `exception`, whose text comes from users and which the table renders as HTML. A task's own page escapes
    # that text.
    options.tasks_columns, options.max_tasks = "args,state,received,runtime,worker,uuid", 10_000
    options.purge_offline_workers = 600
    # /metrics is the only page that shows the workers without a login.
    urls.handlers[:] = [each for each in urls.handlers if not (isinstance(each, tuple) and each[0] == "/metrics")]
    flower = Flower(options, broker.celery_app(settings.require_redis_url()), **urls.settings)
    flower.broker_uri = flower.broker_uri.rpartition("@")[2]  # Flower would show the password in a socket's URL.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    flower.start_http_server()
    try:
        flower.start()
    finally:
        flower.stop()


if __name__ == "__main__":
    run_service(main)
