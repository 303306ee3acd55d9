"""Runs that need more devices than the fleet has."""

import json
from types import SimpleNamespace

import pytest

from support.fleets import write_spec
from tunefleet import FleetError, choice
from tunefleet.operations import room_for_groups
from tunefleet_common.protocol.views import WorkerView


def worker(name, **values):
    device_id = name.partition("-")[0]
    return WorkerView(**{"pid": 1, "sweep": None, "run": None} | values, name=name, device="GPU", device_id=device_id)


def waiting(*sizes):
    runs = [SimpleNamespace(id=number, state="waiting", devices=size) for number, size in enumerate(sizes, 1)]
    return [SimpleNamespace(name="menu", runs=runs)]


def test_a_group_has_room_only_on_the_working_devices_of_one_host():
    slots = [worker(f"a.gpu0-slot{slot}") for slot in range(3)]
    others = [worker("b.gpu0"), worker("b.gpu1", pid=None), worker("b.gpu2", pid=None, set_aside="It is lost.")]
    assert [room_for_groups.largest_group(each) for each in ([], slots, slots + others)] == [0, 1, 2]


def test_the_watch_gives_up_only_once_the_fleet_has_nothing_else_to_train(monkeypatch):
    monkeypatch.setattr(room_for_groups, "_IDLE_SECONDS", -1)
    watch = room_for_groups.RoomWatch()
    watch.look(waiting(2), [])
    watch.look(waiting(2), [worker("a.gpu0"), worker("a.gpu1")])
    watch.look(waiting(2, 1), [worker("a.gpu0", run=3)])
    watch.look(waiting(2, 1), [worker("a.gpu0", pid=None)])
    with pytest.raises(FleetError, match="Run 1 of menu needs 2 devices on one host"):
        watch.look(waiting(2, 1), [worker("a.gpu0")])


def test_run_trains_what_its_own_fleet_can_hold_on_slots_and_then_says_what_it_cannot(new_fleet, spec, tmp_path):
    fleet, spec = new_fleet(), spec | {"devices_per_run": choice(1, 2), "chunks": 1}
    said = fleet.cli("run", write_spec(tmp_path, spec), "--workers", 1, "--slots", 2, expect=1).stderr
    assert "with 2 slots on each device" in said
    assert "needs 2 devices on one host, and the fleet has no more than 1." in said.splitlines()[-1]
    fleet.assert_nothing_left()
    single, pair = json.loads(fleet.cli("status", spec["name"], "--json", "--history").stdout)["runs"]
    assert [(run["state"], run["devices"]) for run in (single, pair)] == [("completed", 1), ("waiting", 2)]
    assert single["chunks"][0]["worker"].endswith((".cpu0-slot0", ".cpu0-slot1"))


def test_on_a_fleet_that_was_up_such_a_run_waits_and_estimate_refuses_it(fleet, spec, tmp_path):
    spec["devices_per_run"] = 3
    result = fleet.cli("estimate", write_spec(tmp_path, spec), expect=1)
    assert "needs 3 devices on one host, and the fleet has no more than 2." in result.stderr
    sweep = fleet.submit(spec)
    heading, row = (line.split() for line in fleet.cli("status", sweep.name).stdout.splitlines()[1:3])
    assert (heading[3:5], row[2:4]) == (["state", "devices"], ["waiting", "3"])
    assert "<td>waiting</td><td>3</td>" in sweep._repr_html_()
    sweep.delete()
