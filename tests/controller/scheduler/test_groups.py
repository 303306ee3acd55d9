"""Runs on several devices, one situation at a time. A worker's name starts with its host's."""

import pytest

from support.simulation import GIB, LEASE_SECONDS, Simulation, TimedSimulation
from tunefleet_common.protocol.messages import ChunkDone, ChunkFailed, Heartbeat, Leaving, Left, RunKey, Started
from tunefleet_common.spec.policies import Halving
from tunefleet_controller.scheduler.events import Interrupt, Release, RunsAdded, Stop
from tunefleet_controller.scheduler.options import PASSES_UNTIL_OVERDUE


def on_workers(sim):
    return {worker: task.run.run for worker, task in sim.tasks.items()}


def states(sim, sweep="s"):
    return [run.state for run in sim.fleet.runs[sweep].values()]


def leases_in(commands, kind):
    return {command.lease for command in commands if isinstance(command, kind)}


def finish_all(sim):
    while sim.tasks:
        sim.finish_chunk(next(iter(sim.tasks)))
        sim.run_janitors()


def notice_the_hosts(sim):
    for _ in range(2):
        sim.pass_time(LEASE_SECONDS / 3)


def add_run(sim, devices, sweep="s"):
    sim.apply(RunsAdded(sweep, sim.new_runs(sweep, [8], devices=[devices])))


def a_pair_in_its_second_chunk(workers=2):
    sim = Simulation().join_host("a", workers).submit("s", [8], chunks=8, devices=[2])
    sim.finish_chunk("a0")
    return sim, sim.fleet.runs["s"][1]


# Leases


@pytest.mark.parametrize("purpose", ["train", "evaluate", "estimate"])
def test_each_rank_has_a_lease_of_its_own_and_rank_0_ends_them_all(purpose):
    sim = Simulation().join_host("a", 3).submit("s", [8], chunks=1, devices=[3], purpose=purpose)
    members = [(worker, task.lease) for worker, task in sim.tasks.items()]
    assert len({lease for _, lease in members}) == 3
    assert all([(each.worker, each.lease) for each in task.group] == members for task in sim.tasks.values())
    sim.finish_chunk("a0")
    assert (sim.tasks, sim.fleet.holders, states(sim)) == ({}, {}, ["completed"])
    assert sim.fleet.sweeps["s"].seconds_served == 3 * 8


def test_only_rank_0_can_report_a_result():
    sim, _ = a_pair_in_its_second_chunk()
    assert sim.apply(ChunkDone(lease=sim.tasks["a1"].lease, model="its model")) == []


@pytest.mark.parametrize(
    ("first", "name", "second"),
    [
        ({}, "b0", {}),
        ({}, "a1", {"network": "another container"}),
        ({"network": ""}, "a1", {"network": ""}),
        ({"device": "CPU (2 threads)"}, "a1", {"device": "NVIDIA H100"}),
        ({"device_id": "one"}, "a1", {"device_id": "one"}),
    ],
    ids=["two hosts", "two networks", "an earlier release", "a CPU and a GPU", "two slots"],
)
def test_workers_that_cannot_form_a_group_take_only_single_runs(first, name, second):
    sim = Simulation().join("a0", **first).join(name, **second).submit("s", [8, 8], devices=[2, 1])
    finish_all(sim)
    assert states(sim) == ["waiting", "completed"]


def test_a_restart_sends_again_only_the_ranks_that_have_not_started():
    sim, _ = a_pair_in_its_second_chunk()
    sim.apply(Started(lease=sim.tasks["a0"].lease))
    unstarted = sim.tasks["a1"]
    assert sim.restart() == [unstarted]


@pytest.mark.parametrize("rank", ["a0", "a1"])
def test_a_task_that_is_given_back_is_no_failure_and_waits_for_the_ranks_heartbeats(rank):
    sim, run = a_pair_in_its_second_chunk()
    sim.apply(ChunkDone(lease=sim.tasks[rank].lease))
    assert (sim.tasks, run.failures.retries) == ({}, 0)
    assert [worker.holdings for worker in sim.fleet.workers.values()] == [sim.holdings["a0"], sim.holdings["a1"]]
    sim.replace_child("a1")
    sim.pass_time(1)
    assert on_workers(sim) == {"a0": 1, "a1": 1}


# Faults

FAULTS = {
    "reports": lambda sim: sim.apply(ChunkFailed(lease=sim.tasks["a1"].lease, cause="device", message="it broke")),
    "dies": lambda sim: sim.replace_child("a1"),
    "loses its task": lambda sim: sim.pass_time(LEASE_SECONDS + 1, idle={"a1"}),
    "goes silent": lambda sim: sim.pass_time(LEASE_SECONDS + 1, silent={"a1"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_lost_rank_ends_all_leases_and_counts_once_and_only_against_its_own_worker(fault):
    sim, run = a_pair_in_its_second_chunk()
    sim.start("a0")
    FAULTS[fault](sim)
    workers = sim.fleet.workers
    assert (sim.fleet.holders, run.failures.retries, sum(run.failures.since_commit.values())) == ({}, 1, 1)
    assert [id for id, worker in workers.items() if worker.failures] == ([] if fault == "goes silent" else ["a1"])
    assert not any(worker.holdings.group or worker.holdings.live for worker in workers.values())


def test_a_rank_that_had_not_started_blames_nobody():
    sim, run = a_pair_in_its_second_chunk()
    sim.apply(Started(lease=sim.tasks["a0"].lease))
    sim.replace_child("a1")
    assert (sim.tasks, run.failures.retries) == ({}, 0)
    assert not any(worker.failures for worker in sim.fleet.workers.values())


def test_the_ranks_of_a_broken_group_get_no_task_while_their_processes_end():
    sim, _ = a_pair_in_its_second_chunk()
    sim.start("a0")
    worker, lease = sim.fleet.workers["a0"], sim.tasks["a0"].lease
    sim.replace_child("a1")
    assert sim.apply(Heartbeat(worker=worker.info, pid=worker.pid, lease=lease)) == []
    sim.replace_child("a0")
    assert on_workers(sim) == {"a0": 1, "a1": 1}


def test_a_lost_host_is_one_failure_and_the_run_goes_on_elsewhere():
    sim, run = a_pair_in_its_second_chunk()
    sim.join_host("b", 2).start("a0")
    sim.pass_time(LEASE_SECONDS + 1, silent={"a0", "a1"})
    assert (on_workers(sim), run.failures.retries) == ({"b0": 1, "b1": 1}, 1)


def test_a_stop_interrupts_all_ranks_and_a_group_then_writes_the_model():
    sim, run = a_pair_in_its_second_chunk()
    assert leases_in(sim.apply(Stop("s")), Interrupt) == {task.lease for task in sim.tasks.values()}
    sim.finish_chunk("a0")
    assert [(task.only_model, len(task.group)) for task in sim.tasks.values()] == [(True, 2)] * 2
    sim.finish_chunk("a0")
    assert run.model


def test_a_stopped_group_gathers_workers_for_its_model_ahead_of_other_runs():
    sim, run = a_pair_in_its_second_chunk()
    sim.submit("other", [8] * 8).finish_chunk("a0")
    sim.apply(Stop("s"))
    sim.finish_chunk("a0")
    assert list(sim.tasks) == ["a1"]
    sim.finish_chunk("a1")
    assert [task.run for task in sim.tasks.values()] == [run.key] * 2


@pytest.mark.parametrize("has_started", [True, False])
def test_a_leaving_rank_interrupts_its_group_and_is_released_only_with_it(has_started):
    sim, run = a_pair_in_its_second_chunk()
    for worker in ["a0", "a1"] if has_started else ["a0"]:
        sim.apply(Started(lease=sim.tasks[worker].lease))
    commands = sim.apply(Leaving(worker=sim.fleet.workers["a1"].info))
    assert (len(leases_in(commands, Interrupt)), leases_in(commands, Release)) == (2, set())
    sim.finish_chunk("a0")
    assert (sim.tasks, run.step, run.failures.retries) == ({}, 2, 0)


def test_a_group_avoids_a_worker_that_keeps_breaking_it():
    sim, run = a_pair_in_its_second_chunk(workers=3)
    while run.active:
        sim.fail("a0", "device") if "a0" in sim.tasks else sim.finish_chunk("a1")
        sim.pass_time(1)
    assert run.state == "completed"
    assert [id for id, worker in sim.fleet.workers.items() if worker.failures] == ["a0"]


def test_a_group_that_is_out_of_memory_moves_only_to_enough_larger_gpus():
    sim = Simulation().join_host("a", 2, 16 * GIB).submit("s", [8], devices=[2])
    sim.join_host("b", 1, 80 * GIB).join_host("c", 2, 40 * GIB)
    used = []
    while sim.tasks:
        used.append(min(sim.tasks))
        sim.fail(used[-1], "memory")
        sim.pass_time(1)
    assert (set(used), used[-3:], states(sim)) == ({"a0", "c0"}, ["c0"] * 3, ["failed"])


def test_a_full_disk_on_any_rank_pauses_the_sweep_on_that_host():
    sim, run = a_pair_in_its_second_chunk()
    sim.fail("a1", "disk")
    sim.pass_time(0.5)
    assert sim.tasks == {}
    sim.pass_time(1)
    assert (len(sim.tasks), run.failures.retries) == (2, 0)


# Membership


def test_a_group_keeps_its_ranks_through_its_runs_and_single_runs_between():
    sim = Simulation().join_host("a", 3).submit("s", [8] * 5, devices=[2, 1])
    finish_all(sim)
    assert states(sim) == ["completed"] * 5
    assert (sim.groups_formed, sim.group_rebuilds) == (1, 0)


def test_a_tie_goes_to_the_run_that_all_ranks_hold_live():
    sim, order = Simulation(live=1).join_host("a", 2).submit("s", [8] * 3, chunks=2, devices=[2]), []
    while sim.tasks:
        order.append(sim.tasks["a0"].run.run)
        sim.finish_chunk("a0")
    assert order == [1, 2, 3, 3, 1, 2]


def test_a_rank_whose_partner_has_a_new_process_evicts_the_groups_runs():
    sim = Simulation().join_host("a", 2).submit("s", [8], devices=[2]).submit("t", [8], chunks=2)
    sim.finish_chunk("a0")
    (busy,) = sim.tasks
    sim.replace_child("a1" if busy == "a0" else "a0")
    sim.finish_chunk(busy)
    assert sim.tasks[busy].evict == [RunKey("s", 1)]


def test_a_new_group_takes_the_workers_that_are_in_no_group():
    sim = Simulation().join_host("a", 2).submit("s", [8], devices=[2], prune=Halving(at=[0.25]), trials_left=1)
    sim.finish_chunk("a0")  # The run stays parked, at its rung.
    sim.join("a2").join("a3").join("a4").submit("t", [8], devices=[3])
    assert sorted(sim.tasks) == ["a2", "a3", "a4"]


# Taking turns


def test_workers_are_kept_for_a_group_that_is_behind_and_only_as_many_as_it_needs():
    sim = Simulation().join_host("a", 3).submit("s", [8] * 6)
    while min(run.latest_step for run in sim.fleet.runs["s"].values()) == 0:
        sim.finish_chunk(next(iter(sim.tasks)))
    add_run(sim, devices=2)
    sim.finish_chunk("a0")
    assert sorted(sim.tasks) == ["a1", "a2"]
    sim.finish_chunk("a2")
    assert sim.ranks("a0") == ["a0", "a2"]
    sim.finish_chunk("a1")
    assert len(sim.tasks) == 3


def test_a_group_that_is_ahead_does_not_take_the_turns_of_a_single_run_that_is_behind():
    sim, _ = a_pair_in_its_second_chunk()
    for _ in range(3):
        sim.finish_chunk("a0")
    add_run(sim, devices=1)
    order = []
    for _ in range(6):
        order.append(next(iter(on_workers(sim).values())))
        sim.finish_chunk(next(iter(sim.tasks)))
    assert order == [1, 2, 2, 2, 2, 2]


def test_two_groups_that_each_need_most_of_a_host_do_not_deadlock():
    sim = Simulation().join_host("a", 4).submit("singles", [8] * 4)
    sim.submit("s", [8], devices=[3]).submit("t", [8], devices=[3])
    finish_all(sim)
    assert {sim.fleet.sweep_state(sweep) for sweep in ("singles", "s", "t")} == {"finished"}


def test_reserved_workers_go_back_to_work_when_the_group_is_stopped_or_cannot_form():
    for end in (Stop("s"), Left(worker="a2")):
        sim = Simulation().join_host("a", 3).submit("singles", [8] * 6).submit("s", [8], devices=[3])
        sim.finish_chunk("a0")
        assert "a0" not in sim.tasks
        sim.apply(end)
        assert "a0" in sim.tasks


def test_fair_share_counts_devices():
    sim = Simulation().join_host("a", 4).submit("pairs", [8] * 8, devices=[4])
    sim.submit("singles", [8] * 8)
    for worker in range(4, 8):
        sim.join(f"a{worker}")
    assert [task.run.sweep for task in sim.tasks.values()] == ["pairs"] * 4 + ["singles"] * 4


def test_sweeps_that_cannot_run_side_by_side_get_equal_device_time():
    sim = TimedSimulation(seed=0).join_host("a", 4)
    sim.submit("groups", [400] * 4, chunks=40, devices=[4]).submit("singles", [400] * 16, chunks=40)
    for _ in range(300):
        sim.finish_next_chunk()
    assert sim.busy_seconds["groups"] == pytest.approx(sim.busy_seconds["singles"], rel=0.1)


def test_a_group_lets_a_less_served_sweep_go_first_only_so_often():
    sim = Simulation().join_host("a", 2).submit("singles", [8] * 200, chunks=1).submit("s", [8], devices=[2])
    sim.fleet.sweeps["s"].seconds_served = 1e9
    chunks = 0
    while not sim.fleet.runs["s"][1].leased:
        sim.finish_chunk(next(iter(sim.tasks)))
        chunks += 1
    assert chunks == PASSES_UNTIL_OVERDUE + 2


# Hosts


def test_a_group_moves_to_an_idle_host_only_if_that_has_enough_devices():
    sim = Simulation().join_host("a", 2).submit("s", [8] * 2, devices=[2])
    for _ in range(2):
        sim.finish_chunk("a0")
    sim.join("b0").run_janitors()
    assert not any(run.saves.checkpoint for run in sim.fleet.runs["s"].values())
    sim.join("b1").run_janitors()
    assert (sim.ranks("b0"), sim.tasks["b0"].state.step) == (["b0", "b1"], 2)


def test_a_group_moves_to_the_only_host_that_is_large_enough_however_busy_that_is():
    sim, run = a_pair_in_its_second_chunk()
    sim.submit("other", [80] * 8, chunks=80).join_host("b", 2)
    sim.apply(Left(worker="a1"))
    sim.pass_time(1)
    sim.run_janitors()
    for _ in range(40):
        sim.finish_chunk(next(iter(sim.tasks)))
    assert (run.step > 1, run.saves.snapshot.host) == (True, "b")


def test_a_run_that_is_moving_away_does_not_take_a_worker_from_a_group_that_is_behind():
    sim = Simulation().join_host("a", 2).submit("s", [8] * 3)
    for worker in ("a0", "a1", "a0"):
        sim.finish_chunk(worker)
    add_run(sim.join("b0"), devices=2)
    assert sum(run.saves.is_moving for run in sim.fleet.runs["s"].values()) == 1
    sim.apply(Stop("s", [sim.tasks["a0"].run.run]))
    for _ in range(2):  # The stopped run ends its chunk, and then writes its model.
        sim.finish_chunk("a0")
    assert list(sim.tasks) == ["a1"]


def test_runs_that_no_host_can_hold_take_no_room_from_the_others_and_start_when_a_host_can():
    sim = Simulation().join_host("a", 2).submit("s", [8] * 5, devices=[4, 4, 4, 1, 2], concurrent=2)
    notice_the_hosts(sim)
    finish_all(sim)
    assert (states(sim), sim.fleet.sweep_state("s")) == (["waiting"] * 3 + ["completed"] * 2, "waiting")
    sim.join_host("b", 4)
    assert len(sim.fleet.admitted["s"]) == 2
    finish_all(sim)
    assert states(sim) == ["completed"] * 5


def test_a_rung_does_not_wait_for_a_run_that_no_host_can_hold():
    sim = Simulation(loss=lambda run, step: run).join_host("a", 2)
    sim.submit("s", [8] * 3, devices=[1, 1, 4], prune=Halving(at=[0.25], keep=0.5))
    finish_all(sim)
    notice_the_hosts(sim)
    finish_all(sim)
    assert states(sim) == ["completed", "pruned", "waiting"]
    finish_all(sim.join_host("b", 4))
    assert states(sim) == ["completed", "pruned", "pruned"]


def test_a_search_stops_drawing_while_no_host_can_hold_any_of_its_runs():
    sim = Simulation().join("a0").submit("s", [], concurrent=3, trials_left=100)
    notice_the_hosts(sim)
    while sim.sample(devices=[2]):
        pass
    assert len(states(sim)) == 3


def test_workers_that_start_restart_or_leave_one_by_one_make_no_run_count_as_too_large():
    sim = Simulation().submit("s", [8], devices=[2]).join("a0")
    sim.pass_time(1)
    assert not sim.fleet.oversized["s"]
    info = sim.join("a1").fleet.workers["a1"].info
    sim.apply(Heartbeat(worker=info, pid=None))
    notice_the_hosts(sim)
    assert not sim.fleet.oversized["s"]
    for worker in ("a0", "a1"):
        sim.apply(Left(worker=worker))
        sim.pass_time(1)
    notice_the_hosts(sim)
    assert not sim.fleet.oversized["s"]


# Keeping the devices busy

BACKLOGS = {
    "one sweep": [([1, 2, 4], 24)],
    "one small sweep": [([1, 2, 4], 12)],
    "a sweep for each size": [([1], 16), ([2], 8), ([4], 8)],
    "two sweeps for each size": [([1], 12), ([2], 8), ([4], 4)] * 2,
    "three mixed sweeps": [([1, 2, 4], 12)] * 3,
}
"""For each sweep, its runs' sizes and their number."""


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("backlog", BACKLOGS)
def test_8_gpus_with_a_backlog_of_runs_on_1_2_and_4_are_over_90_percent_busy(backlog, seed):
    sim = TimedSimulation(seed).join_host("a", 8, 80 * GIB)
    for number, (devices, runs) in enumerate(BACKLOGS[backlog]):
        sim.submit(f"s{number}", [80] * runs, chunks=8, devices=devices)
    assert sim.busy_share() > 0.9
    assert sim.groups_formed < sim.group_chunks / 2
