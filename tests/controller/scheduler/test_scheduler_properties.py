"""Whatever happens in whatever order, the scheduler keeps its invariants and every sweep comes to an end."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from support.simulation import CHECKPOINT_SECONDS, LEASE_SECONDS, Simulation
from tunefleet_common.protocol.messages import (
    CheckpointFailed,
    ChunkFailed,
    Heartbeat,
    HostAlive,
    Leaving,
    Left,
    SnapshotLost,
)
from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import Halving, Plateau
from tunefleet_controller.scheduler.events import (
    CheckpointNow,
    Delete,
    Dispatch,
    ParentEnded,
    Renamed,
    Resume,
    RunsAdded,
    Stop,
)
from tunefleet_controller.scheduler.failures import OUTCOMES

WORKERS = {"a0": 16, "a1": 24, "b0": 80}
"""With their memory."""
PICK = st.integers(0, 100)
PRUNING = st.sampled_from([None, Halving(), Halving(at=[0.25]), Halving(at=[0.5, 0.9], keep=0.5), Plateau(patience=1)])
SEEDS = st.sampled_from([[], [], [1, 2], [1, 2, 3]])
STEPS = st.lists(st.integers(1, 12), min_size=1, max_size=5)


def pick(options, number):
    return list(options)[number % len(options)]


def fits(fleet, run, worker):
    usable = [each for each in fleet.workers.values() if each.usable]
    largest = max(each.memory for each in usable)
    large = [
        each
        for each in usable
        if run.failures.outgrown_memory is None or each.memory > run.failures.outgrown_memory or each.memory == largest
    ]
    awaits_sound_worker = run.needs_sound_worker and worker.failures and not all(each.failures for each in large)
    return (
        worker in large and not awaits_sound_worker and not fleet.sweeps[run.key.sweep].is_paused_on(worker.info.host)
    )


def reachable(fleet, run, worker):
    return fits(fleet, run, worker) and (
        not run.saves.snapshot or run.saves.is_stranded or run.saves.snapshot.host == worker.info.host
    )


def in_line(run):
    return run.state == "waiting" and not (run.pruning.is_held or run.awaits_parent)


def count_configurations(runs):
    return len({run.configuration_or_number for run in runs})


class Checked(Simulation):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.resumed_on_worker = set()
        """The runs that were resumed before their worker had handed them back."""

    def apply(self, event):
        known = set(self.leases_seen)
        leaving = [run for run in self.fleet.winding_up.values() if run.leased]
        moving = {key for key, run in self.fleet.in_shm.items() if run.saves.is_moving}
        commands = super().apply(event)
        self.resumed_on_worker |= {run.key for run in leaving if run.active}
        moving |= {key for key, run in self.fleet.in_shm.items() if run.saves.is_moving}
        for task in commands:
            if isinstance(task, Dispatch) and task.lease not in known:
                self.check_least_progress(task, moving)
        return commands

    def check_least_progress(self, task, moving):
        sweep, worker, run = (
            self.fleet.sweeps[task.run.sweep],
            self.fleet.workers[task.worker],
            self.fleet.run(task.run),
        )
        assert task.state == run.saved
        assert bool(task.unsaved_state) == (worker.saving is not None and worker.saving.run == task.run)
        assert not run.awaits_parent
        assert task.state is None or task.state.host in (None, worker.info.host)
        assert (
            task.only_model
            or run.pruning.is_exempt
            or all(rung <= run.pruning.cleared_rung for rung in run.pruning.rung_scores.keys() & sweep.rungs)
        )
        assert task.only_model or not run.pruning.is_held
        assert task.only_model == (run.state in ("stopped", "pruned"))
        # A run whose length is not known yet counts as not begun, even if it is a clone that starts at a later step.
        total = run.progress.total_steps
        progress = chunking.progress(run.progress.reported_step, total, sweep.chunks) if total else 0
        for other in () if task.only_model else self.fleet.admitted[sweep.id].values():
            if in_line(other) and other.key not in moving and reachable(self.fleet, other, worker):
                assert progress <= sweep.progress(other)


class Anything(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Checked(live=2, loss=lambda run, step: (run * 7 + step * 3) % 5)
        self.sent, self.copies, self.models, self.exceptions = [], [], {}, set()

    @initialize(
        steps=STEPS, prune=PRUNING, concurrent=st.integers(1, 5), trials=st.sampled_from([0, 0, 4]), seeds=SEEDS
    )
    def begin(self, steps, trials, seeds, **settings):
        self.sim.join("a0").submit("first", steps[:3] if seeds else steps, trials_left=trials, seeds=seeds, **settings)

    @precondition(lambda self: len(self.sim.fleet.sweeps) < 3)
    @rule(steps=STEPS, chunks=st.integers(1, 5), concurrent=st.integers(1, 5), prune=PRUNING, fail_fast=st.booleans())
    def submit(self, steps, chunks, **settings):
        self.sim.submit(f"s{len(self.sim.fleet.sweeps)}", steps, chunks, **settings)

    @rule(
        number=PICK,
        steps=st.lists(st.integers(1, 9), max_size=2),
        unlisted=st.sets(st.integers(1, 5), max_size=2),
        prune=PRUNING,
        concurrent=st.integers(1, 5),
    )
    def submit_again(self, number, steps, unlisted, **settings):
        self.exceptions.add(sweep := pick(self.sim.fleet.sweeps, number))
        self.sim.resubmit(sweep, steps, unlisted, **settings)

    @rule(number=PICK)
    def add_a_seed(self, number):
        run = pick([run for run in self.runs() if run.parent is None], number)
        self.exceptions.add(run.key.sweep)
        self.sim.add_seed(*run.key)

    @rule()
    def sample(self):
        self.sim.sample()

    @rule(number=PICK, order=st.sampled_from([Stop, Resume, Resume, Delete]))
    def steer_a_run(self, number, order):
        run = pick(self.runs(), number)
        self.sim.apply(order(run.key.sweep, [run.key.run]))

    @rule(number=PICK, order=st.sampled_from([Stop, Stop, Resume, Resume, Resume, Delete, Renamed]))
    def steer_a_sweep(self, number, order):
        sweep = pick(self.sim.fleet.sweeps, number)
        self.sim.apply(Renamed(sweep, f"{sweep}.1") if order is Renamed else order(sweep))

    @rule(number=PICK, begins=st.sampled_from(["fresh", "weights", "state"]))
    def clone(self, number, begins):
        parent = pick(self.runs(), number)
        self.sim.apply(CheckpointNow(parent.key))
        (run,) = self.sim.new_runs(parent.key.sweep, [self.sim.total_steps[parent.key] + 1])
        run.parent, run.pruning.is_exempt = parent.key.run, True
        if parent.saves.checkpoint and begins != "fresh":
            run.begins, run.origin = begins, parent.saves.checkpoint.model_copy(update={"location": "its own"})
        self.sim.apply(RunsAdded(parent.key.sweep, [run]))

    @rule(worker=st.sampled_from(list(WORKERS)))
    def join(self, worker):
        self.sim.join(worker, WORKERS[worker])

    @precondition(lambda self: self.sim.fleet.workers)
    @rule(number=PICK, how=st.sampled_from(["child dies", "silent", "drops its task", "leaving", "left", "unusable"]))
    def lose(self, number, how):
        worker = pick(self.sim.fleet.workers, number)
        if how == "child dies":
            self.sim.replace_child(worker)
        elif how == "drops its task":
            self.sim.pass_time(LEASE_SECONDS + 1, idle={worker})
        elif how == "unusable":
            self.sim.apply(Heartbeat(worker=self.sim.fleet.workers[worker].info, pid=None, problem="no CUDA"))
        elif how == "silent":
            self.sim.pass_time(LEASE_SECONDS + 1, silent={worker})
        else:
            info = self.sim.fleet.workers[worker].info
            self.sim.apply(Leaving(worker=info) if how == "leaving" else Left(worker=worker))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK)
    def start(self, number):
        self.sim.start(pick(self.sim.tasks, number))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, times=st.integers(1, 4), at_most=st.none() | st.integers(1, 2), spill=st.booleans())
    def finish_chunks(self, number, times, at_most, spill):
        for turn in range(times):
            if self.sim.tasks:
                self.sent.append(self.sim.finish_chunk(pick(self.sim.tasks, number + turn), at_most, spill))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, times=st.integers(1, 3), spill=st.booleans())
    def finish_steps(self, number, times, spill):
        for turn in range(times):
            if self.sim.tasks:
                self.sim.finish_chunk(pick(self.sim.tasks, number + turn), spill=spill, in_background=True)

    @precondition(lambda self: self.sim.writing)
    @rule(number=PICK, how=st.sampled_from(["written", "written", "report lost", "disk", "device"]))
    def end_a_write(self, number, how):
        worker = pick(self.sim.writing, number)
        if how == "written":
            self.sim.finish_writing(worker)
        elif how == "report lost":
            self.sim.pass_time(LEASE_SECONDS + 1, idle={worker})
        else:
            self.sim.apply(ChunkFailed(lease=self.sim.writing[worker].lease, cause=how, message="it broke"))

    @precondition(lambda self: self.sim.tasks)
    @rule(number=PICK, cause=st.sampled_from(list(OUTCOMES)))
    def fail(self, number, cause):
        self.sim.fail(pick(self.sim.tasks, number), cause)

    @precondition(lambda self: self.sent)
    @rule(number=PICK)
    def repeat_a_report(self, number):
        before = self.sim.records()
        assert self.sim.apply(pick(self.sent, number)) == []
        assert self.sim.records() == before

    @precondition(lambda self: self.sim.fleet.in_shm)
    @rule(number=PICK)
    def begin_a_copy(self, number):
        run = pick(self.sim.fleet.in_shm.values(), number)
        if not run.checkpointed and all(copy.checkpoint.id != run.saves.snapshot.id for copy in self.copies):
            self.copies.append(self.sim.copy(run))

    @precondition(lambda self: self.sim.fleet.in_shm)
    @rule(number=PICK, lost=st.booleans())
    def fail_to_copy(self, number, lost):
        run = pick(self.sim.fleet.in_shm.values(), number)
        failed = CheckpointFailed(run=run.key, message="no room")
        self.sim.apply(SnapshotLost(run=run.key, id=run.saves.snapshot.id) if lost else failed)

    @precondition(lambda self: self.copies)
    @rule(number=PICK)
    def report_a_copy(self, number):
        self.sim.apply(self.copies.pop(number % len(self.copies)))

    @rule(seconds=st.sampled_from([1, LEASE_SECONDS + 1, CHECKPOINT_SECONDS]))
    def pass_time(self, seconds):
        self.sim.pass_time(seconds)

    @rule(host=st.sampled_from("ab"))
    def hear_a_host(self, host):
        self.sim.apply(HostAlive(host=host))

    @rule()
    def restart(self):
        self.sim.restart()

    @precondition(lambda self: not any(sweep.deleted for sweep in self.sim.fleet.sweeps.values()))
    @rule()
    def lose_redis(self):
        self.sim.lose_redis()

    @rule(number=PICK)
    def add_a_run_that_awaits_a_parent(self, number):
        (run,) = self.sim.new_runs(sweep := pick(self.sim.fleet.sweeps, number), [4])
        run.awaits_parent = True
        self.sim.apply(RunsAdded(sweep, [run]))

    @precondition(lambda self: self.sim.fleet.awaiting)
    @rule(number=PICK, problem=st.sampled_from([None, None, "it has none"]), has_models=st.booleans())
    def end_a_parent(self, number, problem, has_models):
        key = pick(self.sim.fleet.awaiting, number)
        self.sim.apply(ParentEnded(key.sweep, {key.run: problem}, has_models, []))

    def runs(self):
        return [run for runs in self.sim.fleet.runs.values() for run in runs.values()]

    @invariant()
    def a_run_is_on_one_worker_and_only_while_running(self):
        workers = self.sim.fleet.workers.values()
        leased = sorted(run for worker in workers for run in {lease.run for lease in worker.leases})
        assert leased == sorted(run.key for run in self.runs() if run.leased)
        assert all((run.state == "running") == (run.active and run.leased) for run in self.runs())
        on_devices = sorted(worker.lease.run for worker in workers if worker.lease)
        assert on_devices == sorted(task.run for task in self.sim.tasks.values())
        assert {worker.info.id for worker in workers if worker.saving} == self.sim.writing.keys()
        assert all(run.leased and run.key not in on_devices for run in self.runs() if run.saves.writing)

    @invariant()
    def a_run_that_has_ended_is_told_to_leave_its_worker(self):
        for lease in [worker.lease for worker in self.sim.fleet.workers.values() if worker.lease]:
            assert self.sim.fleet.run(lease.run).active or lease.interrupted or lease.only_model

    @invariant()
    def a_pruned_run_says_why_and_was_not_asked_for_by_name(self):
        assert all(run.reason and not run.pruning.is_exempt for run in self.runs() if run.state == "pruned")

    @invariant()
    def no_worker_idles_beside_work_that_it_could_do(self):
        fleet = self.sim.fleet
        waiting = [run for runs in fleet.admitted.values() for run in runs.values() if in_line(run)]
        unwritten = [run for run in self.runs() if run.needs_model and not run.leased]
        for worker in fleet.free.values():
            assert not any(reachable(fleet, run, worker) for run in (*waiting, *unwritten))
            if any(fits(fleet, run, worker) for run in waiting):
                assert any(run.saves.checkpoint_wanted for run in waiting)

    @invariant()
    def as_many_runs_are_in_progress_as_may_be(self):
        for id, sweep in self.sim.fleet.sweeps.items():
            active = count_configurations(run for run in self.sim.fleet.runs[id].values() if run.active)
            admitted = self.sim.fleet.admitted.get(id, {})
            assert all(run.active for run in admitted.values())
            assert min(active, sweep.concurrent) <= count_configurations(admitted.values()) <= active
            # More get in only by name, or while still on a worker, or past runs that wait at a rung, or under an
            # earlier, higher limit.
            if id not in self.exceptions and not sweep.rungs:
                counted = [run for run in admitted.values() if run.key not in self.sim.resumed_on_worker]
                # Seeds that wait for each other's scores let others past too, and a seed joins its configuration.
                if not (sweep.seeds and (sweep.prune or any(run.pruning.is_exempt for run in self.runs()))):
                    assert count_configurations(run for run in counted if not run.pruning.is_exempt) <= sweep.concurrent

    @invariant()
    def no_seed_is_pruned_at_a_rung_that_another_seed_has_passed(self):
        for run in self.runs():
            if run.pruning.lost_rung and run.key.sweep not in self.exceptions:
                assert all(each.pruning.cleared_rung < run.pruning.lost_rung for each in self.sim.fleet.seeds_of(run))

    @invariant()
    def a_model_is_needed_while_an_active_run_loads_it(self):
        assert set(self.sim.fleet.needed_by) == {model for run in self.runs() if run.has_work for model in run.models}

    @invariant()
    def a_completed_run_has_its_model_and_stays_so(self):
        for run in self.runs():
            if run.state == "completed":
                assert run.model == self.models.setdefault(run.key, run.model) is not None
            assert run.key not in self.models or run.state in ("completed", "deleted")

    @invariant()
    def a_stopped_run_with_a_model_shows_its_score(self):
        for run in self.runs():
            if run.state in ("stopped", "pruned") and run.model and not (run.has_work or run.failures.error):
                assert run.score("eval_loss") == self.sim.loss(run.key.run, run.step)

    @invariant()
    def the_store_holds_the_checkpoints_that_count_and_no_others(self):
        counted = {run.saves.checkpoint.location for run in self.runs() if run.saves.checkpoint}
        assert counted <= self.sim.store_files <= counted | {copy.checkpoint.id for copy in self.copies}

    @invariant()
    def every_change_is_stored(self):
        self.sim.assert_every_change_is_stored()

    def teardown(self):
        """With its workers back, the fleet ends every sweep and frees all shared memory."""
        for copy in self.copies:
            self.sim.apply(copy)
        for worker in WORKERS:
            self.join(worker)
        while self.sim.fleet.awaiting:
            self.end_a_parent(0, None, True)
        self.sim.pass_time(CHECKPOINT_SECONDS)
        while self.sim.tasks or self.sim.sample():
            for worker in list(self.sim.tasks)[:1]:
                self.sim.finish_chunk(worker)
        self.sim.run_janitors()
        assert all(self.sim.fleet.sweep_state(id) in ("finished", "stopped") for id in self.sim.fleet.sweeps)
        assert not any(run.has_work for run in self.runs())
        assert self.sim.fleet.in_shm == {}


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=150, stateful_step_count=50)
