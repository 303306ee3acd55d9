"""The controller's entry point: runs the loop on the main thread, and the API and the followers on other threads."""

import contextlib
import gc
import logging
import socket
import sys
import threading

import uvicorn
from redis import RedisError

from tunefleet_common.errors import InputError
from tunefleet_common.protocol import broker
from tunefleet_common.store import store_of
from tunefleet_common.system.processes import run_service, termination_event
from tunefleet_common.system.settings import load_settings
from tunefleet_controller.api.app import create_app
from tunefleet_controller.follower import Follower
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.redis_records import RedisRecords
from tunefleet_controller.sweeps.archiving import Archiver
from tunefleet_controller.sweeps.chains import Inheritance
from tunefleet_controller.sweeps.cleanup import StoreCleaner
from tunefleet_controller.sweeps.garbage import GarbageCollector
from tunefleet_controller.sweeps.resampling import Resampler
from tunefleet_controller.sweeps.round_planning import RoundPlanning
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.sweeps.webhooks import Webhooks
from tunefleet_controller.trackers import TRACKERS
from tunefleet_controller.trackers.feed import Feed
from tunefleet_controller.views import Views

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 60


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    # Connections inherit TCP_NODELAY, which asyncio sets only on its own sockets. Without the option, a response's body
    # waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def main() -> None:
    host, port = sys.argv[1], int(sys.argv[2])
    settings, stop = load_settings(), termination_event()
    redis, store = broker.connect(settings.require_redis_url()), store_of(settings)
    store.check_format()
    controller = Controller(
        RedisRecords(redis), broker.celery_app(settings.require_redis_url()), store, settings.lease_seconds
    )
    views = Views(controller)
    run_creator = RunCreator(controller, redis, settings.cache_dir)
    archiver = Archiver(controller, views, StoreCleaner(controller, run_creator))
    collector = GarbageCollector(controller, views, run_creator, archiver, redis, settings.cache_dir)
    app = create_app(controller, views, run_creator, collector, settings.api_token())
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
    threading.Thread(target=server.run, args=[[_listen(host, port)]], daemon=True).start()
    token = "TUNEFLEET_TOKEN" if settings.token else settings.home / "token"
    log.info("The dashboard and the API are at http://%s:%d, and their token is in %s", host, port, token)

    trackers = {name: make(settings.home) for name, make in TRACKERS.items()}
    followers = [
        Follower("the searches", lambda sweep, _: run_creator.add_trials(sweep), controller, pause_seconds=0.05),
        Follower("the rounds", RoundPlanning(controller, run_creator), controller, pause_seconds=0.05),
        Follower("the chained sweeps", Inheritance(controller, views, run_creator.lock), controller, pause_seconds=0.2),
        Follower("the intervals", Resampler(controller, views, run_creator), controller, pause_seconds=0.2),
        Follower("the store", archiver, controller),
        *(
            Follower(each.title, Feed(name, each, controller, views, redis), controller)
            for name, each in trackers.items()
        ),
    ]
    webhooks = Webhooks(controller, views)
    views.followers = [*followers, webhooks]
    # With the default interval, the loop would wait 5 ms for the GIL after each call to Redis while a thread is busy.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    threading.Thread(target=controller.store_ownership.keep, args=[stop], daemon=True).start()
    controller.run(stop)
    server.should_exit = True
    webhooks.close()
    for follower in followers:
        follower.close(_FLUSH_SECONDS)
    controller.store_ownership.leave()
    with contextlib.suppress(RedisError):
        controller.redis_records.unlock()


if __name__ == "__main__":
    run_service(main)
