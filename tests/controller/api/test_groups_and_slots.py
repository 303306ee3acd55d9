"""What a real controller sends to the ranks of a group and to slots, and what it shows of them."""

import base64
import json

from support.fleets import wait_until
from support.servers import submit_rows
from tunefleet_common.protocol import broker
from tunefleet_common.protocol import messages as m
from tunefleet_controller.scheduler.events import Stop


def submit(api, model, name, *sizes):
    configs = [{"devices_per_run": size, "args": {"seed": seed}} for seed, size in enumerate(sizes)]
    return submit_rows(api, model, name, configs=configs, trackers=[]).raise_for_status().json()["id"]


def join(api, *names, **info):
    for name in names:
        worker = m.WorkerInfo(id=name, name=f"h.{name}", host="h", device="CPU", session="s", network="n", **info)
        api.controller.apply([m.Heartbeat(worker=worker, pid=1)])


def take_task(api, worker):
    """The task in the worker's queue, and its label in Flower."""
    message = json.loads(api.redis.rpop(broker.queue_name(worker)))
    (text,), *_ = json.loads(base64.b64decode(message["body"]))
    return m.ChunkTask.model_validate_json(text), message["headers"]["argsrepr"]


def activities(api):
    return [worker.activity for worker in api.views.fleet().workers]


def test_each_rank_gets_the_same_task_under_its_own_lease_and_is_shown_with_its_rank(api, model):
    sweep = submit(api, model, "pair", 2)
    join(api, "w0", "w1")
    (first, _), (second, label) = take_task(api, "w0"), take_task(api, "w1")
    assert (first.rank, second.rank, label) == (0, 1, "sweep pair, run 1, chunk 1, rank 1 of 2")
    assert second.model_copy(update={"lease": first.lease}) == first
    assert all(api.redis.exists(broker.lease_key(member.lease)) for member in first.group)
    assert activities(api) == ["pair, run 1, rank 0 of 2", "pair, run 1, rank 1 of 2"]
    (run,) = api.views.sweep(sweep).runs
    assert (run.devices, run.worker, run.workers) == (2, "h.w0", ["h.w0", "h.w1"])
    fleet, _ = api.controller.redis_records.load()
    assert [fleet.workers[name].lease.group for name in ("w0", "w1")] == [first.group] * 2


def test_an_idle_worker_says_which_group_it_waits_for(api, model):
    submit(api, model, "mixed", 1, 2)
    join(api, "w0", "w1")
    assert activities(api) == ["mixed, run 1", "waits for 2 devices for mixed, run 2"]


def test_a_slot_is_asked_to_vacate_only_while_a_run_waits_for_that(api, model):
    sweep = submit(api, model, "slots", 1, 1)
    join(api, "s0", "s1", device_id="cpu0", slots=2)
    (first, _), (second, _) = take_task(api, "s0"), take_task(api, "s1")
    api.controller.apply([m.ChunkFailed(lease=first.lease, cause="memory", message="no room"), Stop(sweep, [2])])
    api.controller.apply([m.ChunkDone(lease=second.lease)])
    assert [name for name in ("s0", "s1") if api.redis.exists(broker.vacate_key(name))] == ["s1"]
    assert {(worker.device_id, worker.slots) for worker in api.views.fleet().workers} == {("cpu0", 2)}
    assert activities(api) == ["waits for room on the device for slots, run 1"] * 2
    broker.send(api.redis, m.Vacated(worker="s1"))
    wait_until(lambda: not api.redis.exists(broker.vacate_key("s1")))
    assert take_task(api, "s0")[0].needs_whole_gpu


def test_a_sweep_says_that_no_host_can_hold_a_run_and_is_paused_if_it_has_no_other(api, model):
    alone, mixed = submit(api, model, "alone", 4), submit(api, model, "among-others", 1, 3, 4)
    join(api, "w0", "w1")
    with api.controller.reading() as fleet:  # The scheduler would first give further workers some seconds to report.
        fleet.set_largest_group(2)
    join(api, "w0")
    assert "Run 1 waits for 4 devices on one host, and the most that a host has in use is 2" in (
        api.views.sweep(alone).paused
    )
    view = api.views.sweep(mixed)
    assert view.paused is None
    assert any("2 runs wait for 3 or 4 devices" in warning for warning in view.warnings)
    join(api, "w2", "w3")
    view = api.views.sweep(mixed)
    assert api.views.sweep(alone).paused is None
    assert not any("devices on one host" in warning for warning in view.warnings)
