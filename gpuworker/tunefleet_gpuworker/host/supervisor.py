"""A host's supervisor: runs each device's Celery workers and the janitor, and answers the controller's lookups."""

import argparse
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from redis import Redis, RedisError

from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol import broker, hub_lookup
from tunefleet_common.protocol.messages import HostAlive, Leaving, Left, WorkerInfo
from tunefleet_common.spec.strict import digest
from tunefleet_common.store import RemoteStore, formats, store_of
from tunefleet_common.system.devices import Device, choose_devices, find_gpus
from tunefleet_common.system.processes import Child, python_module, supervise, termination_event
from tunefleet_common.system.settings import Settings, load_settings
from tunefleet_gpuworker.host import slurm_job
from tunefleet_gpuworker.host.idle_limit import BusyMark, IdleLimit, idle_seconds
from tunefleet_gpuworker.host.janitor import Janitor
from tunefleet_gpuworker.host.log_uploads import LogUploader
from tunefleet_gpuworker.host.shared_memory import Membership
from tunefleet_gpuworker.host.store_check import StoreCheck

log = logging.getLogger(__name__)

_STEP_SECONDS = 120
"""How long a worker that is told to leave may take to finish its step."""
_WRITE_SECONDS = 900
"""How long a leaving worker may take to write its snapshot. A 7B model's state takes minutes to reach the store."""
_CONTROLLER_SECONDS = 5
"""How long a leaving supervisor waits for a controller, if none is running."""
_OWN_NETWORK = secrets.token_hex(4)
"""Stands for a network namespace that the kernel does not tell. One supervisor's workers always share theirs."""


def _host_name(redis: Redis, host: str) -> str:
    """The machine's hostname, with part of the host's id appended if another host has had that name."""
    name = socket.gethostname() + slurm_job.suffix()
    redis.hsetnx(broker.HOST_NAMES, name, host)
    return name if redis.hget(broker.HOST_NAMES, name) == host else f"{name}-{host[:4]}"


def _network(home: Path) -> str:
    """Identifies this process's network namespace, and its home, whose cache a group's ranks use together.

    Containers can share a host's memory and not its loopback.
    """
    try:
        return digest(Path("/proc/self/ns/net").stat().st_ino, str(home))
    except OSError:
        return _OWN_NETWORK


def _devices(workers: int | None, gpus: str | None, slots: int) -> list[Device]:
    found = find_gpus()
    devices = choose_devices(found, os.environ, workers, gpus, slots)
    if not (limit := slurm_job.thread_limit(os.environ, len(devices) * slots)):
        return devices
    chosen = ",".join(device.pin for device in devices if device.pin) or None
    return choose_devices(found, os.environ | limit, len(devices), chosen, slots)


def _claim(device: Device, membership: Membership) -> str:
    """Returns the device's name on this host, such as gpu0, which no other supervisor can then take."""
    take = partial(membership.take_device, slots=device.slots)
    if not device.pin:
        return next(filter(take, (f"cpu{number}" for number in itertools.count())))
    if not take(name := f"gpu{device.pin}"):
        raise InputError(f"{device.description} already has a worker. Name the others with --gpus.")
    return name


def _identify(device: Device, membership: Membership, host_name: str) -> list[WorkerInfo]:
    """The device's workers, one for each slot."""
    host, device_name = membership.host, _claim(device, membership)
    names = [device_name] if device.slots == 1 else [f"{device_name}-slot{slot}" for slot in range(device.slots)]
    return [
        WorkerInfo(
            id=f"{host}.{name}",
            name=f"{host_name}.{name}",
            host=host,
            device=device.description,
            session=secrets.token_hex(4),
            device_id=f"{host}.{device_name}",
            slots=device.slots,
            network="" if device.uuid.startswith("MIG-") else _network(membership.home),
        )
        for name in names
    ]


def _keep_doing(name: str, work: Callable[[], None], until: threading.Event) -> threading.Thread:
    def repeat() -> None:
        complaint = None
        while not until.is_set():
            try:
                work()
                complaint = None
            except (RedisError, OSError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("The %s will try again: %s", name, error)
                until.wait(1)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    return thread


def _restart_next(redis: Redis, workers: list[WorkerInfo], children: list[Child]) -> None:
    """Blocks briefly for a restart request, and kills the worker that the controller has found unresponsive."""
    by_key = {broker.restart_key(worker.session): child for worker, child in zip(workers, children, strict=True)}
    if asked := redis.blpop(list(by_key), broker.BLOCK_SECONDS):
        log.warning("%s does not answer, so it is killed", by_key[asked[0]].name)
        by_key[asked[0]].kill()


def _report_alive(redis: Redis, host: str, pause: float, stopping: threading.Event) -> None:
    broker.send(redis, HostAlive(host=host))
    stopping.wait(pause)


def _hand_back(redis: Redis, workers: list[WorkerInfo]) -> bool:
    """Asks the controller to take the workers' runs back. True once it has committed the workers' last reports."""
    for worker in workers:
        broker.send(redis, Leaving(worker=worker))
    started = time.monotonic()
    while True:
        answers = redis.mget([broker.released_key(worker.id) for worker in workers])
        if all(answer == broker.RELEASED for answer in answers):
            return True
        waited = time.monotonic() - started
        if waited > (_WRITE_SECONDS if broker.STILL_WRITING in answers else _STEP_SECONDS):
            return False
        if waited > _CONTROLLER_SECONDS and not redis.exists(broker.CONTROLLER_LOCK):
            return False
        time.sleep(0.05)


def _leave(
    settings: Settings,
    membership: Membership,
    workers: list[WorkerInfo],
    children: list[Child],
    janitor: threading.Thread,
) -> None:
    """Checkpoints the runs, then frees the shared memory. If checkpointing fails, the snapshots stay."""
    redis = broker.connect(settings.require_redis_url())
    try:
        handed_back = _hand_back(redis, workers)
    finally:
        for child in children:
            child.stop(seconds=0)
    redis.lpush(broker.janitor_key(membership.host), 1)
    janitor.join()  # A running janitor would recreate the folder.
    Janitor(redis, membership, settings).tidy(leaving=True)
    if isinstance(store := store_of(settings), RemoteStore):
        LogUploader(redis, store).deliver(leaving=True)
    for worker in workers:
        broker.send(redis, Left(worker=worker.id))
    if not handed_back:
        log.warning("The runs were not handed back in time; their last chunks will be trained again")
    if membership.is_last():
        membership.remove()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int)
    parser.add_argument("--gpus")
    parser.add_argument("--slots", type=int, default=1)
    options, settings, stopping = parser.parse_args(), load_settings(), termination_event()
    devices, longest_idle = _devices(options.workers, options.gpus, options.slots), idle_seconds()
    if not devices[0].pin:
        log.warning("No GPU is visible, so the workers train on the CPU, which suits only small models")
    redis, store = broker.connect(settings.require_redis_url()), store_of(settings)
    try:
        store.check_format()
        broker.ping(redis)
        formats.check_records(redis)
        (check := StoreCheck(redis, store)).look()
        check.raise_if_wrong()
        membership = Membership(settings)
        host_name = _host_name(redis, membership.host)
        membership.note_name(host_name)
    except RedisError as error:
        raise FleetError(f"Cannot reach Redis ({error}). Start it, or correct TUNEFLEET_REDIS_URL.") from None

    placed = [(worker, device) for device in devices for worker in _identify(device, membership, host_name)]
    workers, children = [worker for worker, _ in placed], []
    environment = settings.environment() | {"PYTHONUNBUFFERED": "1"}  # A crash must not swallow the log's end.
    for worker, device in placed:
        arguments = (worker.model_dump_json(), str(membership.folder.root), str(len(workers)))
        command = python_module("tunefleet_gpuworker.process.celery_worker", *arguments)
        children.append(Child(worker.name, command, device.environment(environment)))
        log.info("Started %s on %s", worker.name, worker.device)
    janitor = _keep_doing("janitor", Janitor(redis, membership, settings).wait_and_tidy, stopping)
    _keep_doing("restart service", partial(_restart_next, redis, workers, children), stopping)
    _keep_doing("lookup service", lambda: hub_lookup.answer_next(redis, settings.cache_dir), stopping)
    beat = partial(_report_alive, redis, membership.host, settings.lease_seconds / 6, stopping)
    _keep_doing("host's heartbeat", beat, stopping)
    if isinstance(store, RemoteStore):
        _keep_doing("log uploads", partial(LogUploader(redis, store).wait_and_deliver, stopping), stopping)
    threading.Thread(target=check.watch, args=[stopping], daemon=True).start()
    marks = [BusyMark(membership.folder.root, worker.session) for worker in workers]
    supervise(children, until=stopping, chore=IdleLimit(longest_idle, marks, stopping).look)
    try:
        _leave(settings, membership, workers, children, janitor)
    except (RedisError, OSError) as error:
        raise FleetError(f"Could not checkpoint ({error}). The snapshots stay in {membership.folder.root}.") from None
    check.raise_if_wrong()
