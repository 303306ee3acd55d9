"""The real scheduler and the real planning of rounds, on imaginary workers whose runs follow given curves."""

import collections
import random

from support.simulation import Simulation
from tunefleet_common.protocol import messages as m
from tunefleet_common.spec import chunking, looks
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import rung_step
from tunefleet_controller.rounds import planner
from tunefleet_controller.scheduler import events as e
from tunefleet_controller.scheduler.records import Deadline, Sweep

NAME = "sweep"


def config(args=None, lora=None):
    data = {"train": {"upload": "0" * 64, "name": "rows"}}
    return RunConfig.model_validate(
        {"trainer": "sft", "model": {"name": "base"}, "data": data, "args": args or {}, "lora": lora}
    )


def rates(count):
    return [config({"learning_rate": 1e-5 * 1.1**index}) for index in range(count)]


def by_rate(count):
    """Curves that fall, and the faster the nearer a configuration is to two thirds of the grid."""
    return lambda index, step, rows: 2 - (1 - abs(index / count - 0.68)) * step / (200 + step)


class Replay(Simulation):
    """One sweep. `score(configuration, step, rows)` gives its curves, where `rows` is None for all the eval rows.

    A configuration is its index in `configs`. A step takes `step_seconds(configuration)`, varied by up to `jitter`.
    """

    def __init__(self, configs, steps, score, workers=1, step_seconds=lambda _: 1, jitter=0, seed=0, **settings):
        super().__init__()
        devices = settings.pop("devices", None)
        self.configs, self.score, self.step_seconds, self.jitter = configs, score, step_seconds, jitter
        self.steps = steps if isinstance(steps, list) else [steps] * len(configs)
        self.diverges_at = {}
        """By configuration."""
        self.steps_trained, self.rounds, self.models_written = 0, [], []
        self._random, self._ends_at, self._began_at = random.Random(seed), {}, {}
        for number in range(workers):
            self.join(f"a{number}")
        sweep = self.settings(Sweep(NAME, NAME, "owner", 8, {"eval_loss": "min"}, **settings))
        drawn = len(configs) - sweep.trials_left
        self.apply(e.Submitted(sweep, self.new_configurations(sweep, self.steps[:drawn], devices=devices)))

    def settings(self, sweep):
        """Adds what the controller works out at a submit."""
        sweep.partial_rows = looks.rows_at_looks(sweep.metric) if sweep.has_rounds else {}
        ends_at = sweep.budget and sweep.budget.deadline(self.now)
        sweep.deadline = Deadline(self.now, ends_at) if ends_at else None
        return sweep

    @property
    def sweep(self):
        return self.fleet.sweeps[NAME]

    @property
    def runs(self):
        return self.fleet.runs[NAME]

    def index_of(self, key):
        return (key.run - 1) // self.sweep.runs_per_trial

    def completed(self):
        """The configurations that have completed."""
        return sorted({self.index_of(run.key) for run in self.runs.values() if run.state == "completed"})

    def counts(self):
        """By share, how many runs have reached that share of their steps."""
        reached = collections.Counter(rung for run in self.runs.values() for rung in run.pruning.rung_scores)
        return [reached[look] for look in looks.LOOKS] + [sum(run.state == "completed" for run in self.runs.values())]

    def _config_of(self, key):
        """Runs of different lengths differ in their epochs."""
        plain = self.configs[self.index_of(key)]
        return plain.model_copy(update={"args": plain.args | {"num_train_epochs": self.total_steps[key]}})

    def plan(self):
        """Does what the controller's follower does. True if that was anything."""
        situation = planner.situation_of(self.fleet, self.sweep, self._config_of, self.now)
        decision = situation and planner.decide(situation)
        if isinstance(decision, planner.Draw):
            drawn, count = len(self.configs) - self.sweep.trials_left, decision.configurations
            self.apply(e.RunsAdded(NAME, self.new_configurations(self.sweep, self.steps[drawn : drawn + count]), count))
        elif decision:
            self.apply(decision)
        if decision:
            self.rounds.append(decision)
        return bool(decision)

    def go(self, until=lambda: False):
        """Trains until the sweep has ended, or until `until()` holds."""
        while not until():
            if self.plan():
                continue
            if not self.tasks:
                assert not self.fleet.is_active(NAME), "the sweep is stuck"
                break
            self.finish_next_task()
        return self

    def finish_next_task(self):
        for task in [task for task in self.tasks.values() if task.lease not in self._ends_at]:
            start, end = self._steps_of(task)
            speed = self.step_seconds(self.index_of(task.run)) * (1 + self._random.uniform(-self.jitter, self.jitter))
            self._began_at[task.lease], self._ends_at[task.lease] = self.now, self.now + (end - start) * speed
        for lease in [worker.lease for worker in self.fleet.workers.values() if worker.lease]:
            if lease.interrupted:  # The run is handed back at once, with nothing gained.
                self.start(self.fleet.holders[lease.id].info.id)
                self.apply(m.ChunkDone(lease=lease.id))
                return
        task = min(self.tasks.values(), key=lambda task: self._ends_at[task.lease])
        self.now = max(self.now, self._ends_at[task.lease])
        self.start(task.worker)
        start, end = self._steps_of(task)
        if start < self.diverges_at.get(self.index_of(task.run), 0) <= end:
            self.steps_trained += self.diverges_at[self.index_of(task.run)] - start
            self._report(task, self.diverges_at[self.index_of(task.run)], {})
            self.apply(m.ChunkFailed(lease=task.lease, cause="diverged", message="its loss was not finite"))
        elif self.fleet.run(task.run).is_being_measured:
            self._report(task, 0, {})
            self.apply(m.ChunkDone(lease=task.lease))
        elif task.only_model:
            self.models_written.append(task.run.run)
            self.apply(m.ModelWritten(lease=task.lease, step=end, location=f"model of {task.run}"))
            self._report(task, end, {"eval_loss": self.score(self.index_of(task.run), end, None)})
            self.apply(m.ChunkDone(lease=task.lease))
        else:
            self._train(task, start, end)

    def _rungs(self, task):
        """By step."""
        total, rungs = self.total_steps[task.run], collections.defaultdict(list)
        for rung in () if self.fleet.run(task.run).pruning.is_exempt else self.sweep.rungs:
            rungs[rung_step(rung, total)].append(rung)
        return rungs

    def _steps_of(self, task):
        start, total = task.state.step if task.state else 0, self.total_steps[task.run]
        ends = [chunking.chunk_end(start, total, self.sweep.chunks), *(end for end in self._rungs(task) if end > start)]
        return start, start if task.only_model or self.fleet.run(task.run).is_being_measured else min(ends)

    def _train(self, task, start, end):
        index, is_last, values = self.index_of(task.run), end == self.total_steps[task.run], {}
        for rows in [None] if is_last else map(self.sweep.partial_rows.get, self._rungs(task)[end]):
            values[looks.partial_name("eval_loss", rows) if rows else "eval_loss"] = self.score(index, end, rows)
        self.steps_trained += end - start
        self._report(task, end, values)
        began, id = self._began_at[task.lease], f"{task.run}/{task.lease}"
        times = {"first_step_at": began, "last_step_at": self.now, "step_seconds": self.now - began}
        done = m.ChunkDone(
            lease=task.lease,
            state=m.Saved(id=id, step=end, host="a", location=id, bytes=1, checksum=""),
            span=m.ChunkSpan(worker=task.worker, from_step=start, to_step=end, **times),
            model=f"model of {task.run}" if is_last else None,
        )
        self.apply(done)

    def _report(self, task, step, values):
        rows = [m.Row(step=step, at=self.now, values=values)]
        self.apply(m.Progress(lease=task.lease, step=step, total_steps=self.total_steps[task.run], rows=rows))
