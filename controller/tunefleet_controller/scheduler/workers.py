"""Keeps the workers' records: who is there, who is leaving, who has gone silent, and who must vacate its GPU."""

from tunefleet_common.protocol.messages import Heartbeat, Holdings, Leaving, Vacated
from tunefleet_controller.scheduler import health, leases
from tunefleet_controller.scheduler.context import Context, RequestedRestart
from tunefleet_controller.scheduler.events import Restart
from tunefleet_controller.scheduler.records import Worker


def on_heartbeat(context: Context, beat: Heartbeat) -> bool:
    """Returns whether the worker or its training process is new."""
    if _is_about_to_be_killed(context, beat):
        return False
    fleet, now = context.fleet, context.now
    known = fleet.workers.get(beat.worker.id)
    worker = known or fleet.workers.setdefault(beat.worker.id, Worker(beat.worker))
    is_new = known is None or (worker.info, worker.pid) != (beat.worker, beat.pid)
    if is_new:
        _on_new_process(context, worker, beat)
    if worker.problem != beat.problem:
        worker.problem = beat.problem
        fleet.touch_worker(worker)
    if worker.abandoned_lease not in (None, beat.lease):
        worker.abandoned_lease = None
        fleet.touch_worker(worker)
    worker.heard_at = now
    # A task may have to wait for the process to notice that its last lease is gone.
    if worker.lease and beat.lease and (beat.lease == worker.lease.id or not worker.lease.started):
        worker.lease.confirmed_at = now
    if worker.saving and worker.saving.id == beat.saving:
        worker.saving.confirmed_at = now
    return is_new


def _is_about_to_be_killed(context: Context, beat: Heartbeat) -> bool:
    """Whether the heartbeat is from a silent worker that is back before its supervisor has restarted it.

    When a host's network returns, the heartbeats can overtake the request. A task would then be lost with the process,
    and count as a crash of its run. The request can be lost too, so a process that lasts a lease time is accepted.
    """
    restart = context.requested_restarts.get(beat.worker.id)
    if restart is None or (restart.session, restart.pid) != (beat.worker.session, beat.pid):
        return False
    if restart.heard_again_at is None:
        restart.heard_again_at = context.now
    return context.now - restart.heard_again_at < context.lease_seconds


def _on_new_process(context: Context, worker: Worker, beat: Heartbeat) -> None:
    leases.take_back_all(context, worker, "Its training process died")
    if worker.info != beat.worker:  # Whoever restarted the worker may have repaired its device.
        worker.info, worker.leaving = beat.worker, False
        health.clear(context.fleet, worker)
    worker.pid = beat.pid
    worker.holdings, worker.is_empty = Holdings(), True
    worker.missed_a_task, worker.abandoned_lease = False, None
    worker.memory = beat.memory or worker.memory
    context.fleet.touch_worker(worker)


def on_leaving(context: Context, event: Leaving) -> None:
    fleet = context.fleet
    worker = fleet.workers.setdefault(event.worker.id, Worker(event.worker))
    worker.info, worker.leaving, worker.heard_at = event.worker, True, context.now
    fleet.touch_worker(worker)
    if worker.lease is None:
        return
    if any(lease.started for _, lease in leases.ranks(fleet, worker, worker.lease)):
        leases.interrupt(context, fleet.run(worker.lease.run))
    else:
        leases.abort(context, worker, worker.lease)


def remove(context: Context, worker: Worker) -> None:
    leases.take_back_all(context, worker, "Its worker went silent")
    del context.fleet.workers[worker.info.id]
    context.fleet.touch_worker(worker)


def check_deadlines(context: Context) -> None:
    cutoff = context.now - context.lease_seconds
    for worker in list(context.fleet.workers.values()):
        if worker.heard_at < cutoff:
            remove(context, worker)
            if worker.pid:  # The worker may be frozen and still hold its device.
                context.commands.append(Restart(worker.info.session))
                context.requested_restarts[worker.info.id] = RequestedRestart(worker.info.session, worker.pid)
        elif worker.lease and worker.lease.confirmed_at < cutoff:
            if worker.missed_a_task:
                context.commands.append(Restart(worker.info.session))
            worker.missed_a_task = not worker.missed_a_task
            leases.take_back(context, worker, "Its report was lost")
        elif worker.saving and worker.saving.confirmed_at < cutoff:
            leases.give_up_saving(context, worker)
        elif worker.vacating_since is not None and worker.vacating_since < cutoff:
            context.commands.append(Restart(worker.info.session))  # A new process holds nothing either.
            worker.vacating_since = context.now
            context.fleet.touch_worker(worker)


def on_recovered(context: Context) -> None:
    """Forgives the time for which the controller was away, and sends again the tasks that have not started."""
    for worker in context.fleet.workers.values():
        worker.heard_at = context.now
        if worker.vacating_since is not None:
            worker.vacating_since = context.now
            context.fleet.touch_worker(worker)
        for lease in worker.leases:
            lease.granted_at = lease.confirmed_at = context.now
            if not lease.started:
                leases.dispatch(context, worker, lease)


def ask_to_vacate(context: Context, ids: set[str]) -> None:
    """Asks these workers, and no others, to free their share of their GPU."""
    fleet = context.fleet
    for id in sorted(ids ^ fleet.vacating):
        fleet.workers[id].vacating_since = context.now if id in ids else None
        fleet.touch_worker(fleet.workers[id])


def on_vacated(context: Context, report: Vacated) -> None:
    if worker := context.fleet.workers.get(report.worker):
        worker.holdings, worker.is_empty = report.holdings, not worker.leases
        context.fleet.touch_worker(worker)
