"""Grants, interrupts and ends leases. Each rank of a group has a lease, and these begin and end together."""

from tunefleet_common.protocol.messages import FailureCause, Member
from tunefleet_common.spec.policies import Priority
from tunefleet_controller.scheduler import device_sharing, failures, holdings, priorities, steering
from tunefleet_controller.scheduler.context import Context
from tunefleet_controller.scheduler.events import Dispatch, Interrupt, Release
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Lease, Worker
from tunefleet_controller.scheduler.run_record import Run


def ranks(fleet: Fleet, worker: Worker, lease: Lease) -> list[tuple[Worker, Lease]]:
    """The workers and leases of the task that `lease` is for, by rank."""
    if not lease.group:
        return [(worker, lease)]
    workers = [fleet.holders[member.lease] for member in lease.group]
    return [(each, each.lease) for each in workers if each.lease]


def grant(context: Context, run: Run, workers: list[Worker]) -> None:
    """Leases the run to the workers, which are in the order of their ranks, and sends each its task."""
    fleet, first = context.fleet, workers[0]
    turn_against = priorities.highest_passed(fleet, fleet.sweeps[run.key.sweep].priority)
    leases = [_new_lease(context, run, worker, turn_against) for worker in workers]
    if len(workers) > 1:
        group = [
            Member(worker=worker.info.id, name=worker.info.name, lease=lease.id)
            for worker, lease in zip(workers, leases, strict=True)
        ]
        for lease in leases:
            lease.group = group
    if run.saves.snapshot and run.saves.snapshot.host != first.info.host:
        run.saves.snapshot = None  # The run moves to the new host through its checkpoint.
    run.progress.reported_step = run.latest_step
    run.turns += 1
    run.leased, run.times_passed_over = True, 0
    run.device_share = sum(lease.device_share for lease in leases)
    run.saves.is_moving = run.saves.is_stranded = False
    run.saves.writing = None
    if run.saves.unsaved_since is None:
        run.saves.unsaved_since = context.now
    fleet.touch(run)
    for worker, lease in zip(workers, leases, strict=True):
        dispatch(context, worker, lease)


def _new_lease(context: Context, run: Run, worker: Worker, turn_against: Priority | None) -> Lease:
    fleet = context.fleet
    fleet.leases_issued += 1
    lease = Lease(f"{fleet.id}-{fleet.leases_issued}", run.key, context.now, context.now)
    lease.only_model, lease.turn_against = not run.active, turn_against
    lease.unsaved_state = run.saves.writing.state_id if run.saves.writing else None
    siblings = fleet.topology.siblings(worker)
    if siblings and not device_sharing.must_run_alone(fleet, run, worker):
        lease.device_share = 1 / (len(siblings) + 1)
    for other in siblings:
        lease.had_company |= bool(other.lease or (other.holdings.memory and not other.is_empty))
        if other.lease and not other.lease.had_company:
            other.lease.had_company = True
            fleet.touch_worker(other)
    worker.lease, fleet.holders[lease.id] = lease, worker
    worker.is_empty = False
    fleet.touch_worker(worker)
    return lease


def dispatch(context: Context, worker: Worker, lease: Lease) -> None:
    fleet = context.fleet
    run, live = fleet.run(lease.run), holdings.live_runs(fleet, worker)
    evict = [key for key, state_id in worker.holdings.live if key not in live and state_id != lease.unsaved_state]
    context.commands.append(
        Dispatch(
            worker=worker.info.id,
            lease=lease.id,
            run=run.key,
            state=run.saved,
            only_model=lease.only_model,
            baseline=fleet.sweeps[run.key.sweep].baselines.get(run.start),
            evict=evict,
            unsaved_state=lease.unsaved_state,
            group=lease.group,
        )
    )


def interrupt(context: Context, run: Run, if_past: int = -1) -> None:
    """Has the run handed back at its next step, if the run is training and has reported a step past `if_past`."""
    for worker in context.fleet.holders.values() if run.progress.reported_step > if_past else ():
        lease = worker.lease
        if lease and lease.run == run.key and not lease.interrupted and not lease.only_model:
            lease.interrupted = True
            context.fleet.touch_worker(worker)
            context.commands.append(Interrupt(lease.id))


def free_device(context: Context, worker: Worker, lease: Lease) -> None:
    fleet = context.fleet
    worker.lease = None
    sweep, seconds = fleet.sweeps[lease.run.sweep], (context.now - lease.granted_at) * lease.device_share
    sweep.seconds_served += seconds
    sweep.device_seconds += max(0, seconds)  # The clock starts anew at a reboot.
    fleet.touch_worker(worker)
    fleet.changes.sweeps.add(lease.run.sweep)


def release(context: Context, worker: Worker, lease: Lease) -> Run:
    """Ends one of the worker's leases, with those of the other ranks, and returns its run."""
    fleet = context.fleet
    run = fleet.run(lease.run)
    for holder, held in ranks(fleet, worker, lease):
        if held is holder.lease:
            free_device(context, holder, held)
        else:
            holder.saving = run.saves.writing = None
            fleet.touch_worker(holder)
        del fleet.holders[held.id]
        context.commands.append(Release(held.id))
    run.leased = any(other.run == run.key for other in worker.leases)
    fleet.touch(run)
    return run


def abort(context: Context, worker: Worker, lease: Lease) -> None:
    """Ends a task that has not come to its end. A group's ranks then end their processes, and so their process group.

    A task sent to such a rank would be lost with the process, and would break the next group in turn.
    """
    for holder, held in ranks(context.fleet, worker, lease) if lease.group else ():
        holder.holdings = holdings.without_group(context.fleet, holder.holdings)
        holder.abandoned_lease = held.id if held.started else None
    release(context, worker, lease)


def take_back(context: Context, worker: Worker, reason: str) -> None:
    if lease := worker.lease:
        abort(context, worker, lease)
        # A run is not to blame for a task that never began, or for a worker that was told to leave.
        if lease.started and not worker.leaving:
            advice = "Look for a crash or a lack of memory in its log."
            count_failure(context, worker, lease, "crash", f"{reason}, on {worker.info.name}. {advice}")


def give_up_saving(context: Context, worker: Worker) -> None:
    """Drops the lease of an unfinished snapshot. The run is not blamed: the next task may have caused the fault."""
    if worker.saving:
        run = release(context, worker, worker.saving)
        run.saves.must_write_alone = True
        run.failures.retries += not run.leased


def take_back_all(context: Context, worker: Worker, reason: str) -> None:
    give_up_saving(context, worker)
    take_back(context, worker, reason)


def count_failure(context: Context, worker: Worker, lease: Lease, cause: FailureCause, message: str) -> None:
    """Applies the failure of a lease that has ended to its run, its sweep and its worker."""
    fleet = context.fleet
    run, sweep = fleet.run(lease.run), fleet.sweeps[lease.run.sweep]
    if cause == "missing" and not failures.may_yet_return(run, context.now, context.lease_seconds):
        cause = "state"
    context.commands += failures.on_failure(fleet, worker, lease, cause, message, context.now)
    if run.state == "failed" and sweep.fail_fast:
        steering.stop_sweep(fleet, sweep, f"run {run.key.run} failed, and the spec has fail_fast")
