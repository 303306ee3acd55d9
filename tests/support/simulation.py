"""The real scheduler with imaginary workers, and a stored copy of its records that only its changes update."""

import collections
import dataclasses
import itertools
import pickle
import random
from unittest import mock

from tunefleet_common.protocol import messages as m
from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import rung_step
from tunefleet_controller.scheduler import events as e
from tunefleet_controller.scheduler import leases
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.lifecycle import TRANSITIONS
from tunefleet_controller.scheduler.machine import Scheduler
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

LEASE_SECONDS = 30
CHECKPOINT_SECONDS = 300
GIB = 2**30


def _set_if_allowed(run, name, value):
    """Sees each change of a run's state, also those that a later change within the same event hides."""
    if name == "state" and value != run.state:
        assert value in TRANSITIONS[run.state], f"a {run.state} run became {value}"
    object.__setattr__(run, name, value)


def _copy(records):
    return pickle.loads(pickle.dumps(records))  # Several times as fast as `copy.deepcopy`.


def _without_times(records):
    """Clears the times that heartbeats change, which a restart sets anew and so need not be stored."""
    for worker in records["workers"].values():
        worker.heard_at = 0
        for lease in worker.leases:
            lease.granted_at = lease.confirmed_at = 0
    return records


class Simulation:
    """A worker's name starts with its host's."""

    def __init__(self, live=100, loss=lambda run, step: 1.0):
        self.loss = loss
        self.scheduler = Scheduler(Fleet("fleet"), LEASE_SECONDS)
        self.now, self.live = 0.0, live
        self.tasks, self.total_steps, self.holdings = {}, {}, {}
        self.writing = {}
        """By worker, the report that will follow once its snapshot is written."""
        self.peaks = {}
        """By run, the GPU memory that its chunks report."""
        self.seconds_per_step = {}
        """By run, the speed that its chunks report."""
        self.groups_formed = self.group_chunks = self.group_rebuilds = 0
        self.store_files, self.leases_seen = set(), set()
        self.stored = {"sweeps": {}, "runs": {}, "workers": {}}
        self._numbers = itertools.count(1)

    @property
    def fleet(self):
        return self.scheduler.fleet

    def apply(self, event):
        with mock.patch.object(Run, "__setattr__", _set_if_allowed):
            commands = self.scheduler.apply(event, self.now)
        changes = self.fleet.take_changes()
        self.stored["sweeps"] |= {id: _copy(self.fleet.sweeps[id]) for id in changes.sweeps}
        self.stored["runs"] |= {key: _copy(self.fleet.run(key)) for key in changes.runs}
        for id in changes.workers:
            self.stored["workers"].pop(id, None)
            if id in self.fleet.workers:
                self.stored["workers"][id] = _copy(self.fleet.workers[id])
        if isinstance(event, m.StepsDone):
            self.tasks = {worker: task for worker, task in self.tasks.items() if task.lease != event.lease}
        for command in commands:
            self._obey(command, resent=isinstance(event, e.Recovered), is_broken=not isinstance(event, m.ChunkDone))
        return commands

    def _obey(self, command, resent, is_broken):
        match command:
            case e.Dispatch():
                assert resent or command.lease not in self.leases_seen, "a lease was issued twice"
                assert resent or command.worker not in self.tasks, "a worker got a second task"
                self.leases_seen.add(command.lease)
                self.tasks[command.worker] = command
            case e.Release():
                for worker, task in self.tasks.items() if is_broken else ():
                    if task.lease == command.lease and task.group:
                        self._leave_group(worker, [])
                self.tasks = {worker: task for worker, task in self.tasks.items() if task.lease != command.lease}
                self.writing = {worker: done for worker, done in self.writing.items() if done.lease != command.lease}
            case e.RemoveFromStore():
                self.store_files.discard(command.location)
            case e.Forget():
                self.store_files -= {each for each in self.store_files if each.startswith(f"{command.run}/")}

    def watching_grants(self, watch):
        """Within this block, `watch(run, workers)` is called just before the scheduler leases a run."""
        grant = leases.grant

        def watched(context, run, workers):
            watch(run, workers)
            grant(context, run, workers)

        return mock.patch.object(leases, "grant", watched)

    def records(self):
        runs = {run.key: run for runs in self.fleet.runs.values() for run in runs.values()}
        return _copy({"sweeps": self.fleet.sweeps, "runs": runs, "workers": self.fleet.workers})

    def assert_every_change_is_stored(self):
        assert _without_times(self.records()) == _without_times(self.stored)

    def restart(self):
        stored = {kind: _copy(list(records.values())) for kind, records in self.stored.items()}
        self.scheduler = Scheduler(Fleet("fleet", self.fleet.leases_issued, **stored), LEASE_SECONDS)
        return self.apply(e.Recovered())

    def lose_redis(self):
        """A new fleet reads the records back. Its workers have yet to report."""
        stored, self.tasks, self.writing = self.stored, {}, {}
        self.stored = {kind: {} for kind in stored}
        self.scheduler = Scheduler(Fleet("fleet", self.fleet.leases_issued), LEASE_SECONDS)
        for sweep in stored["sweeps"].values():
            if not sweep.deleted:
                self.apply(e.Restored(sweep, [run for key, run in stored["runs"].items() if key.sweep == sweep.id]))

    def new_runs(self, sweep, steps, bases=None, devices=None, peaks=None):
        first = len(self.fleet.runs.get(sweep, ())) + 1
        runs = [Run(m.RunKey(sweep, first + n), [bases[n] if bases else "base"], "start") for n in range(len(steps))]
        self.total_steps |= {run.key: total for run, total in zip(runs, steps, strict=True)}
        for n, run in enumerate(runs):
            run.devices = devices[n % len(devices)] if devices else 1
            self.peaks[run.key] = peaks[n % len(peaks)] if peaks else None
        return runs

    def new_configurations(self, sweep, steps, bases=None, devices=None, peaks=None):
        """A run for each of the sweep's seeds."""
        count = sweep.runs_per_trial
        runs = self.new_runs(sweep.id, [total for total in steps for _ in range(count)], bases, devices, peaks)
        for index, run in enumerate(runs if sweep.seeds else ()):
            first = runs[index - index % count]
            run.configuration, run.devices = first.key.run, first.devices
        return runs

    def add_seed(self, name, number):
        """Adds a seed to the run's configuration, as a spec that is submitted again does."""
        (run,) = self.new_runs(name, [self.total_steps[name, number]])
        earlier = self.fleet.runs[name]
        self.apply(e.Grouped(name, {each: each for each in earlier if earlier[each].configuration is None}))
        run.configuration, run.devices = earlier[number].configuration, earlier[number].devices
        self.apply(e.Resubmitted(name, self.fleet.sweeps[name], [run], set()))

    def submit(self, name, steps, chunks=4, bases=None, devices=None, peaks=None, **settings):
        """`devices` and `peaks` are repeated as often as the runs need. With `seeds`, `steps` is by configuration."""
        sweep = Sweep(name, name, "owner", chunks, {"eval_loss": "min"}, **settings)
        self.apply(e.Submitted(sweep, self.new_configurations(sweep, steps, bases, devices, peaks)))
        return self

    def resubmit(self, name, steps=(), unlisted=(), **settings):
        sweep = dataclasses.replace(self.fleet.sweeps[name], **settings)
        self.apply(e.Resubmitted(name, sweep, self.new_configurations(sweep, steps), set(unlisted)))

    def sample(self, devices=None):
        """Adds what the searches want. True if that was anything."""
        wanted = {id: self.fleet.trials_wanted(sweep) for id, sweep in self.fleet.sweeps.items()}
        for id, count in wanted.items():
            if count:
                runs = self.new_configurations(self.fleet.sweeps[id], [8] * count, devices=devices)
                self.apply(e.RunsAdded(id, runs, count))
        return any(wanted.values())

    def join(self, worker, memory=0, **info):
        defaults = {"device": "CPU", "network": "loopback", "session": str(next(self._numbers))}
        info = m.WorkerInfo(id=worker, name=worker, host=worker[0], **defaults | info)
        self.holdings[worker] = m.Holdings()
        self.apply(m.Heartbeat(worker=info, pid=next(self._numbers), memory=memory))
        return self

    def join_host(self, host, devices, memory=0, slots=1):
        """The workers are named as `a0`, or with slots as `a0.0` and `a0.1`."""
        for device in range(devices):
            for slot in range(slots):
                name = f"{host}{device}.{slot}" if slots > 1 else f"{host}{device}"
                self.join(name, memory, device="GPU" if memory else "CPU", device_id=f"{host}{device}", slots=slots)
        return self

    def ranks(self, worker):
        """The workers of the task that `worker` has, by rank."""
        return [member.worker for member in self.tasks[worker].group] or [worker]

    def vacate(self):
        """Each worker that is asked to vacate does. Returns their names."""
        asked = sorted(self.fleet.vacating)
        for worker in asked:
            self.holdings[worker] = m.Holdings()
            self.apply(m.Vacated(worker=worker))
        return asked

    def replace_child(self, worker):
        self.holdings[worker] = m.Holdings()
        self.apply(m.Heartbeat(worker=self.fleet.workers[worker].info, pid=next(self._numbers)))

    def pass_time(self, seconds, silent=(), idle=()):
        """Workers in `idle` have dropped their tasks. Returns what the scheduler then does."""
        self.now += seconds
        for id, worker in list(self.fleet.workers.items()):
            if id not in silent:
                busy = worker.lease.id if worker.lease and worker.lease.started and id not in idle else None
                saving = worker.saving.id if worker.saving and id not in idle else None
                self.apply(
                    m.Heartbeat(worker=worker.info, pid=worker.pid, lease=busy, saving=saving, problem=worker.problem)
                )
        return self.apply(e.Tick())

    def start(self, worker):
        """All the ranks of the worker's task start."""
        for rank in self.ranks(worker):
            self.apply(m.Started(lease=self.tasks[rank].lease))

    def fail(self, worker, cause):
        self.start(worker)
        self.finish_writing(worker)
        self.apply(m.ChunkFailed(lease=self.tasks[worker].lease, cause=cause, message="it broke"))

    def finish_writing(self, worker):
        if done := self.writing.pop(worker, None):
            if done.state.host is None:
                self.store_files.add(done.state.id)
            self.apply(done)

    def finish_chunk(self, worker, at_most=None, spill=False, loss=None, in_background=False, step_seconds=1):
        """Returns the report that ended the task, or that will after `finish_writing`. Any rank stands for a group."""
        self.start(worker)
        ranks = self.ranks(worker)
        for rank in ranks:
            self.finish_writing(rank)
        task = self.tasks[worker := ranks[0]]
        if task.only_model:
            self.apply(m.ModelWritten(lease=task.lease, step=task.state.step, location=f"model of {task.run}"))
            step, total = task.state.step, self.total_steps[task.run]
            if self.fleet.run(task.run).progress.evaluated_step != step:
                rows = [m.Row(step=step, at=self.now, values={"eval_loss": self.loss(task.run.run, step)})]
                self.apply(m.Progress(lease=task.lease, step=step, total_steps=total, rows=rows))
            held = [self.holdings[member.worker] for member in task.group]
            self.apply(done := m.ChunkDone(lease=task.lease, holdings_by_rank=held))
            return done
        start, total = task.state.step if task.state else 0, self.total_steps[task.run]
        if task.unsaved_state:
            assert (task.run, task.unsaved_state) in self.holdings[worker].live
            assert task.run not in task.evict
            start = int(task.unsaved_state.rpartition("-")[2])
        step = min(total, chunking.chunk_end(start, total, self.fleet.sweeps[task.run.sweep].chunks))
        rungs = [rung_step(share, total) for share in self.fleet.sweeps[task.run.sweep].rungs]
        step = min(step, start + (at_most or total), *(rung for rung in rungs if rung > start))
        self.now += (step - start) * step_seconds
        rows = [
            m.Row(step=step, at=self.now, values={"eval_loss": self.loss(task.run.run, step) if loss is None else loss})
        ]
        speed = self.seconds_per_step.get(task.run)
        self.apply(m.Progress(lease=task.lease, step=step, total_steps=total, rows=rows, seconds_per_step=speed))
        id = f"{task.run}/{task.lease}-{step}"
        state = m.Saved(id=id, step=step, host=None if spill else worker[0], location=id, bytes=1, checksum="")
        if task.group:
            self._meet(task, ranks)
        for rank in ranks:
            self._park(self.tasks[rank], id if step < total else None)
        model = f"model of {task.run}" if step == total else None
        done = m.ChunkDone(
            lease=task.lease,
            state=state,
            model=model,
            holdings=self.holdings[worker],
            holdings_by_rank=[self.holdings[member.worker] for member in task.group],
            peak_memory=self.peaks[task.run] if self.fleet.workers[worker].memory else None,
        )
        self.writing[worker] = done
        if in_background and not task.group:
            self.apply(m.StepsDone(lease=task.lease, step=step, state_id=id, holdings=done.holdings))
        else:
            self.finish_writing(worker)
        return done

    def _meet(self, task, ranks):
        """The ranks keep their process group, or form a new group and discard the runs of their old groups."""
        self.group_chunks += 1
        if any(self.holdings[rank].group != ranks for rank in ranks):
            self.groups_formed += 1
            for rank in ranks:
                self._leave_group(rank, ranks)
        self.group_rebuilds += bool(task.state) and (task.run, task.state.id) not in self.holdings[ranks[0]].live

    def _leave_group(self, worker, new_group):
        live = [(key, id) for key, id in self.holdings[worker].live if self.fleet.run(key).devices == 1]
        self.holdings[worker] = self.holdings[worker].model_copy(update={"live": live, "group": new_group})

    def _park(self, task, state_id):
        """A run's base takes half of its peak, and a parked run a twentieth."""
        before = self.holdings[task.worker]
        held = [entry for entry in before.live if entry[0] not in (task.run, *task.evict)]
        live = [*held, *[(task.run, state_id)] * bool(state_id)][-self.live :] if self.live else []
        parked = sum(self.peaks[key] or 0 for key, _ in live) // 20
        has_gpu = bool(self.fleet.workers[task.worker].memory)
        self.holdings[task.worker] = m.Holdings(
            live=live,
            base=self.fleet.run(task.run).models[0],
            group=before.group,
            memory=(parked + (self.peaks[task.run] or 0) // 2) * has_gpu,
            parked_memory=parked * has_gpu,
        )

    def copy(self, run):
        """The report of a janitor that has copied the run's snapshot."""
        self.store_files.add(run.saves.snapshot.id)
        return m.Checkpointed(run=run.key, checkpoint=run.saves.snapshot.model_copy(update={"host": None}))

    def run_janitors(self):
        for run in list(self.fleet.in_shm.values()):
            if run.saves.checkpoint_wanted:
                self.apply(self.copy(run))


class TimedSimulation(Simulation):
    """The workers train at the same time, on a clock that jumps from the end of one chunk to the end of the next.

    Each run has a speed of its own, up to `spread` times another's, and each chunk varies by a fifth around it.
    """

    def __init__(self, seed, spread=4):
        super().__init__()
        self._random, self._spread = random.Random(seed), spread
        self._ends_at = {}
        """By rank 0's lease."""
        self.busy_seconds = collections.Counter()
        """By sweep, summed over the devices."""

    def apply(self, event):
        """Skips the stored copy of the records, which would take most of the time."""
        commands = self.scheduler.apply(event, self.now)
        for command in commands:
            self._obey(command, resent=False, is_broken=False)
        return commands

    def finish_next_chunk(self):
        while self.vacate():
            pass
        leaders = [task for worker, task in self.tasks.items() if self.ranks(worker)[0] == worker]
        for task in [task for task in leaders if task.lease not in self._ends_at]:
            speed = self.seconds_per_step.setdefault(task.run, self._random.uniform(1, self._spread))
            steps = self.total_steps[task.run] / self.fleet.sweeps[task.run.sweep].chunks
            self._ends_at[task.lease] = self.now + speed * steps * self._random.uniform(0.8, 1.2)
        first = min(leaders, key=lambda task: self._ends_at[task.lease])
        for task in self.tasks.values():
            self.busy_seconds[task.run.sweep] += self._ends_at[first.lease] - self.now
        self.now = self._ends_at[first.lease]
        self.finish_chunk(first.worker, step_seconds=0)

    def busy_share(self):
        """Trains while the unfinished runs need at least twice the fleet, and returns the share of busy devices."""
        workers = len(self.fleet.workers)
        while sum(run.devices for runs in self.fleet.admitted.values() for run in runs.values()) >= 2 * workers:
            self.finish_next_chunk()
        return self.busy_seconds.total() / (self.now * workers)
