"""The scheduler's choices, one situation at a time."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.simulation import CHECKPOINT_SECONDS, LEASE_SECONDS, Simulation
from tunefleet_common.protocol.messages import ChunkDone, Heartbeat, Leaving, Platform, Progress, SnapshotLost
from tunefleet_common.spec import chunking
from tunefleet_controller.scheduler.events import Dispatch, Interrupt, Restart, Stop
from tunefleet_controller.scheduler.failures import MAX_FAILURES_WITHOUT_PROGRESS


@given(total=st.integers(1, 5000), chunks=st.integers(1, 64))
def test_chunk_k_of_n_ends_at_the_ceiling_of_its_share(total, chunks):
    ends, count = [0], min(total, chunks)
    while ends[-1] < total:
        ends.append(chunking.chunk_end(ends[-1], total, chunks))
    assert ends[1:] == [math.ceil(k * total / count) for k in range(1, count + 1)]
    assert [chunking.chunks_done(end, total, chunks) for end in ends] == list(range(count + 1))
    assert chunking.chunk_end(ends[-1] - 1, total, chunks) == total


def order(sim, worker="a0"):
    """Lets one worker do all the work, and returns the runs in the order in which it got them."""
    runs = []
    while worker in sim.tasks:
        runs.append(sim.tasks[worker].run)
        sim.finish_chunk(worker)
    return runs


def test_runs_take_turns():
    sim = Simulation().join("a0").submit("s", steps=[8, 8, 8], chunks=2)
    assert [key.run for key in order(sim)] == [1, 2, 3, 1, 2, 3]
    assert sim.fleet.sweep_state("s") == "finished"


def test_progress_is_a_share_of_chunks_so_short_runs_do_not_finish_first():
    sim = Simulation().join("a0").submit("s", steps=[2, 400], chunks=4)
    assert [key.run for key in order(sim)] == [1, 2, 2, 1, 2, 2]


def test_a_tie_goes_to_the_run_that_the_worker_holds_live():
    sim = Simulation(live=1).join("a0").submit("s", steps=[8, 8, 8], chunks=2)
    assert [key.run for key in order(sim)] == [1, 2, 3, 3, 1, 2]


def test_a_tie_then_goes_to_the_loaded_base():
    sim = Simulation(live=0).join("a0").submit("s", steps=[8] * 4, chunks=1, bases="xyxy")
    assert [key.run for key in order(sim)] == [1, 3, 2, 4]


def test_only_so_many_runs_are_in_progress():
    sim = Simulation().join("a0").submit("s", steps=[8] * 3, chunks=2, concurrent=2)
    assert [key.run for key in order(sim)] == [1, 2, 1, 3, 2, 3]


def test_sweeps_share_a_worker_by_time():
    sim = Simulation().join("a0").submit("long", steps=[400], chunks=4).submit("short", steps=[400] * 5, chunks=40)
    assert [key.sweep for key in order(sim)][:12] == ["long", *["short"] * 10, "long"]


def test_sweeps_share_the_workers_evenly():
    sim = Simulation().submit("big", steps=[8] * 20).submit("small", steps=[8] * 2)
    sim.join("a0").join("a1").join("a2").join("a3")
    assert sorted(task.run.sweep for task in sim.tasks.values()) == ["big", "big", "small", "small"]


def test_a_report_under_a_stale_lease_changes_nothing():
    sim = Simulation().join("a0").submit("s", steps=[8])
    stale = sim.tasks["a0"].lease
    sim.start("a0")
    sim.replace_child("a0")
    before = sim.records()
    assert sim.apply(ChunkDone(lease=stale, model="elsewhere")) == []
    assert sim.records() == before


def test_a_run_that_keeps_killing_its_worker_fails_alone_and_can_be_submitted_again():
    sim = Simulation().join("a0").submit("s", steps=[8, 8], chunks=1)
    for _ in range(8):
        sim.start("a0")
        sim.replace_child("a0")
    order(sim)
    first, second = sim.fleet.runs["s"].values()
    assert (first.state, first.failures.retries, second.state) == ("failed", 7, "completed")
    assert "training process died" in first.failures.error
    sim.resubmit("s")
    order(sim)
    assert (first.state, first.failures.error) == ("completed", None)


@pytest.mark.parametrize(
    ("cause", "retries"), [("exception", 0), ("input", 0), ("stall", 1), ("memory", 2), ("device", 3), ("state", 3)]
)
def test_each_kind_of_failure_has_its_number_of_retries(cause, retries):
    sim = Simulation().join("a0").submit("s", steps=[8])
    while sim.tasks:
        sim.fail("a0", cause)
    run = sim.fleet.runs["s"][1]
    assert (run.state, run.failures.retries, run.failures.needs_whole_gpu) == ("failed", retries, cause == "memory")


def test_failures_between_chunks_that_succeed_do_not_add_up():
    sim = Simulation().join("a0").submit("s", steps=[40], chunks=40)
    while sim.tasks:
        sim.fail("a0", "device")
        sim.finish_chunk("a0")
    assert (sim.fleet.runs["s"][1].state, sim.fleet.runs["s"][1].failures.retries) == ("completed", 40)


def test_a_run_that_always_loses_its_state_fails_in_the_end():
    sim = Simulation().join("a0").submit("s", steps=[8])
    while sim.tasks:
        sim.finish_chunk("a0")
        sim.fail("a0", "state")
    assert sim.fleet.runs["s"][1].failures.error.startswith(f"Gave up after {MAX_FAILURES_WITHOUT_PROGRESS} tries")


def test_a_full_disk_pauses_its_sweep_for_longer_and_longer_and_spends_no_retries():
    sim, pauses = Simulation().join("a0").submit("s", steps=[8, 8]), []
    for _ in range(8):
        sim.fail("a0", "disk")
        began = sim.now
        while not sim.tasks:
            sim.pass_time(1)
        pauses.append(sim.now - began)
    assert (pauses, sim.fleet.sweeps["s"].pauses["a"].reason) == ([1, 2, 4, 8, 16, 32, 60, 60], "it broke")
    order(sim)
    assert [(run.state, run.failures.retries) for run in sim.fleet.runs["s"].values()] == [("completed", 0)] * 2
    assert sim.fleet.sweeps["s"].pauses == {}


def test_a_worker_that_is_silent_or_takes_no_task_is_restarted():
    sim = Simulation().join("a0").submit("s", steps=[8])
    restart = Restart(sim.fleet.workers["a0"].info.session)
    assert [restart in sim.pass_time(LEASE_SECONDS + 1) for _ in range(2)] == [False, True]
    assert restart in sim.pass_time(LEASE_SECONDS + 1, silent={"a0"})


def cut_off_with_a_run_waiting():
    """Host b has gone silent, and a run waits on host a. Returns the heartbeat of b's old process too."""
    sim = Simulation().join("a0").join("b0").submit("s", steps=[8, 8])
    heartbeat = Heartbeat(worker=sim.fleet.workers["b0"].info, pid=sim.fleet.workers["b0"].pid)
    assert Restart(heartbeat.worker.session) in sim.pass_time(LEASE_SECONDS + 1, silent={"b0"})
    for _ in range(2):
        sim.finish_chunk("a0")
    sim.start("a0")
    return sim, heartbeat


def test_a_worker_that_is_back_before_its_restart_gets_no_task_that_the_restart_would_kill():
    sim, heartbeat = cut_off_with_a_run_waiting()
    sim.apply(heartbeat)
    sim.run_janitors()
    assert list(sim.tasks) == ["a0"]
    sim.apply(heartbeat.model_copy(update={"pid": heartbeat.pid + 1000}))
    sim.run_janitors()
    assert sim.tasks["b0"].state.step == 2


def test_a_worker_whose_restart_was_lost_gets_tasks_a_lease_time_after_it_is_back():
    sim, heartbeat = cut_off_with_a_run_waiting()
    has_task = []
    for seconds in (10 * LEASE_SECONDS, LEASE_SECONDS - 1, 1):
        sim.pass_time(seconds)
        sim.apply(heartbeat)
        sim.run_janitors()
        has_task.append("b0" in sim.tasks)
    assert has_task == [False, False, True]


def test_a_lease_ends_when_its_worker_is_no_longer_busy_with_it():
    sim = Simulation().join("a0").submit("s", steps=[8])
    lease = sim.tasks["a0"].lease
    sim.start("a0")
    sim.pass_time(10 * LEASE_SECONDS)
    assert sim.tasks["a0"].lease == lease
    sim.pass_time(LEASE_SECONDS + 1, idle={"a0"})
    assert sim.tasks["a0"].lease != lease


def test_a_task_that_never_starts_is_sent_again_without_blame():
    sim = Simulation().join("a0").submit("s", steps=[8])
    lost = sim.tasks["a0"].lease
    sim.pass_time(LEASE_SECONDS + 1)
    assert sim.tasks["a0"].lease != lost
    assert sim.fleet.runs["s"][1].failures.retries == 0


def test_an_unreadable_state_sends_the_run_back_to_its_checkpoint_and_then_its_start():
    sim = Simulation().join("a0").submit("s", steps=[8], chunks=4)
    sim.finish_chunk("a0")
    sim.start("a0")
    sim.pass_time(CHECKPOINT_SECONDS)
    sim.run_janitors()
    sim.finish_chunk("a0")
    steps = [sim.tasks["a0"].state.step]
    sim.fail("a0", "state")
    steps.append(sim.tasks["a0"].state.step)
    sim.fail("a0", "state")
    assert (steps, sim.tasks["a0"].state) == ([4, 2], None)


def test_a_run_stays_on_the_host_of_its_snapshot_until_that_host_is_silent():
    sim = Simulation().join("a0").submit("s", steps=[8, 8], chunks=4)
    sim.finish_chunk("a0")
    sim.start("a0")
    sim.join("b0")
    assert "b0" not in sim.tasks  # No checkpoint is written.
    sim.pass_time(LEASE_SECONDS + 1, silent={"a0"})
    assert sim.tasks["b0"].run.run == 2  # It has no snapshot to lose.
    sim.apply(Stop("s", [2]))
    sim.fail("b0", "exception")
    assert (sim.tasks["b0"].run.run, sim.tasks["b0"].state) == (1, None)


def test_a_leaving_worker_is_interrupted_and_gets_nothing_more():
    sim = Simulation().join("a0").submit("s", steps=[8])
    lease = sim.tasks["a0"].lease
    sim.start("a0")
    assert sim.apply(Leaving(worker=sim.fleet.workers["a0"].info)) == [Interrupt(lease)]
    sim.finish_chunk("a0")
    assert sim.tasks == {}


def test_a_restart_sends_unstarted_tasks_again_and_forgives_the_time_away():
    sim = Simulation().join("a0").join("a1").submit("s", steps=[8, 8])
    sim.start("a0")
    sim.now += 10 * LEASE_SECONDS
    assert [(type(command), command.worker) for command in sim.restart()] == [(Dispatch, "a1")]
    leases = set(sim.fleet.holders)
    sim.pass_time(1, silent={"a0", "a1"})
    assert set(sim.fleet.holders) == leases


def test_a_completed_run_whose_last_snapshot_is_lost_keeps_its_model_and_no_earlier_checkpoint():
    sim = Simulation().join("a0").submit("s", steps=[8], chunks=2)
    sim.finish_chunk("a0", spill=True)
    sim.finish_chunk("a0")
    run = sim.fleet.runs["s"][1]
    assert len(sim.store_files) == 1
    sim.apply(SnapshotLost(run=run.key, id=run.saves.snapshot.id))
    assert (run.state, run.step, bool(run.model), sim.store_files) == ("completed", 8, True, set())


def test_a_run_records_its_torch_and_its_device_and_warns_when_either_changes():
    sim = Simulation().join("a0").submit("s", steps=[8])
    platforms = [
        Platform(torch=torch, device=device) for torch, device in (("2.11", "A"), ("2.11", "B"), ("2.14", "B"))
    ]
    for platform, warnings in zip([platforms[0], *platforms], [0, 0, 1, 2], strict=True):
        step = sim.fleet.runs["s"][1].step
        sim.apply(Progress(lease=sim.tasks["a0"].lease, step=step, total_steps=8, platform=platform))
        sim.finish_chunk("a0")
        assert len(sim.fleet.sweeps["s"].warnings) == warnings
    assert sim.fleet.runs["s"][1].progress.platforms == platforms
    assert "began with torch 2.11 on A goes on with torch 2.14 on B" in sim.fleet.sweeps["s"].warnings[-1]
