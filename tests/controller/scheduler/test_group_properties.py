"""With groups, slots and lost hosts, whatever happens in whatever order, no run starves and no device is wasted."""

from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.simulation import CHECKPOINT_SECONDS, GIB, LEASE_SECONDS, Simulation, TimedSimulation
from tunefleet_common.protocol.messages import ChunkDone, ChunkFailed, Heartbeat, Leaving, Left, Started
from tunefleet_common.spec.policies import Halving, Plateau
from tunefleet_controller.scheduler.device_sharing import CUDA_CONTEXT_BYTES
from tunefleet_controller.scheduler.eligibility import able_workers
from tunefleet_controller.scheduler.events import CheckpointNow, Delete, Dispatch, Resume, RunsAdded, Stop
from tunefleet_controller.scheduler.failures import OUTCOMES
from tunefleet_controller.scheduler.options import PASSES_UNTIL_OVERDUE
from tunefleet_controller.scheduler.run_queue import Needs

WORKERS = {
    **{f"a{gpu}": {"memory": memory * GIB, "device": "GPU"} for gpu, memory in enumerate([24, 24, 80, 80])},
    **{f"a4.{slot}": {"device_id": "a4", "slots": 2} for slot in range(2)},
    **{
        f"b{gpu}.{slot}": {"memory": 24 * GIB, "device": "GPU", "device_id": f"b{gpu}", "slots": 3}
        for gpu in range(2)
        for slot in range(3)
    },
    "c0": {"network": ""},
    "c1": {"network": ""},
}
"""Host a has four GPUs and a CPU with slots, b has two GPUs with slots, and c has workers of an earlier release."""
TOO_MANY = 5
PICK = st.integers(0, 100)
SIZES = st.lists(st.sampled_from([1, 1, 1, 1, 2, 2, 3, 4, TOO_MANY]), min_size=1, max_size=4)
SWEEP = st.fixed_dictionaries(
    {
        "steps": st.lists(st.integers(2, 12), min_size=2, max_size=10),
        "chunks": st.integers(1, 5),
        "devices": SIZES,
        "peaks": st.lists(st.sampled_from([2 * GIB, 5 * GIB, 9 * GIB, 22 * GIB]), min_size=1, max_size=3),
        "concurrent": st.integers(1, 10),
        "seeds": st.sampled_from([[], [], [], [1, 2]]),
        "prune": st.sampled_from([None, None, Halving(at=[0.25], keep=0.5), Plateau(patience=1)]),
    }
)


def pick(options, number):
    return list(options)[number % len(options)]


def device(worker):
    return worker.info.id.partition(".")[0]


def pool(worker):
    return worker.info.host, worker.info.network, worker.info.device == "CPU"


def slots(fleet, worker):
    return [each for each in fleet.workers.values() if device(each) == device(worker)]


def peak(fleet, run):
    own = run.peak_memory
    return fleet.sweeps[run.key.sweep].peak_memory.get(run.models[0]) if own is None else own


def can_share(fleet, run, worker):
    is_known = not worker.memory or peak(fleet, run) is not None
    return run.devices == 1 and not run.failures.needs_whole_gpu and is_known


def memory_with(fleet, run, worker):
    """The bytes of the worker's GPU that are taken if it has the run."""
    taken = peak(fleet, run) + worker.holdings.parked_memory + worker.info.slots * CUDA_CONTEXT_BYTES
    for other in [each for each in slots(fleet, worker) if each is not worker]:
        if other.lease:
            taken += peak(fleet, fleet.run(other.lease.run)) + other.holdings.parked_memory
        else:
            taken += other.holdings.memory
    return taken


def in_line(fleet):
    runs = [run for runs in fleet.admitted.values() for run in runs.values()]
    return [run for run in runs if run.state == "waiting" and not run.pruning.is_held]


def reachable(fleet, run):
    """The workers that may take the run without a move."""
    snapshot = None if run.saves.is_stranded else run.saves.snapshot
    return [
        worker
        for worker in able_workers(fleet, Needs.of(run))
        if not fleet.sweeps[run.key.sweep].is_paused_on(worker.info.host)
        if snapshot is None or snapshot.host == worker.info.host
    ]


def largest_host(fleet):
    devices = defaultdict(set)
    for worker in [worker for worker in fleet.workers.values() if worker.usable]:
        devices[pool(worker) if worker.info.network else worker.info.id].add(device(worker))
    return max(map(len, devices.values()), default=0)


class Checked(Simulation):
    """Checks each lease at the moment at which it is granted, before the same event grants any other."""

    def before_grant(self, run, workers):
        fleet = self.fleet
        assert len(workers) == len(set(map(device, workers))) == run.devices
        assert len(set(map(pool, workers))) == 1
        assert run.devices == 1 or workers[0].info.network
        assert all(worker.free for worker in workers)
        for worker in workers:
            self.check_memory(run, worker)
        if run.active and run.key not in fleet.reservations:
            self.check_least_progress(run, workers)
            self.check_reservations_are_kept(workers)

    def check_memory(self, run, worker):
        fleet = self.fleet
        others = [each for each in slots(fleet, worker) if each is not worker]
        if busy := [fleet.run(other.lease.run) for other in others if other.lease]:
            assert all(can_share(fleet, each, worker) for each in (run, *busy))
            assert not worker.memory or memory_with(fleet, run, worker) <= worker.memory
        elif not can_share(fleet, run, worker):
            assert not any(other.leases for other in others)
        if run.failures.needs_whole_gpu:
            assert not any(other.holdings.memory or other.holdings.live for other in others)

    def check_least_progress(self, run, workers):
        sweep = self.fleet.sweeps[run.key.sweep]
        for other in [other for other in in_line(self.fleet) if other.key.sweep == sweep.id]:
            has_its_turn = other.key in self.fleet.reservations or other.saves.is_moving
            if not has_its_turn and any(worker in workers for worker in reachable(self.fleet, other)):
                assert sweep.progress(run) <= sweep.progress(other)

    def check_reservations_are_kept(self, workers):
        """The oldest reservation comes no further from its start: it needs the same number of tasks to end."""
        fleet = self.fleet
        for key, reserved in list(fleet.reservations.items())[:1]:
            run = fleet.run(key)
            able = [worker for worker in able_workers(fleet, Needs.of(run)) if pool(worker) == tuple(reserved)]
            spared = {device(worker) for worker in able} - set(map(device, workers))
            idle = {device(worker) for worker in able if all(each.free for each in slots(fleet, worker))}
            assert len(spared) >= run.devices
            if run.devices > 1:
                assert len(idle & spared) >= min(run.devices, len(idle))

    def apply(self, event):
        with self.watching_grants(self.before_grant):
            commands = super().apply(event)
        for task in [command for command in commands if isinstance(command, Dispatch)]:
            assert task.state is None or task.state.host in (None, task.worker[0])
            assert not (task.group and task.unsaved_state)
        return commands


class MixedFleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Checked(live=3, loss=lambda run, step: (run * 7 + step * 3) % 5)

    @property
    def fleet(self):
        return self.sim.fleet

    def runs(self):
        return [run for runs in self.fleet.runs.values() for run in runs.values()]

    @initialize(hosts=st.sampled_from(["a", "b", "b", "ab", "abc"]), sweep=SWEEP, chunks_done=st.integers(0, 6))
    def begin(self, hosts, sweep, chunks_done):
        for host in hosts:
            self.join_host(host)
        self.submit(sweep)
        self.finish_chunks(0, chunks_done, None, False)

    @precondition(lambda self: len(self.fleet.sweeps) < 4)
    @rule(sweep=SWEEP)
    def submit(self, sweep):
        self.sim.submit(f"s{len(self.fleet.sweeps)}", **sweep)

    @rule(number=PICK, order=st.sampled_from([Stop, Stop, Resume, Delete]), whole_sweep=st.booleans())
    def steer(self, number, order, whole_sweep):
        run = pick(self.runs(), number)
        self.sim.apply(order(run.key.sweep, None if whole_sweep and order is not Delete else [run.key.run]))

    @rule(number=PICK, devices=SIZES)
    def clone(self, number, devices):
        parent = pick(self.runs(), number)
        self.sim.apply(CheckpointNow(parent.key))
        (run,) = self.sim.new_runs(parent.key.sweep, [6], devices=devices, peaks=[5 * GIB])
        run.parent, run.pruning.is_exempt = parent.key.run, True
        self.sim.apply(RunsAdded(parent.key.sweep, [run]))

    @rule(worker=st.sampled_from(list(WORKERS)))
    def join(self, worker):
        self.sim.join(worker, **WORKERS[worker])

    @rule(host=st.sampled_from("abc"))
    def join_host(self, host):
        for worker in [worker for worker in WORKERS if worker[0] == host]:
            self.join(worker)

    @rule(host=st.sampled_from("abc"))
    def lose_host(self, host):
        self.sim.pass_time(LEASE_SECONDS + 1, silent={worker for worker in WORKERS if worker[0] == host})

    @precondition(lambda self: self.fleet.workers)
    @rule(number=PICK, how=st.sampled_from(["child dies", "silent", "drops its task", "leaving", "left", "unusable"]))
    def lose(self, number, how):
        worker = pick(self.sim.tasks or self.fleet.workers, number)
        info = self.fleet.workers[worker].info
        if how == "child dies":
            self.sim.replace_child(worker)
        elif how == "drops its task":
            self.sim.pass_time(LEASE_SECONDS + 1, idle={worker})
        elif how == "unusable":
            self.sim.apply(Heartbeat(worker=info, pid=None, problem="no CUDA"))
        elif how == "silent":
            self.sim.pass_time(LEASE_SECONDS + 1, silent={worker})
        else:
            self.sim.apply(Leaving(worker=info) if how == "leaving" else Left(worker=worker))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, count=st.integers(1, 8))
    def start_ranks(self, number, count):
        for turn in range(count):
            self.sim.apply(Started(lease=pick(self.sim.tasks.values(), number + turn).lease))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, times=st.integers(1, 8), at_most=st.none() | st.integers(1, 2), in_background=st.booleans())
    def finish_chunks(self, number, times, at_most, in_background):
        for turn in range(times):
            if self.sim.tasks:
                self.sim.finish_chunk(pick(self.sim.tasks, number + turn), at_most, in_background=in_background)

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK)
    def finish_a_chunk(self, number):
        self.finish_chunks(number, 1, None, False)

    @precondition(lambda self: self.sim.writing)
    @rule(number=PICK)
    def end_a_write(self, number):
        self.sim.finish_writing(pick(self.sim.writing, number))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, cause=st.sampled_from([*OUTCOMES, "memory", "memory"]))
    def fail(self, number, cause):
        worker = pick(self.sim.tasks, number)
        leases = [self.sim.tasks[rank].lease for rank in self.sim.ranks(worker)]
        self.sim.fail(worker, cause)
        before = self.sim.records()
        for lease in leases:  # The first report has won.
            assert self.sim.apply(ChunkFailed(lease=lease, cause="device", message="its peer is gone")) == []
        assert self.sim.records() == before

    @precondition(lambda self: any(task.group for task in self.sim.tasks.values()))
    @rule(number=PICK)
    def give_a_task_back(self, number):
        task = pick([task for task in self.sim.tasks.values() if task.group], number)
        self.sim.finish_writing(task.worker)
        self.sim.apply(ChunkDone(lease=task.lease))

    @precondition(lambda self: self.fleet.vacating)
    @rule()
    def vacate(self):
        self.sim.vacate()

    @rule()
    def run_janitors(self):
        self.sim.run_janitors()

    @rule(seconds=st.sampled_from([1, 1, LEASE_SECONDS / 2, CHECKPOINT_SECONDS]))
    def pass_time(self, seconds):
        self.sim.pass_time(seconds)

    @rule(loses_redis=st.sampled_from([False, False, True]))
    def restart(self, loses_redis):
        self.sim.lose_redis() if loses_redis else self.sim.restart()

    @invariant()
    def a_group_has_all_of_its_leases_or_none(self):
        leases = {id: worker.lease for id, worker in self.fleet.workers.items() if worker.lease}
        assert {id: lease.id for id, lease in leases.items()} == {id: t.lease for id, t in self.sim.tasks.items()}
        for key, count in Counter(lease.run for lease in leases.values()).items():
            assert count == self.fleet.run(key).devices
        for lease in leases.values():
            ranks = [leases[member.worker] for member in lease.group]
            assert [(each.id, each.interrupted) for each in ranks] == [
                (member.lease, lease.interrupted) for member in lease.group
            ]
            assert self.fleet.run(lease.run).active or lease.interrupted or lease.only_model
        held = {lease.run for worker in self.fleet.workers.values() for lease in worker.leases}
        assert held == {run.key for run in self.runs() if run.leased}

    @invariant()
    def a_group_has_its_devices_to_itself(self):
        for worker in [worker for worker in self.fleet.workers.values() if worker.lease and worker.lease.group]:
            assert sum(bool(each.lease) for each in slots(self.fleet, worker)) == 1

    @invariant()
    def devices_idle_beside_work_only_while_they_are_reserved(self):
        fleet = self.fleet
        for run in in_line(fleet):
            if run.saves.is_moving or (run.key in fleet.reservations and fleet.vacating):
                continue
            idle, reserved = defaultdict(set), Counter()
            for worker in reachable(fleet, run):
                if all(each.free and not each.leases for each in slots(fleet, worker)):
                    idle[pool(worker)].add(device(worker))
            for key, where in fleet.reservations.items():
                if key != run.key:
                    reserved[tuple(where)] += fleet.run(key).devices
            for where, devices in idle.items():
                is_elsewhere = tuple(fleet.reservations.get(run.key, where)) != where
                would_have_to_vacate = is_elsewhere and where[0] == "b"
                assert len(devices) - reserved[where] < run.devices or would_have_to_vacate

    @invariant()
    def no_slot_idles_beside_a_run_that_fits(self):
        fleet = self.fleet
        reserved = set(map(tuple, fleet.reservations.values()))
        # A moving run waits for its checkpoint, and leaves its host's workers to any run that is gathering them.
        for run in [run for run in in_line(fleet) if not run.saves.is_moving or len(in_line(fleet)) == 1]:
            for worker in [each for each in reachable(fleet, run) if each.free and pool(each) not in reserved]:
                others = slots(fleet, worker)
                runs = [run, *(fleet.run(each.lease.run) for each in others if each.lease)]
                is_open = not any(each.abandoned_lease for each in others)
                is_first = any(number == run.key.run for _, (_, number) in fleet.queues[run.key.sweep].heads())
                if is_open and is_first and all(can_share(fleet, each, worker) for each in runs):
                    assert worker.memory
                    assert memory_with(fleet, run, worker) > 0.9 * worker.memory

    @invariant()
    def a_reservation_waits_for_something_that_will_happen(self):
        """The oldest is never kept waiting by another reservation, which rules out a deadlock."""
        for key, reserved in list(self.fleet.reservations.items())[:1]:
            workers = [worker for worker in self.fleet.workers.values() if pool(worker) == tuple(reserved)]
            assert self.fleet.run(key).has_work
            assert any(
                worker.leases or worker.abandoned_lease or worker.vacating_since is not None for worker in workers
            )

    @invariant()
    def only_idle_slots_vacate_and_only_for_a_reservation(self):
        assert self.fleet.reservations or not self.fleet.vacating
        assert not any(self.fleet.workers[id].leases for id in self.fleet.vacating)

    @invariant()
    def every_change_is_stored(self):
        self.sim.assert_every_change_is_stored()

    def work_until_idle(self):
        for _ in range(4):  # Pauses end, silent hosts are noticed, and runs move.
            self.sim.pass_time(3600)
            while self.sim.tasks or self.sim.writing or self.sim.vacate():
                for worker in list(self.sim.writing):
                    self.sim.finish_writing(worker)
                for worker in list(self.sim.tasks)[:1]:
                    self.sim.finish_chunk(worker)
                self.sim.run_janitors()
            self.sim.run_janitors()

    def teardown(self):
        """The workers that are left end all the runs that they can hold, and the whole fleet ends the others."""
        for worker in [id for id, worker in self.fleet.workers.items() if not worker.usable]:
            self.join(worker)
        self.work_until_idle()
        assert all(run.devices > largest_host(self.fleet) for run in self.runs() if run.has_work)
        for host in "abc":
            self.join_host(host)
        self.work_until_idle()
        assert all(run.devices == TOO_MANY for run in self.runs() if run.has_work)
        assert not (self.fleet.in_shm or self.fleet.reservations or self.fleet.vacating)


TestMixedFleet = MixedFleet.TestCase
TestMixedFleet.settings = settings(max_examples=40, stateful_step_count=40, derandomize=True)


@pytest.mark.parametrize("in_one_sweep", [True, False], ids=["one sweep", "two sweeps"])
@pytest.mark.parametrize("slot_count", [1, 3])
@pytest.mark.parametrize(("devices", "others"), [(4, [1]), (3, [1, 2]), (2, [1, 4]), (1, [4]), (1, [2]), (1, [1])])
def test_no_run_starves_behind_a_stream_of_other_runs(devices, others, slot_count, in_one_sweep):
    """The run needs whole GPUs, and the others are small. Each run is one chunk, so all have the same progress."""
    sim = TimedSimulation(seed=devices).join_host("a", 4, 24 * GIB, slot_count)
    sim.submit("stream", [8] * 150, chunks=1, devices=others, peaks=[2 * GIB], concurrent=16)
    for _ in range(10):
        sim.finish_next_chunk()
    sweep = "stream" if in_one_sweep else "other"
    if not in_one_sweep:
        sim.submit(sweep, [], chunks=1)
    (run,) = sim.new_runs(sweep, [8], devices=[devices], peaks=[22 * GIB])
    run.key = run.key._replace(run=0)  # Ties go to the lowest number, so this run must not count as the latest.
    sim.total_steps[run.key], sim.peaks[run.key] = 8, 22 * GIB
    run.peak_memory, run.pruning.is_exempt = 22 * GIB, True
    sim.apply(RunsAdded(sweep, [run]))
    for _ in range(PASSES_UNTIL_OVERDUE + 16):
        sim.finish_next_chunk()
    assert run.state == "completed"
