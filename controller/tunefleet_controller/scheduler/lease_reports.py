"""Routes each report that a worker sends under a lease, and ends the lease when its task is over."""

from typing import assert_never

from tunefleet_common.protocol.messages import (
    ChunkDone,
    ChunkFailed,
    Holdings,
    LeaseReport,
    ModelWritten,
    Progress,
    Started,
    StateSaved,
    StepsDone,
)
from tunefleet_controller.scheduler import device_sharing, health, leases, reports, saves
from tunefleet_controller.scheduler.context import Context
from tunefleet_controller.scheduler.records import Lease, Worker
from tunefleet_controller.scheduler.run_record import SnapshotWrite


def on_report(context: Context, report: LeaseReport) -> None:
    fleet, now = context.fleet, context.now
    if (worker := fleet.holders.get(report.lease)) is None:
        return  # A late or repeated report: the run has moved on.
    (lease,) = (each for each in worker.leases if each.id == report.lease)
    if not _may_send(worker, lease, report):
        return
    if lease is worker.lease and not isinstance(report, Started):
        leases.give_up_saving(context, worker)  # A worker reports in order, so the end of any earlier lease was lost.
    run, sweep = fleet.run(lease.run), fleet.sweeps[lease.run.sweep]
    match report:
        case Started():
            lease.started, lease.confirmed_at = True, now
            worker.missed_a_task = False
            fleet.touch_worker(worker)
        case Progress():
            if lease.turn_against and lease.stepped_at is None and report.step > run.progress.reported_step:
                lease.stepped_at = now
                fleet.touch_worker(worker)
            if sweep.pauses or report.warnings or report.platform or any(row.step == 0 for row in report.rows):
                fleet.touch_sweep(sweep)
            context.commands += reports.on_progress(sweep, run, report, worker.info.host, lease.only_model)
        case StateSaved():
            _note_success(context, worker, lease)
            context.commands += saves.commit_state(run, report.state, now, checkpoint_due=True)
        case ModelWritten():
            context.commands += reports.on_model(run, report)
        case StepsDone() if lease is worker.saving:
            lease.is_in_last_step, worker.holdings = False, report.holdings
            fleet.touch_worker(worker)
        case StepsDone():
            leases.free_device(context, worker, lease)
            lease.is_in_last_step = report.is_early
            worker.saving, worker.holdings = lease, report.holdings
            lease.confirmed_at = now
            is_live = (run.key, report.state_id) in report.holdings.live
            run.saves.writing = SnapshotWrite(worker.info.id, report.state_id, report.step, is_live)
        case ChunkDone():
            _on_done(context, worker, lease, report)
        case ChunkFailed() if lease is worker.saving and not lease.is_in_last_step and report.cause != "disk":
            leases.give_up_saving(context, worker)
        case ChunkFailed():
            if lease is worker.lease:  # A later task may have changed what the worker holds.
                worker.holdings = report.holdings
            leases.abort(context, worker, lease)
            leases.count_failure(context, worker, lease, report.cause, report.message)
            fleet.touch_sweep(sweep)
        case _:
            assert_never(report)
    fleet.touch(run)


def _may_send(worker: Worker, lease: Lease, report: LeaseReport) -> bool:
    if lease is worker.saving:
        ends_last_step = isinstance(report, Progress | ModelWritten) or (
            isinstance(report, StepsDone) and not report.is_early
        )
        return isinstance(report, ChunkDone | ChunkFailed) or (lease.is_in_last_step and ends_last_step)
    if lease.rank:  # Rank 0 reports for the group, but any rank may give the task back for a fresh process.
        return isinstance(report, Started | ChunkFailed) or report == ChunkDone(lease=lease.id)
    return not (lease.group and isinstance(report, StepsDone))


def _on_done(context: Context, worker: Worker, lease: Lease, report: ChunkDone) -> None:
    fleet = context.fleet
    run, sweep = fleet.run(lease.run), fleet.sweeps[lease.run.sweep]
    if report.state or sweep.purpose != "train" or not run.trains:
        _note_success(context, worker, lease)
    if report.peak_memory is not None:
        device_sharing.note_peak(fleet, run, report.peak_memory)
    if lease.group:
        _note_ranks_holdings(leases.ranks(fleet, worker, lease), report.holdings_by_rank)
    elif lease is worker.lease:  # A later task may have changed what the worker holds.
        worker.holdings = report.holdings
    if report.span and sweep.deadline:
        reports.note_pace(sweep, run, report.span, context.now - lease.granted_at)
    leases.release(context, worker, lease)
    context.commands += reports.on_done(sweep, run, report, worker.info.host, context.now)
    fleet.touch_sweep(sweep)


def _note_ranks_holdings(ranks: list[tuple[Worker, Lease]], holdings: list[Holdings]) -> None:
    """With no holdings, the ranks have given the task back unstarted, and hold what they held."""
    for (worker, _), held in zip(ranks, holdings, strict=False):
        worker.holdings = held
    for worker, lease in ranks:
        if not (holdings or lease.interrupted):
            # One of the ranks is replacing its process. A task sent to it now would be lost, and break the group.
            worker.abandoned_lease = lease.id


def _note_success(context: Context, worker: Worker, lease: Lease) -> None:
    workers = [rank for rank, _ in leases.ranks(context.fleet, worker, lease)]
    run = context.fleet.run(lease.run)
    health.note_success(context.fleet, workers, run, context.now, shortest_pause=2 * context.lease_seconds)
