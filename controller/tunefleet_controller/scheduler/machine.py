"""The scheduler's state machine: handles workers, leases and time. The sibling modules change the runs."""

import math
from typing import assert_never

from tunefleet_common.protocol.messages import (
    Checkpointed,
    CheckpointFailed,
    ChunkDone,
    ChunkFailed,
    FailureCause,
    Heartbeat,
    Holdings,
    HostAlive,
    LeaseReport,
    Leaving,
    Left,
    ModelWritten,
    Progress,
    SnapshotLost,
    Started,
    StateSaved,
    StepsDone,
)
from tunefleet_controller.scheduler import failures, health, placement, pruning, reports, saves, steering
from tunefleet_controller.scheduler.events import (
    CheckpointNow,
    Command,
    Dispatch,
    Event,
    Interrupt,
    Recovered,
    Release,
    Restart,
    Steering,
    Tick,
)
from tunefleet_controller.scheduler.hosts import Hosts
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Lease, Worker
from tunefleet_controller.scheduler.run_record import Run, SnapshotWrite


class Scheduler:
    def __init__(self, fleet: Fleet, lease_seconds: float) -> None:
        self.fleet = fleet
        self._lease_seconds = lease_seconds
        self._now = 0.0
        self._commands: list[Command] = []
        self._hosts = Hosts(fleet, lease_seconds)

    def apply(self, event: Event, now: float) -> list[Command]:
        """Changes the fleet's records, and returns the commands to carry out once the records are stored."""
        self._now, self._commands = now, []
        match event:
            case Heartbeat():
                self._on_heartbeat(event)
            case HostAlive():
                self._hosts.note_alive(event.host, now)
            case Leaving():
                self._on_leaving(event)
            case Left():
                if worker := self.fleet.workers.get(event.worker):
                    self._remove(worker)
                    self._hosts.note_left(worker.info.host)
            case Checkpointed() | CheckpointFailed() | SnapshotLost():
                if run := self.fleet.find(event.run):
                    self._commands += saves.on_janitors_report(run, event, now)
                    self.fleet.touch(run)
            case CheckpointNow():
                run = self.fleet.run(event.run)
                run.saves.checkpoint_due_at = run.progress.reported_step if run.leased else run.step
                self._interrupt(run, if_past=run.step)
                self.fleet.touch(run)
            case Tick():
                self._on_tick()
            case Recovered():
                self._on_recovered()
            case _ if isinstance(event, Steering):
                steering.steer(self.fleet, event)
                swept = event.sweep if isinstance(event.sweep, str) else event.sweep.id
                pruning.review(self.fleet, self.fleet.sweeps[swept], [*self.fleet.admitted.get(swept, {}).values()])
            case _:
                self._on_lease_report(event)
        self._follow_up()
        while self._place_next():
            self._follow_up()
        return self._commands

    def _place_next(self) -> bool:
        if chosen := placement.next_placement(self.fleet):
            self._place(*chosen)
        elif run := placement.next_move(self.fleet):
            run.saves.is_moving = True
            self.fleet.touch(run)
        return bool(chosen or run)

    def _place(self, worker: Worker, run: Run) -> None:
        if run.saves.snapshot and run.saves.snapshot.host != worker.info.host and not run.checkpointed:
            # The snapshot is stranded. The checkpoint's step gives the run another place in the queue.
            run.saves.snapshot = None
            self.fleet.touch(run)
        else:
            self._grant(worker, run)

    def _follow_up(self) -> None:
        """Settles the changed runs and reviews their pruning, and repeats until no run changes."""
        while self.fleet.unsettled:
            runs, self.fleet.unsettled = self.fleet.unsettled, {}
            for run in runs.values():
                self._settle(run)
            for sweep in dict.fromkeys(key.sweep for key in runs):
                changed = [run for run in runs.values() if run.key.sweep == sweep]
                pruning.review(self.fleet, self.fleet.sweeps[sweep], changed)

    def _settle(self, run: Run) -> None:
        if run.active:
            run.state = "running" if run.leased else "waiting"
        elif run.leased:
            self._interrupt(run)
        elif run.state == "deleted":
            self._commands += saves.purge(run)
        elif run.state == "completed":
            self._commands += saves.drop_outdated(run)
        self._settle_saves(run)
        if (sweep := self.fleet.sweeps[run.key.sweep]).purpose == "train":
            saves.rewind(sweep, run)
            if saves.warn_of_loss(sweep, run):
                self.fleet.touch_sweep(sweep)
        self.fleet.index(run)

    def _settle_saves(self, run: Run) -> bool:
        every = self.fleet.sweeps[run.key.sweep].cadence.checkpoint
        return saves.settle(run, self._now, every.seconds if every else None)

    def _interrupt(self, run: Run, if_past: int = -1) -> None:
        """Has the run handed back at its next step, if the run is training and has reported a step past `if_past`."""
        for worker in self.fleet.holders.values() if run.progress.reported_step > if_past else ():
            lease = worker.lease
            if lease and lease.run == run.key and not lease.interrupted and not lease.only_model:
                lease.interrupted = True
                self.fleet.touch_worker(worker)
                self._commands.append(Interrupt(lease.id))

    # Workers

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        worker = self.fleet.workers.get(beat.worker.id)
        if worker is None or (worker.info, worker.pid) != (beat.worker, beat.pid):
            worker = self.fleet.workers.setdefault(beat.worker.id, Worker(beat.worker))
            self._take_back_all(worker, "Its training process died")
            if worker.info != beat.worker:  # Whoever restarted the worker may have repaired its device.
                worker.leaving = False
                health.clear(self.fleet, worker)
            worker.info, worker.pid = beat.worker, beat.pid
            worker.holdings = Holdings()
            worker.missed_a_task = False
            worker.memory = beat.memory or worker.memory
            self.fleet.touch_worker(worker)
            self._hosts.review(self._now)
        if worker.problem != beat.problem:
            worker.problem = beat.problem
            self.fleet.touch_worker(worker)
        worker.heard_at = self._now
        # A task may have to wait for the process to notice that its last lease is gone.
        if worker.lease and beat.lease and (beat.lease == worker.lease.id or not worker.lease.started):
            worker.lease.confirmed_at = self._now
        if worker.saving and worker.saving.id == beat.saving:
            worker.saving.confirmed_at = self._now

    def _on_leaving(self, event: Leaving) -> None:
        worker = self.fleet.workers.setdefault(event.worker.id, Worker(event.worker))
        worker.info, worker.leaving, worker.heard_at = event.worker, True, self._now
        self.fleet.touch_worker(worker)
        if worker.lease and worker.lease.started:
            self._interrupt(self.fleet.run(worker.lease.run))
        elif worker.lease:
            self._release(worker, worker.lease)

    def _remove(self, worker: Worker) -> None:
        self._take_back_all(worker, "Its worker went silent")
        del self.fleet.workers[worker.info.id]
        self.fleet.touch_worker(worker)

    # Time

    def _on_tick(self) -> None:
        cutoff = self._now - self._lease_seconds
        for worker in list(self.fleet.workers.values()):
            if worker.heard_at < cutoff:
                self._remove(worker)
                if worker.pid:  # The worker may be frozen and still hold its device.
                    self._commands.append(Restart(worker.info.session))
            elif worker.lease and worker.lease.confirmed_at < cutoff:
                if worker.missed_a_task:
                    self._commands.append(Restart(worker.info.session))
                worker.missed_a_task = not worker.missed_a_task
                self._take_back(worker, "Its report was lost")
            elif worker.saving and worker.saving.confirmed_at < cutoff:
                self._give_up_saving(worker)
        self._hosts.review(self._now)
        self._end_pauses(self._now)
        for run in list(self.fleet.in_shm.values()):
            if self._settle_saves(run):
                self.fleet.touch(run)

    def _end_pauses(self, due_by: float) -> None:
        for sweep in self.fleet.sweeps.values():
            for pause in sweep.pauses.values():
                if pause.end_if_due(due_by):
                    self.fleet.touch_sweep(sweep)
        for worker in self.fleet.workers.values():
            if worker.pause.end_if_due(due_by):
                self.fleet.touch_worker(worker)

    def _on_recovered(self) -> None:
        for runs in self.fleet.admitted.values():
            for run in runs.values():
                if run.saves.unsaved_since is not None:  # The clock starts anew at a reboot.
                    run.saves.unsaved_since = min(run.saves.unsaved_since, self._now)
        self._end_pauses(math.inf)
        self._hosts.note_recovered(self._now)
        for worker in self.fleet.workers.values():
            worker.heard_at = self._now
            for lease in worker.leases:
                lease.granted_at = lease.confirmed_at = self._now
                if not lease.started:
                    self._dispatch(worker, lease)

    # Leases

    def _grant(self, worker: Worker, run: Run) -> None:
        self.fleet.leases_issued += 1
        lease = Lease(f"{self.fleet.id}-{self.fleet.leases_issued}", run.key, self._now, self._now)
        lease.only_model = not run.active
        lease.unsaved_state = run.saves.writing.state_id if run.saves.writing else None
        worker.lease, self.fleet.holders[lease.id] = lease, worker
        self.fleet.touch_worker(worker)
        if run.saves.snapshot and run.saves.snapshot.host != worker.info.host:
            run.saves.snapshot = None  # The run moves to the new host through its checkpoint.
        run.progress.reported_step = run.latest_step
        run.turns += 1
        run.leased = True
        run.saves.is_moving = run.saves.is_stranded = False
        run.saves.writing = None
        if run.saves.unsaved_since is None:
            run.saves.unsaved_since = self._now
        self.fleet.touch(run)
        self._dispatch(worker, lease)

    def _dispatch(self, worker: Worker, lease: Lease) -> None:
        run, live = self.fleet.run(lease.run), placement.live_runs(self.fleet, worker)
        baseline = self.fleet.sweeps[run.key.sweep].baselines.get(run.start)
        evict = [key for key, state_id in worker.holdings.live if key not in live and state_id != lease.unsaved_state]
        self._commands.append(
            Dispatch(
                worker.info.id, lease.id, run.key, run.saved, lease.only_model, baseline, evict, lease.unsaved_state
            )
        )

    def _free_device(self, worker: Worker, lease: Lease) -> None:
        worker.lease = None
        self.fleet.sweeps[lease.run.sweep].seconds_served += self._now - lease.granted_at
        self.fleet.touch_worker(worker)
        self.fleet.changes.sweeps.add(lease.run.sweep)

    def _release(self, worker: Worker, lease: Lease) -> Run:
        """Ends one of the worker's leases, and returns its run."""
        run = self.fleet.run(lease.run)
        if lease is worker.lease:
            self._free_device(worker, lease)
        else:
            worker.saving = run.saves.writing = None
            self.fleet.touch_worker(worker)
        del self.fleet.holders[lease.id]
        self._commands.append(Release(lease.id))
        run.leased = any(other.run == run.key for other in worker.leases)
        self.fleet.touch(run)
        return run

    def _take_back(self, worker: Worker, reason: str) -> None:
        if lease := worker.lease:
            self._release(worker, lease)
            # A run is not to blame for a task that never began, or for a worker that was told to leave.
            if lease.started and not worker.leaving:
                advice = "Look for a crash or a lack of memory in its log."
                self._on_failure(worker, lease, "crash", f"{reason}, on {worker.info.name}. {advice}")

    def _give_up_saving(self, worker: Worker) -> None:
        """Drops the lease of an unfinished snapshot. The run is not blamed: the next task may have caused the fault."""
        if worker.saving:
            run = self._release(worker, worker.saving)
            run.saves.must_write_alone = True
            run.failures.retries += not run.leased

    def _take_back_all(self, worker: Worker, reason: str) -> None:
        self._give_up_saving(worker)
        self._take_back(worker, reason)

    def _on_failure(self, worker: Worker, lease: Lease, cause: FailureCause, message: str) -> None:
        run, sweep = self.fleet.run(lease.run), self.fleet.sweeps[lease.run.sweep]
        if cause == "missing" and not failures.may_yet_return(run, self._now, self._lease_seconds):
            cause = "state"
        self._commands += failures.on_failure(self.fleet, worker, lease, cause, message, self._now)
        if run.state == "failed" and sweep.fail_fast:
            steering.stop_sweep(self.fleet, sweep, f"run {run.key.run} failed, and the spec has fail_fast")

    def _on_lease_report(self, report: LeaseReport) -> None:
        if (worker := self.fleet.holders.get(report.lease)) is None:
            return  # A late or repeated report: the run has moved on.
        (lease,) = (each for each in worker.leases if each.id == report.lease)
        if lease is worker.saving and not isinstance(report, ChunkDone | ChunkFailed):
            return
        if lease is worker.lease and not isinstance(report, Started):
            self._give_up_saving(worker)  # A worker reports in order, so the end of any earlier lease was lost.
        run, sweep = self.fleet.run(lease.run), self.fleet.sweeps[lease.run.sweep]
        match report:
            case Started():
                lease.started, lease.confirmed_at = True, self._now
                worker.missed_a_task = False
                self.fleet.touch_worker(worker)
            case Progress():
                if sweep.pauses or report.warnings or report.platform or any(row.step == 0 for row in report.rows):
                    self.fleet.touch_sweep(sweep)
                self._commands += reports.on_progress(sweep, run, report, worker.info.host, lease.only_model)
            case StateSaved():
                self._note_success(worker, run)
                self._commands += saves.commit_state(run, report.state, self._now, checkpoint_due=True)
            case ModelWritten():
                self._commands += reports.on_model(run, report)
            case StepsDone():
                self._free_device(worker, lease)
                worker.saving, worker.holdings = lease, report.holdings
                lease.confirmed_at = self._now
                is_live = (run.key, report.state_id) in report.holdings.live
                run.saves.writing = SnapshotWrite(worker.info.id, report.state_id, report.step, is_live)
            case ChunkDone():
                if report.state or sweep.purpose != "train":
                    self._note_success(worker, run)
                self._end_task(worker, lease, report.holdings)
                self._commands += reports.on_done(sweep, run, report, worker.info.host, self._now)
                self.fleet.touch_sweep(sweep)
            case ChunkFailed() if lease is worker.saving and report.cause != "disk":
                self._give_up_saving(worker)
            case ChunkFailed():
                self._end_task(worker, lease, report.holdings)
                self._on_failure(worker, lease, report.cause, report.message)
                self.fleet.touch_sweep(sweep)
            case _:
                assert_never(report)
        self.fleet.touch(run)

    def _note_success(self, worker: Worker, run: Run) -> None:
        health.note_success(self.fleet, worker, run, self._now, shortest_pause=2 * self._lease_seconds)

    def _end_task(self, worker: Worker, lease: Lease, holdings: Holdings) -> None:
        if lease is worker.lease:  # A later task may have changed what the worker holds.
            worker.holdings = holdings
        self._release(worker, lease)
