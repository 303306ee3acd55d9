"""The real scheduler with imaginary workers, and a stored copy of its records that only its changes update."""

import copy
import dataclasses
import itertools
from unittest import mock

from tunefleet_common.protocol import messages as m
from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import rung_step
from tunefleet_controller.scheduler import events as e
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.lifecycle import TRANSITIONS
from tunefleet_controller.scheduler.machine import Scheduler
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

LEASE_SECONDS = 30
CHECKPOINT_SECONDS = 300


def _set_if_allowed(run, name, value):
    """Sees each change of a run's state, also those that a later change within the same event hides."""
    if name == "state" and value != run.state:
        assert value in TRANSITIONS[run.state], f"a {run.state} run became {value}"
    object.__setattr__(run, name, value)


class Simulation:
    """A worker's name starts with its host's."""

    def __init__(self, live=100, loss=lambda run, step: 1.0):
        self.loss = loss
        self.scheduler = Scheduler(Fleet("fleet"), LEASE_SECONDS)
        self.now, self.live = 0.0, live
        self.tasks, self.total_steps, self.holdings = {}, {}, {}
        self.writing = {}
        """By worker, the report that will follow once its snapshot is written."""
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
        self.stored["sweeps"] |= {id: copy.deepcopy(self.fleet.sweeps[id]) for id in changes.sweeps}
        self.stored["runs"] |= {key: copy.deepcopy(self.fleet.run(key)) for key in changes.runs}
        for id in changes.workers:
            self.stored["workers"].pop(id, None)
            if id in self.fleet.workers:
                self.stored["workers"][id] = copy.deepcopy(self.fleet.workers[id])
        if isinstance(event, m.StepsDone):
            self.tasks = {worker: task for worker, task in self.tasks.items() if task.lease != event.lease}
        for command in commands:
            self._obey(command, resent=isinstance(event, e.Recovered))
        return commands

    def _obey(self, command, resent):
        match command:
            case e.Dispatch():
                assert resent or command.lease not in self.leases_seen, "a lease was issued twice"
                assert resent or command.worker not in self.tasks, "a worker got a second task"
                self.leases_seen.add(command.lease)
                self.tasks[command.worker] = command
            case e.Release():
                self.tasks = {worker: task for worker, task in self.tasks.items() if task.lease != command.lease}
                self.writing = {worker: done for worker, done in self.writing.items() if done.lease != command.lease}
            case e.RemoveFromStore():
                self.store_files.discard(command.location)
            case e.Forget():
                self.store_files -= {each for each in self.store_files if each.startswith(f"{command.run}/")}

    def records(self):
        runs = {run.key: run for runs in self.fleet.runs.values() for run in runs.values()}
        return copy.deepcopy({"sweeps": self.fleet.sweeps, "runs": runs, "workers": self.fleet.workers})

    def restart(self):
        stored = {kind: copy.deepcopy(list(records.values())) for kind, records in self.stored.items()}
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

    def new_runs(self, sweep, steps, bases=None):
        first = len(self.fleet.runs.get(sweep, ())) + 1
        runs = [Run(m.RunKey(sweep, first + n), [bases[n] if bases else "base"], "start") for n in range(len(steps))]
        self.total_steps |= {run.key: total for run, total in zip(runs, steps, strict=True)}
        return runs

    def submit(self, name, steps, chunks=4, bases=None, **settings):
        sweep = Sweep(name, name, "owner", chunks, {"eval_loss": "min"}, **settings)
        self.apply(e.Submitted(sweep, self.new_runs(name, steps, bases)))
        return self

    def resubmit(self, name, steps=(), unlisted=(), **settings):
        sweep = dataclasses.replace(self.fleet.sweeps[name], **settings)
        self.apply(e.Resubmitted(name, sweep, self.new_runs(name, steps), set(unlisted)))

    def sample(self):
        """Adds what the searches want. True if that was anything."""
        wanted = {id: self.fleet.trials_wanted(sweep) for id, sweep in self.fleet.sweeps.items()}
        for id, count in wanted.items():
            if count:
                self.apply(e.RunsAdded(id, self.new_runs(id, [8] * count), count))
        return any(wanted.values())

    def join(self, worker, memory=0):
        info = m.WorkerInfo(id=worker, name=worker, host=worker[0], device="CPU", session=str(next(self._numbers)))
        self.holdings[worker] = m.Holdings()
        self.apply(m.Heartbeat(worker=info, pid=next(self._numbers), memory=memory))
        return self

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
        self.apply(m.Started(lease=self.tasks[worker].lease))

    def fail(self, worker, cause):
        self.start(worker)
        self.finish_writing(worker)
        self.apply(m.ChunkFailed(lease=self.tasks[worker].lease, cause=cause, message="it broke"))

    def finish_writing(self, worker):
        if done := self.writing.pop(worker, None):
            if done.state.host is None:
                self.store_files.add(done.state.id)
            self.apply(done)

    def finish_chunk(self, worker, at_most=None, spill=False, loss=None, in_background=False):
        """A step takes a second. Returns the report that ended the task, or that will after `finish_writing`."""
        self.start(worker)
        self.finish_writing(worker)
        task = self.tasks[worker]
        if task.only_model:
            self.apply(m.ModelWritten(lease=task.lease, step=task.state.step, location=f"model of {task.run}"))
            step, total = task.state.step, self.total_steps[task.run]
            if self.fleet.run(task.run).progress.evaluated_step != step:
                rows = [m.Row(step=step, at=self.now, values={"eval_loss": self.loss(task.run.run, step)})]
                self.apply(m.Progress(lease=task.lease, step=step, total_steps=total, rows=rows))
            self.apply(done := m.ChunkDone(lease=task.lease))
            return done
        start, total = task.state.step if task.state else 0, self.total_steps[task.run]
        if task.unsaved_state:
            assert (task.run, task.unsaved_state) in self.holdings[worker].live
            assert task.run not in task.evict
            start = int(task.unsaved_state.rpartition("-")[2])
        step = min(total, chunking.chunk_end(start, total, self.fleet.sweeps[task.run.sweep].chunks))
        rungs = [rung_step(share, total) for share in self.fleet.sweeps[task.run.sweep].rungs]
        step = min(step, start + (at_most or total), *(rung for rung in rungs if rung > start))
        self.now += step - start
        rows = [
            m.Row(step=step, at=self.now, values={"eval_loss": self.loss(task.run.run, step) if loss is None else loss})
        ]
        self.apply(m.Progress(lease=task.lease, step=step, total_steps=total, rows=rows))
        id = f"{task.run}/{task.lease}-{step}"
        state = m.Saved(id=id, step=step, host=None if spill else worker[0], location=id, bytes=1, checksum="")
        held = [entry for entry in self.holdings[worker].live if entry[0] not in (task.run, *task.evict)]
        live = [*held, *[(task.run, id)] * (step < total)][-self.live :] if self.live else []
        self.holdings[worker] = m.Holdings(live=live, base=self.fleet.run(task.run).models[0])
        model = f"model of {task.run}" if step == total else None
        done = m.ChunkDone(lease=task.lease, state=state, model=model, holdings=self.holdings[worker])
        self.writing[worker] = done
        if in_background:
            self.apply(m.StepsDone(lease=task.lease, step=step, state_id=id, holdings=done.holdings))
        else:
            self.finish_writing(worker)
        return done

    def copy(self, run):
        """The report of a janitor that has copied the run's snapshot."""
        self.store_files.add(run.saves.snapshot.id)
        return m.Checkpointed(run=run.key, checkpoint=run.saves.snapshot.model_copy(update={"host": None}))

    def run_janitors(self):
        for run in list(self.fleet.in_shm.values()):
            if run.saves.checkpoint_wanted:
                self.apply(self.copy(run))
