"""The scheduler's choices among several hosts. A worker's name starts with its host's."""

from support.simulation import CHECKPOINT_SECONDS, LEASE_SECONDS, Simulation
from tunefleet_common.protocol.messages import CheckpointFailed, Left


def begun_on_a(runs):
    """Each run has had a chunk on a0, which has gone on with one of them."""
    sim = Simulation().join("a0", memory=16).submit("s", steps=[8] * runs, chunks=8)
    for _ in range(runs):
        sim.finish_chunk("a0")
    sim.start("a0")
    return sim


def wanted(sim):
    return [run.key.run for run in sim.fleet.in_shm.values() if run.saves.checkpoint_wanted]


def test_a_run_moves_through_a_checkpoint_for_each_worker_that_would_idle():
    sim = begun_on_a(4).join("b0").join("b1")
    assert (set(sim.tasks), wanted(sim)) == ({"a0"}, [3, 4])
    sim.run_janitors()
    moved = [sim.tasks[worker] for worker in ("b0", "b1")]
    assert [(task.run.run, task.state.step, task.state.host) for task in moved] == [(3, 1, None), (4, 1, None)]
    assert wanted(sim) == []


def test_runs_stay_on_their_hosts_while_all_workers_are_busy_even_with_checkpoints():
    sim = Simulation().join("a0").join("b0").submit("s", steps=[8] * 4, chunks=8)
    hosts = {}
    for worker in ["a0", "b0"] * 2 + ["a0", "a0", "a0", "b0"] * 4:
        hosts.setdefault(sim.tasks[worker].run.run, set()).add(worker)
        sim.finish_chunk(worker)
        for each in sim.tasks:
            sim.start(each)
        sim.pass_time(CHECKPOINT_SECONDS)
        sim.run_janitors()
    assert hosts == {1: {"a0"}, 2: {"b0"}, 3: {"a0"}, 4: {"b0"}}


def test_a_moving_run_waits_for_a_slow_checkpoint_unless_its_own_host_would_idle():
    sim = begun_on_a(2).join("b0")
    turns = []
    while "a0" in sim.tasks:
        turns.append(sim.tasks["a0"].run.run)
        sim.finish_chunk("a0")
    assert turns == [1] * 7 + [2] * 7


def test_a_run_whose_checkpoint_cannot_be_written_stays():
    sim = begun_on_a(2).join("b0")
    sim.apply(CheckpointFailed(run=sim.fleet.runs["s"][2].key, message="no room"))
    sim.finish_chunk("a0")
    assert sim.tasks["a0"].run.run == 2


def test_a_full_host_hands_its_runs_to_the_others_and_does_not_pause_them():
    sim = Simulation().join("a0").join("b0").submit("s", steps=[8] * 4, chunks=4)
    for worker in ["a0", "b0"] * 2:
        sim.finish_chunk(worker)
    while "b0" in sim.tasks:
        if "a0" in sim.tasks:
            sim.fail("a0", "disk")
        sim.run_janitors()
        sim.finish_chunk("b0")
        sim.run_janitors()
    assert [(run.state, run.failures.retries) for run in sim.fleet.runs["s"].values()] == [("completed", 0)] * 4
    assert list(sim.fleet.sweeps["s"].pauses) == ["a"]


def test_a_run_leaves_a_host_that_cannot_reach_the_store_without_its_snapshot():
    sim = begun_on_a(1).join("b0")
    while "b0" not in sim.tasks:
        assert sim.now < 600
        if "a0" in sim.tasks:
            sim.fail("a0", "disk")
        sim.apply(CheckpointFailed(run=sim.fleet.runs["s"][1].key, message="no answer"))
        sim.pass_time(1)
    assert (sim.now > 100, sim.tasks["b0"].state) == (True, None)


def test_a_run_that_does_not_fit_alone_goes_to_a_larger_gpu_and_stays_off_the_small_ones():
    sim = begun_on_a(1).submit("other", steps=[8], chunks=1).join("b0", memory=80)
    for _ in range(2):
        sim.fail("a0", "memory")
    sim.apply(CheckpointFailed(run=sim.fleet.runs["s"][1].key, message="not at the first try"))
    sim.run_janitors()
    sim.finish_chunk("b0")
    while sim.tasks:
        assert list(sim.tasks) == ["b0"]
        sim.finish_chunk("b0")
        sim.run_janitors()
    assert (sim.fleet.runs["s"][1].state, sim.fleet.runs["s"][1].failures.retries) == ("completed", 2)


def test_it_fails_on_the_largest_gpu_that_is_left():
    sim = begun_on_a(1).join("a1", memory=80)
    while "a0" in sim.tasks:
        sim.fail("a0", "memory")
    sim.apply(Left(worker="a1"))
    while sim.tasks:
        sim.fail("a0", "memory")
    assert sim.fleet.runs["s"][1].state == "failed"


def test_a_silent_hosts_runs_go_on_from_their_checkpoints_and_its_late_reports_change_nothing():
    sim = begun_on_a(2)
    sim.pass_time(CHECKPOINT_SECONDS)
    sim.run_janitors()
    late = sim.finish_chunk("a0")
    sim.join("b0").start("a0")
    sim.pass_time(LEASE_SECONDS + 1, silent={"a0"})
    assert (sim.tasks["b0"].state.step, sim.tasks["b0"].state.host) == (1, None)
    assert sim.apply(late) == []
