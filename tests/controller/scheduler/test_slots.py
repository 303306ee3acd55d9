"""Several workers on one device, one situation at a time. Slot 1 of device 0 on host a is named `a0.1`."""

import pytest

from support.simulation import GIB, LEASE_SECONDS, Simulation
from tunefleet_controller.scheduler.events import Restart, RunsAdded, Stop


def on_workers(sim):
    return {worker: task.run.run for worker, task in sim.tasks.items()}


def submit_measured(sim, gibs, sweep="s", **settings):
    """The runs' peaks are known, as if from earlier chunks."""
    if sweep not in sim.fleet.sweeps:
        sim.submit(sweep, [], chunks=8, **settings)
    runs = sim.new_runs(sweep, [8] * len(gibs), peaks=[int(gib * GIB) for gib in gibs])
    for run in runs:
        run.peak_memory = sim.peaks[run.key]
    sim.apply(RunsAdded(sweep, runs))
    return runs


def a_gpu(slots, devices=1):
    return Simulation().join_host("a", devices, 24 * GIB, slots)


def test_a_run_that_has_not_been_measured_runs_alone_and_lends_its_peak_to_its_sweep():
    sim = a_gpu(slots=3).submit("s", [8] * 4, peaks=[2 * GIB])
    assert list(sim.tasks) == ["a0.0"]
    sim.finish_chunk("a0.0")
    assert sorted(on_workers(sim).values()) == [2, 3, 4]


def test_a_peak_is_not_lent_to_another_base_or_another_sweep():
    sim = a_gpu(slots=3).submit("s", [8] * 2, bases="xy", peaks=[2 * GIB])
    sim.finish_chunk("a0.0")
    assert list(on_workers(sim).values()) == [2]
    sim.submit("t", [8], bases="x", peaks=[2 * GIB])
    assert len(sim.tasks) == 1


def test_the_largest_peak_is_lent():
    sim = a_gpu(slots=2).submit("s", [8] * 2, chunks=1, peaks=[15 * GIB, 2 * GIB])
    while sim.tasks:
        sim.finish_chunk(next(iter(sim.tasks)))
    sim.apply(RunsAdded("s", sim.new_runs("s", [8, 8])))
    assert len(sim.tasks) == 1


@pytest.mark.parametrize(("gib", "together"), [(4, 4), (6, 3), (9, 2), (11.5, 1), (30, 1)])
def test_as_many_runs_share_a_gpu_as_fit_beside_the_contexts_and_a_margin(gib, together):
    submit_measured(sim := a_gpu(slots=4), [gib] * 6)
    assert len(sim.tasks) == together


def test_the_runs_that_a_busy_slot_has_parked_count():
    sim = a_gpu(slots=2)
    submit_measured(sim, [10])
    worker = sim.fleet.workers["a0.0"]
    worker.holdings = worker.holdings.model_copy(update={"parked_memory": 3 * GIB})
    submit_measured(sim, [10])
    assert len(sim.tasks) == 1


def test_runs_spread_over_idle_devices_before_they_share_one():
    submit_measured(sim := a_gpu(slots=3, devices=3), [2] * 4)
    assert [worker[:2] for worker in sim.tasks] == ["a0", "a1", "a2", "a0"]


def test_every_run_fits_on_a_cpus_slots():
    assert len(Simulation().join_host("a", 1, slots=3).submit("s", [8] * 4).tasks) == 3


@pytest.mark.parametrize("memory", [0, 24 * GIB], ids=["CPU", "GPU"])
def test_a_run_that_is_timed_has_its_device_to_itself(memory):
    submit_measured(sim := Simulation().join_host("a", 1, memory, slots=2), [1, 1], purpose="estimate")
    assert len(sim.tasks) == 1


def test_a_group_has_its_devices_to_itself():
    sim = Simulation().join_host("a", 2, slots=2).submit("s", [8] * 3, devices=[2, 1, 1])
    assert on_workers(sim) == {"a0.0": 1, "a1.0": 1}


def test_a_slot_counts_as_its_part_of_a_device():
    sim = Simulation().join_host("a", 1, slots=4).submit("s", [8], chunks=1)
    sim.finish_chunk("a0.0")
    assert sim.fleet.sweeps["s"].seconds_served == 2


def a_large_run_waits_for_slots_to_vacate():
    """Small runs have been on both slots, which still keep their base."""
    sim = a_gpu(slots=2)
    submit_measured(sim, [8] * 4)
    for worker in ["a0.0", "a0.1"] * 2:
        sim.finish_chunk(worker)
    (large,) = submit_measured(sim, [20])
    for worker in ["a0.0", "a0.1"]:
        sim.finish_chunk(worker)
    assert (sim.tasks, len(sim.fleet.vacating)) == ({}, 1)
    return sim, large


@pytest.mark.parametrize("how", ["reports", "is replaced"])
def test_a_large_run_drains_a_gpu_and_starts_once_the_idle_slot_has_vacated(how):
    sim, large = a_large_run_waits_for_slots_to_vacate()
    sim.vacate() if how == "reports" else sim.replace_child(*sim.fleet.vacating)
    assert ([task.run for task in sim.tasks.values()], sim.fleet.vacating) == ([large.key], set())


def test_a_slot_need_not_vacate_for_a_run_that_was_stopped_meanwhile():
    sim, large = a_large_run_waits_for_slots_to_vacate()
    sim.apply(Stop("s", [large.key.run]))
    assert (len(sim.tasks), sim.fleet.vacating) == (2, set())


def test_a_slot_is_still_asked_to_vacate_after_a_restart_and_is_restarted_if_it_never_does():
    sim, _ = a_large_run_waits_for_slots_to_vacate()
    sim.restart()
    (worker,) = sim.fleet.vacating
    assert sim.pass_time(LEASE_SECONDS + 1) == [Restart(sim.fleet.workers[worker].info.session)]


def test_a_slot_keeps_its_memory_if_that_is_not_in_the_way():
    sim = a_gpu(slots=2)
    submit_measured(sim, [2, 2], sweep="small")
    while sim.tasks:
        sim.finish_chunk(next(iter(sim.tasks)))
    submit_measured(sim, [15])
    assert (len(sim.tasks), sim.fleet.vacating) == (1, set())


def test_a_large_run_drains_only_one_gpu():
    sim = a_gpu(slots=2, devices=2)
    submit_measured(sim, [8] * 6)
    for _ in range(6):
        sim.finish_chunk(next(iter(sim.tasks)))
    submit_measured(sim, [20])
    for worker in ["a0.0", "a1.0"]:
        sim.finish_chunk(worker)
    assert len(sim.tasks) == 3


@pytest.mark.parametrize("memory", [0, 24 * GIB], ids=["CPU", "GPU"])
@pytest.mark.parametrize("slot", ["a0.0", "a0.1"], ids=["it came first", "it came second"])
def test_out_of_memory_beside_others_a_run_gets_an_empty_device_and_all_of_its_tries(memory, slot):
    sim = Simulation().join_host("a", 1, memory, slots=2)
    submit_measured(sim, [2, 2])
    run = sim.fleet.run(sim.tasks[slot].run)
    sim.fail(slot, "memory")
    assert (run.failures.since_commit, sim.fleet.workers[slot].failures, run.leased) == ({}, 0, False)
    sim.finish_chunk(*sim.tasks)
    assert sim.tasks == {}
    assert len(sim.vacate()) == 1
    tries = 0
    while run.active:
        assert [task.run for task in sim.tasks.values()] == [run.key]
        sim.fail(*sim.tasks, "memory")
        sim.vacate()
        tries += 1
    assert (tries, run.state) == (3, "failed")
