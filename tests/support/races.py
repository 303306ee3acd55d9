"""Plays sweeps with `trainer: none` on the real scheduler, with made-up scores for each prompt."""

import numpy

from tunefleet_common.protocol import messages as m
from tunefleet_common.spec import chunking
from tunefleet_common.spec.policies import Racing
from tunefleet_common.statistics.racing import GROUPS
from tunefleet_controller.scheduler.events import Dispatch, Submitted
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.machine import Scheduler
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run

CHUNKS = 8


def look_at(scores):
    groups = numpy.arange(len(scores)) % GROUPS
    without_group = [scores[groups != group].mean() for group in range(GROUPS)]
    return m.Look(rows=str(len(scores)), score=scores.mean(), without_group=without_group)


def right_answers(accuracies, prompts, chance):
    """For each run, 1 or 0 for each prompt. Half of a run's luck with a prompt is shared with the other runs."""
    shared = chance.random(prompts)
    draws = [numpy.where(chance.random(prompts) < 0.5, shared, chance.random(prompts)) for _ in accuracies]
    return [(draw < accuracy).astype(float) for draw, accuracy in zip(draws, accuracies, strict=True)]


class Race:
    def __init__(self, scores, workers=2, **of_first_run):
        self.scores, self.scheduler, self.tasks = scores, Scheduler(Fleet("f"), lease_seconds=30), []
        runs = [Run(m.RunKey("s", number), ["m"], str(number), trains=False) for number in range(1, len(scores) + 1)]
        for name, value in of_first_run.items():
            setattr(runs[0], name, value)
        self.runs = runs
        self.apply(Submitted(Sweep("s", "s", "me", CHUNKS, {"eval_right": "max"}, prune=Racing()), runs))
        for number in range(workers):
            worker = m.WorkerInfo(id=str(number), name=str(number), host="h", device="CPU", session="s")
            self.apply(m.Heartbeat(worker=worker, pid=1))

    def apply(self, event):
        self.tasks += [command for command in self.scheduler.apply(event, 0) if isinstance(command, Dispatch)]

    def answer(self, task, is_done=True):
        run, scores = self.runs[task.run.run - 1], self.scores[task.run.run - 1]
        step = min(len(scores), chunking.chunk_end(run.step, len(scores), CHUNKS))
        rows = [m.Row(step=step, at=0, values={"eval_right": scores[:step].mean()})]
        look = look_at(scores[:step]) if 30 <= step < len(scores) else None
        self.apply(m.Started(lease=task.lease))
        self.apply(
            m.Progress(
                lease=task.lease, step=step, total_steps=len(scores), rows=rows, predictions=task.lease, look=look
            )
        )
        if is_done:
            self.apply(m.ChunkDone(lease=task.lease))

    def finish(self):
        while self.tasks:
            self.answer(self.tasks.pop(0))
        assert not self.scheduler.fleet.is_active("s")
        return [(run.state, run.step) for run in self.runs]
