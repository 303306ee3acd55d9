"""Sweeps whose runs end with made-up results for each eval row, on a controller from `servers.running_controller`."""

from support.servers import SHA256, submit_rows
from tunefleet import choice
from tunefleet_common.protocol import messages as m
from tunefleet_common.protocol.predictions import RESAMPLES_DONE, Predictions, RowStatistics
from tunefleet_common.statistics.resampling import Prompts
from tunefleet_common.store import layout
from tunefleet_controller.sweeps.archiving import Archiver
from tunefleet_controller.sweeps.cleanup import StoreCleaner
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_gpuworker.tasks.resample import resampled

WORKER = m.WorkerInfo(id="w", name="here.cpu0", host="h", device="CPU", session="s")
_ROWS = {"upload": SHA256, "name": "rows"}


def predictions_of(losses, first_row=0, metric="eval_loss_per_token", **more):
    """Each row has a prompt of its own, and two tokens."""
    rows = range(first_row, first_row + len(losses))
    known = {
        "step": 8,
        "rows_key": f"{rows}",
        "prompts": [f"prompt {row}" for row in rows],
        "references": [f"reference {row}" for row in rows],
        "statistics": {metric: RowStatistics(values=[[2 * loss, 2] for loss in losses])},
    }
    return Predictions(**known | more)


def submit_runs(api, model, name, count, **more):
    """Returns the sweep's id. Run N has the learning rate N."""
    spec = {
        "data": {"train": _ROWS, "eval": _ROWS},
        "args": {"learning_rate": choice(*map(float, range(1, count + 1)))},
    }
    return submit_rows(api, model, name, trackers=[], **spec | more).raise_for_status().json()["id"]


def next_lease(api):
    api.controller.apply([m.Heartbeat(worker=WORKER, pid=1)])
    with api.controller.reading() as fleet:
        return fleet.workers[WORKER.id].lease


def evaluate(api, lease, predictions, values=None):
    """Reports an evaluation. By default its `eval_loss` is the loss per token."""
    if values is None:
        (statistics,) = predictions.statistics.values()
        values = {"eval_loss": sum(loss for loss, _ in statistics.values) / sum(n for _, n in statistics.values)}
    location, step = None, predictions.step if predictions else 8
    if predictions:
        location = layout.predictions(lease.run, step, lease.id)
        api.store.write(location, predictions.model_dump_json().encode())
    rows = [m.Row(step=step, at=step, values=values)]
    api.controller.apply([m.Progress(lease=lease.id, step=step, total_steps=8, rows=rows, predictions=location)])


def finish(api, predictions_by_run, values_by_run=None, has_models=False):
    """Acts as a worker that ends each waiting run in one chunk."""
    while lease := next_lease(api):
        run = lease.run.run
        evaluate(api, lease, predictions_by_run[run], (values_by_run or {}).get(run))
        if has_models:
            api.controller.apply([m.ModelWritten(lease=lease.id, step=8, location=layout.model(lease.run, 8, "lease"))])
        api.controller.apply([m.ChunkDone(lease=lease.id, model="nowhere")])
    api.controller.apply([m.Left(worker=WORKER.id)])


def run_creator_of(api):
    return RunCreator(api.controller, api.redis, api.home / "cache")


def archive(api, sweep_id):
    Archiver(api.controller, api.views, StoreCleaner(api.controller, run_creator_of(api)))(sweep_id, [])


def helpers(api):
    with api.controller.reading() as fleet:
        return [sweep.id for sweep in fleet.sweeps.values() if sweep.purpose == "resample" and not sweep.deleted]


def play_resampling(api, rows_by_run):
    """A run whose rows are None fails."""
    while lease := next_lease(api):
        with api.controller.reading() as fleet:
            values = rows_by_run[fleet.run(lease.run).parent]
        if values is None:
            api.controller.apply([m.ChunkFailed(lease=lease.id, cause="input", message="It raised.")])
            continue
        result = resampled(
            lambda rows, values=values: {"eval_own": sum(values[row] for row in rows) / len(rows)},
            Prompts(predictions_of(values).prompts),
        )
        api.store.write(layout.resampled(lease.run), result.model_dump_json().encode())
        row = m.Row(step=1, at=1, values={RESAMPLES_DONE: 500})
        api.controller.apply([m.Progress(lease=lease.id, step=1, total_steps=1, rows=[row])])
        api.controller.apply([m.ChunkDone(lease=lease.id)])
    api.controller.apply([m.Left(worker=WORKER.id)])
