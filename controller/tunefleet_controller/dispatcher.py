"""Turns the scheduler's dispatches into Celery tasks."""

from typing import Any

from celery import Celery
from kombu import Connection, Producer
from kombu.transport import virtual
from kombu.utils import json

from tunefleet_common.protocol import broker
from tunefleet_common.protocol.messages import ChunkTask, PartialLooks
from tunefleet_common.spec import chunking
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Cadence, Every, Plateau, Racing
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler import selection
from tunefleet_controller.scheduler.events import Dispatch
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run


def _part(sweep: Sweep, run: Run, command: Dispatch) -> str:
    """The task's label in Flower, shown beside its sweep and run."""
    if sweep.purpose != "train":
        return f"to {sweep.purpose}"
    if run.is_baseline:
        return "a baseline"
    if command.only_model:
        return "writing its model"
    if run.progress.total_steps is None:
        return "chunk 1"
    done = chunking.chunks_done(run.progress.reported_step, run.progress.total_steps, sweep.chunks)
    return f"chunk {done + 1} of {min(sweep.chunks, run.progress.total_steps)}"


def _cadence(sweep: Sweep, run: Run) -> Cadence:
    """With rounds, the looks take the place of the default evaluations, unless these choose the run's best model."""
    if sweep.has_rounds and not run.pruning.is_exempt and sweep.cadence.evaluate == Every() and sweep.select == "last":
        return sweep.cadence.model_copy(update={"evaluate": None})
    return sweep.cadence


def _may_report_early(fleet: Fleet, run: Run, config: RunConfig, command: Dispatch) -> bool:
    """Not where the last step may change what the next task can be: its best score, its process or its memory."""
    worker = fleet.workers.get(command.worker)
    has_device_alone = worker is not None and worker.info.slots == 1 and not command.group
    selects_best = fleet.sweeps[run.key.sweep].select == "best"
    return has_device_alone and not (selects_best or run.saves.must_write_alone or config.runs_foreign_code)


class _Outbox(virtual.Channel):
    """Keeps each message in the form in which kombu's Redis transport would push it."""

    message: str

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self.message = json.dumps(message)


class _Transport(virtual.Transport):
    Channel = _Outbox


class Dispatcher:
    """Has Celery serialize each task without sending it.

    The controller pushes the messages within its commit, which saves one fsync of Redis's file for each task.
    """

    def __init__(self, celery: Celery) -> None:
        self._celery, self._connection = celery, Connection(transport=_Transport)
        self._producer = Producer(self._connection.default_channel, auto_declare=False)

    def message(self, fleet: Fleet, definitions: Definitions, command: Dispatch) -> tuple[str, str]:
        """Returns the name of the worker's queue, and the message to push onto that queue."""
        sweep, run = fleet.sweeps[command.run.sweep], fleet.run(command.run)
        config = definitions.resolved(command.run)
        task = ChunkTask(
            lease=command.lease,
            turn=run.turns,
            purpose=sweep.purpose,
            run=command.run,
            config=config,
            chunks=sweep.chunks,
            rungs=[] if run.pruning.is_exempt else sweep.rungs,
            partial_looks=PartialLooks(metric=sweep.metric, rows=sweep.partial_rows) if sweep.partial_rows else None,
            judged_at_evaluations=isinstance(sweep.prune, Plateau) and not run.pruning.is_exempt,
            cadence=_cadence(sweep, run),
            state=command.state,
            weights=run.origin if run.begins == "weights" else None,
            only_length=run.is_being_measured,
            only_model=command.only_model,
            baseline=command.baseline,
            evict=command.evict,
            needs_whole_gpu=run.failures.needs_whole_gpu,
            unsaved_state=command.unsaved_state,
            must_write_alone=run.saves.must_write_alone,
            may_report_early=_may_report_early(fleet, run, config, command),
            is_evaluated=run.progress.evaluated_step == run.step,
            model=run.model_to_score,
            predictions=None if run.trains else run.progress.predictions,
            races_by=sweep.metric if isinstance(sweep.prune, Racing) and not run.is_baseline else None,
            select_by=selection.objective_of(sweep, run),
            best_score=run.best.logged.metrics.get(sweep.metric) if run.best else None,
            group=command.group,
        )
        label = f"sweep {sweep.name}, run {command.run.run}, {_part(sweep, run, command)}"
        if task.group:
            label += f", rank {task.rank} of {len(task.group)}"
        self._celery.send_task(
            broker.CHUNK_TASK,
            args=[task.model_dump_json()],
            argsrepr=label,
            queue=(queue := broker.queue_name(command.worker)),
            ignore_result=True,
            producer=self._producer,
            declare=[],
            retry=False,
        )
        return queue, self._producer.channel.message
