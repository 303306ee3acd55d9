"""A Redis, and a controller in the tests' own process. It has no workers, so what it accepts is never trained."""

import hashlib
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx2
import uvicorn

from support.fleets import wait_until
from tunefleet.fleet.local_control import redis_server
from tunefleet_common.errors import FleetError
from tunefleet_common.protocol import broker, hub_lookup
from tunefleet_common.protocol import messages as m
from tunefleet_common.store import FolderStore, layout
from tunefleet_controller.api.app import create_app
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.redis_records import RedisRecords
from tunefleet_controller.sweeps.archiving import Archiver
from tunefleet_controller.sweeps.cleanup import StoreCleaner
from tunefleet_controller.sweeps.garbage import GarbageCollector
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.views import Views

TOKEN = "the-token"
ROWS = b'{"text": "red cat"}\n'
SHA256 = hashlib.sha256(ROWS).hexdigest()


@contextmanager
def running_redis(folder, *options):
    """Its URL and a client."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path must stay under 108 bytes.
        path = Path(short, "redis.sock")
        command = [redis_server(), "--port", "0", "--unixsocket", path, "--save", "", *options]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(path.exists)
                with broker.connect(f"unix://{path}") as redis:
                    yield f"unix://{path}", redis
            finally:
                server.kill()


def _without_the_hub(question, cache_dir):
    if question.kind == "python" or question.is_local:
        return hub_lookup.look_up(question, cache_dir)
    return hub_lookup.Answer(problem="there is no Hub here.")


def _is_scheduling(views):
    try:
        return views.fleet()
    except FleetError:
        return None


@contextmanager
def running_controller(folder, fields, lease_seconds=30):
    if fields:
        shutil.copytree(fields, folder / "cache" / "fields")
    with ExitStack() as stack:
        stack.enter_context(mock.patch("tunefleet_controller.sweeps.run_creation.look_up", _without_the_hub))
        redis_url, redis = stack.enter_context(running_redis(folder))
        store, stop = FolderStore(folder / "store"), threading.Event()
        controller = Controller(RedisRecords(redis), broker.celery_app(redis_url), store, lease_seconds)
        views, run_creator = Views(controller), RunCreator(controller, redis, folder / "cache")
        archiver = Archiver(controller, views, StoreCleaner(controller, run_creator))
        collector = GarbageCollector(controller, views, run_creator, archiver, redis, folder / "cache")
        app = create_app(controller, views, run_creator, collector, TOKEN)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="warning"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for target, argument in ((controller.run, stop), (server.run, [listener])):
            (thread := threading.Thread(target=target, args=[argument])).start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        stack.callback(setattr, server, "should_exit", True)
        wait_until(lambda: _is_scheduling(views))
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {TOKEN}"}
        http = stack.enter_context(
            httpx2.Client(base_url=f"{url}/api/v1", headers=headers, trust_env=False, timeout=120)
        )
        yield SimpleNamespace(
            url=url, http=http, home=folder, store=store, controller=controller, views=views, redis=redis
        )


def submit_rows(api, model, name, **more):
    """Submits a spec on one row of data, and returns the answer."""
    api.http.put(f"/uploads/{SHA256}", content=ROWS).raise_for_status()
    spec = {"name": name, "trainer": "sft", "model": model, "data": {"train": {"upload": SHA256, "name": "rows"}}}
    return api.http.post("/sweeps", json={"spec": spec | more, "user": "owner"})


def keep(api, run, step, predictions):
    """Writes a run's predictions as its worker would, and returns their location."""
    location = layout.predictions(run, step, "lease")
    api.store.write(location, predictions.model_dump_json().encode())
    return location


def pretend_to_train(api, rows_of, worker="here.cpu0", predictions_of=None):
    """As a worker, ends each waiting run in one chunk that logs `rows_of(key)` and keeps `predictions_of(key)`."""
    info = m.WorkerInfo(id="w", name=worker, host="h", device="CPU", session="s")
    while True:
        api.controller.apply([m.Heartbeat(worker=info, pid=1)])
        with api.controller.reading() as fleet:
            if (lease := fleet.workers["w"].lease) is None:
                return api.controller.apply([m.Left(worker="w")])
        rows = rows_of(lease.run)
        last = rows[-1]
        span = m.ChunkSpan(
            worker=worker, from_step=0, to_step=last.step, first_step_at=rows[0].at, last_step_at=last.at
        )
        kept = predictions_of and keep(api, lease.run, last.step, predictions_of(lease.run))
        progress = m.Progress(lease=lease.id, step=last.step, total_steps=last.step, rows=rows, predictions=kept)
        api.controller.apply([progress, m.ChunkDone(lease=lease.id, span=span, model="nowhere")])
