"""A higher priority takes over at the next step, and the lower ones still move."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import GIB, Simulation
from tunefleet_common.protocol import messages as m
from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import PRIORITIES
from tunefleet_controller.scheduler import priorities
from tunefleet_controller.scheduler.events import Interrupt, Prioritized, Tick

ENDLESS = 10**6


class Clocked(Simulation):
    """Each task builds its run for some ticks, then takes a step in each tick, and ends there if it is interrupted."""

    def __init__(self, tick=1, build_ticks=0):
        super().__init__()
        self._tick, self._build_ticks, self._ticks = tick, build_ticks, Counter()
        self.device_ticks = Counter()

    def apply(self, event):
        """Skips the stored copy of the records, which would take most of the time."""
        commands = self.scheduler.apply(event, self.now)
        for command in commands:
            self._obey(command, resent=False, is_broken=False)
        return commands

    def run_for(self, ticks):
        for _ in range(ticks):
            while self.vacate():
                pass
            tasks = list(self.tasks.values())
            self.device_ticks.update(task.run.sweep for task in tasks)
            for task in tasks:
                self.apply(m.Started(lease=task.lease))
            self.now += self._tick
            for worker in self.fleet.workers.values():
                worker.heard_at = self.now
                for lease in worker.leases:
                    lease.confirmed_at = self.now
            for task in [task for task in tasks if not task.group or task.group[0].lease == task.lease]:
                self._advance(task)
            self.apply(Tick())
            self.run_janitors()
        return self

    def _advance(self, task):
        self._ticks[task.lease] += 1
        steps, is_interrupted = self._ticks[task.lease] - self._build_ticks, self.lease(task.worker).interrupted
        start, total = task.state.step if task.state else 0, self.total_steps[task.run]
        end = chunking.chunk_end(start, total, self.fleet.sweeps[task.run.sweep].chunks)
        if steps == 0 and is_interrupted:
            self.apply(m.ChunkDone(lease=task.lease, holdings_by_rank=[m.Holdings() for _ in task.group]))
        elif steps > 0 and (is_interrupted or start + steps == end):
            self.finish_chunk(task.worker, at_most=steps, step_seconds=0)
        elif steps > 0:
            self.apply(m.Progress(lease=task.lease, step=start + steps, total_steps=total, rows=[]))

    def lease(self, worker):
        return self.fleet.workers[worker].lease

    def training(self):
        return Counter(task.run.sweep for task in self.tasks.values())

    def steps_of(self, sweep):
        return sum(run.progress.reported_step for run in self.fleet.runs[sweep].values())


def busy(devices=4, slots=1, **settings):
    sim = Clocked().join_host("a", devices, 24 * GIB, slots)
    return sim.submit("long", [ENDLESS] * 8, peaks=[GIB], **settings).run_for(2)


def test_an_urgent_sweep_takes_only_as_many_devices_as_it_can_use_and_at_the_next_step():
    sim = busy().submit("urgent", [20] * 3, chunks=1, priority="high")
    assert sum(worker.lease.interrupted for worker in sim.fleet.workers.values()) == 3
    assert sim.run_for(1).training() == {"urgent": 3, "long": 1}
    assert sim.run_for(20).training() == {"long": 4}
    assert sim.fleet.sweep_state("urgent") == "finished"
    assert not any(run.failures.retries for run in sim.fleet.runs["long"].values())


@pytest.mark.parametrize("priority", ["low", "normal"])
def test_no_sweep_interrupts_one_of_the_same_or_a_higher_priority(priority):
    sim = busy().submit("other", [20] * 3, priority=priority).run_for(30)
    assert sim.training() == {"long": 4}
    assert [each.name for each in priorities.ahead_of(sim.fleet, sim.fleet.sweeps["other"])] == ["long"]
    assert priorities.ahead_of(sim.fleet, sim.fleet.sweeps["long"]) == []


@pytest.mark.parametrize(("sweep", "priority"), [("other", "high"), ("long", "low")])
def test_a_changed_priority_counts_at_the_next_step(sweep, priority):
    sim = busy().submit("other", [ENDLESS] * 4).run_for(2)
    assert sum(isinstance(each, Interrupt) for each in sim.apply(Prioritized(sweep, priority))) == 4
    assert sim.run_for(1).training() == {"other": 4}


def test_the_lowest_priority_gives_way_first():
    sim = Clocked().join_host("a", 2).submit("normal", [ENDLESS]).submit("low", [ENDLESS], priority="low").run_for(2)
    assert sim.submit("urgent", [20], priority="high").run_for(1).training() == {"normal": 1, "urgent": 1}


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("lower_devices", [1, 2, 4])
def test_an_urgent_group_gathers_its_devices_within_a_step(lower_devices, slots):
    sim = busy(slots=slots, devices=4).submit("also long", [ENDLESS] * 4, devices=[lower_devices]).run_for(2)
    sim.submit("urgent", [20], chunks=1, devices=[3], priority="high")
    assert sim.run_for(2).training()["urgent"] == 3


def test_no_task_is_interrupted_on_a_host_that_the_urgent_run_cannot_use():
    sim = Clocked().join_host("a", 2).join_host("b", 1).submit("long", [ENDLESS] * 3).run_for(2)
    sim.submit("urgent", [20] * 2, devices=[2], priority="high")
    assert {id for id, worker in sim.fleet.workers.items() if worker.lease.interrupted} == {"a0", "a1"}


@pytest.mark.parametrize(
    ("workers", "chunk_ticks", "build_ticks", "devices"),
    [(1, 2, 0, 1), (1, 100, 0, 1), (1, 10, 20, 1), (3, 10, 1, 1), (2, 10, 1, 2)],
    ids=["short chunks", "long chunks", "a build longer than a turn", "three devices", "groups"],
)
def test_a_lower_priority_gets_a_tenth_of_the_time_however_many_sweeps_it_has(
    workers, chunk_ticks, build_ticks, devices
):
    sim = Clocked(tick=5, build_ticks=build_ticks).join_host("a", workers)
    sim.submit("urgent", [ENDLESS] * 3, chunks=ENDLESS // chunk_ticks, priority="high")
    for name in ("one", "two"):
        sim.submit(name, [ENDLESS], chunks=1, devices=[devices])
    sim.run_for(900 // workers)
    assert 0.85 < sim.device_ticks["urgent"] / sim.device_ticks.total() < 0.93
    assert sim.steps_of("one") and sim.steps_of("two")


def test_an_urgent_group_goes_to_the_host_that_it_can_have_whole():
    sim = Clocked().join_host("a", 2).submit("first", [ENDLESS], priority="high").join_host("b", 2)
    sim.submit("long", [ENDLESS] * 3).run_for(2).submit("urgent", [20], chunks=1, devices=[2], priority="high")
    assert {id for id, worker in sim.fleet.workers.items() if worker.lease.interrupted} == {"b0", "b1"}
    assert sim.run_for(1).training() == {"first": 1, "long": 1, "urgent": 2}


def test_a_device_that_urgent_groups_leave_over_trains_a_lower_priority_until_a_group_needs_it():
    sim = (
        Clocked().join_host("a", 4).submit("urgent", [ENDLESS] * 2, chunks=ENDLESS // 10, devices=[3], priority="high")
    )
    assert sim.submit("long", [ENDLESS] * 2).run_for(50).device_ticks == {"urgent": 150, "long": 50}
    sim.submit("whole", [5], chunks=1, devices=[4], priority="high").run_for(40)
    assert sim.fleet.sweep_state("whole") == "finished"


@pytest.mark.parametrize("paused", ["normal", "high"])
def test_a_paused_sweep_takes_nobodys_share_and_delays_no_takeover(paused):
    sim = Clocked(tick=5).join("a0").submit("paused", [8], priority=paused)
    sim.fail("a0", "disk")
    sim.fleet.sweeps["paused"].pauses["a"].until = float("inf")
    sim.submit("low", [ENDLESS], priority="low").run_for(2)
    assert sim.submit("urgent", [ENDLESS], chunks=ENDLESS // 2, priority="high").run_for(1).training() == {"urgent": 1}
    assert sim.run_for(400).device_ticks["low"] == pytest.approx(40, abs=12)


def test_all_three_priorities_move():
    sim = Clocked(tick=20).join("a0")
    for priority in PRIORITIES:
        sim.submit(priority, [ENDLESS], chunks=ENDLESS // 2, priority=priority)
    sim.run_for(600)
    for priority in PRIORITIES:
        expected = priorities.expected_share(sim.fleet, sim.fleet.sweeps[priority])
        assert sim.device_ticks[priority] / 600 == pytest.approx(expected, rel=0.35)


def test_a_turn_that_was_owed_by_one_priority_does_not_hold_up_a_higher_one():
    sim = Clocked().join("a0").submit("normal", [ENDLESS], chunks=ENDLESS // 5).submit("low", [ENDLESS], priority="low")
    assert sim.run_for(56).training() == {"low": 1}
    assert sim.submit("urgent", [20], priority="high").run_for(1).training() == {"urgent": 1}


def test_a_worker_that_writes_an_urgent_snapshot_is_not_given_away_meanwhile():
    sim = Simulation(live=0).join("a0").submit("urgent", [8], priority="high").submit("other", [8])
    sim.finish_chunk("a0", in_background=True)
    assert sim.tasks == {}
    sim.finish_writing("a0")
    assert sim.tasks["a0"].run.sweep == "urgent"
    sim.assert_every_change_is_stored()


def test_device_seconds_are_the_sweeps_own_however_it_was_levelled():
    sim = busy(devices=2).submit("urgent", [10], chunks=2, devices=[2], priority="high").run_for(12)
    assert sim.fleet.sweeps["urgent"].device_seconds == 20


SWEEP = st.fixed_dictionaries(
    {
        "steps": st.lists(st.integers(1, 9), min_size=1, max_size=3),
        "chunks": st.integers(1, 3),
        "devices": st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=2),
        "priority": st.sampled_from(PRIORITIES),
    }
)


@settings(max_examples=40)
@given(st.lists(st.tuples(SWEEP, st.integers(0, 4), st.sampled_from(PRIORITIES)), max_size=4), st.integers(1, 2))
def test_whatever_the_priorities_every_sweep_ends_and_no_step_is_lost(arrivals, slots):
    sim = Clocked(tick=20, build_ticks=1).join_host("a", 3, 24 * GIB, slots).join_host("b", 2, 24 * GIB)
    for number, (sweep, ticks, first_becomes) in enumerate(arrivals):
        sim.submit(f"s{number}", peaks=[GIB], **sweep).run_for(ticks).apply(Prioritized("s0", first_becomes))
    while sim.fleet.admitted:
        assert sim.run_for(1).now < 20 * 400
    assert all(run.state == "completed" for runs in sim.fleet.runs.values() for run in runs.values())
    assert not (sim.fleet.reservations or any(sweep.warnings for sweep in sim.fleet.sweeps.values()))
