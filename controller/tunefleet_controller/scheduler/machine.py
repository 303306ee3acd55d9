"""The scheduler's state machine: hands each event to a sibling module, follows up on changed runs, and places runs."""

import math

from tunefleet_common.protocol.messages import (
    Checkpointed,
    CheckpointFailed,
    Heartbeat,
    HostAlive,
    Leaving,
    Left,
    SnapshotLost,
    Vacated,
)
from tunefleet_controller.scheduler import (
    lease_reports,
    leases,
    moves,
    placement,
    preemption,
    priorities,
    pruning,
    reservations,
    saves,
    steering,
    workers,
)
from tunefleet_controller.scheduler.context import Context
from tunefleet_controller.scheduler.events import CheckpointNow, Command, Event, Notified, Recovered, Steering, Tick
from tunefleet_controller.scheduler.hosts import Hosts
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.run_record import Run


class Scheduler:
    def __init__(self, fleet: Fleet, lease_seconds: float) -> None:
        self.fleet = fleet
        self._context = Context(fleet, lease_seconds, now=0.0)
        self._hosts = Hosts(fleet, lease_seconds)

    def apply(self, event: Event, now: float) -> list[Command]:
        """Changes the fleet's records, and returns the commands to carry out once the records are stored."""
        context = self._context
        priorities.note_time(self.fleet, 0 if isinstance(event, Recovered) else now - context.now)
        context.now, context.commands = now, []
        self._handle(event)
        self._follow_up()
        while self._place_next() or preemption.make_room(context):
            self._follow_up()
        if self.fleet.reservations or self.fleet.vacating:
            workers.ask_to_vacate(context, reservations.slots_to_vacate(self.fleet))
        return context.commands

    def _handle(self, event: Event) -> None:
        context, now = self._context, self._context.now
        match event:
            case Heartbeat():
                if workers.on_heartbeat(context, event):
                    self._hosts.review(now)
            case HostAlive():
                self._hosts.note_alive(event.host, now)
            case Leaving():
                workers.on_leaving(context, event)
            case Left():
                if worker := self.fleet.workers.get(event.worker):
                    workers.remove(context, worker)
                    self._hosts.note_left(worker.info.host)
            case Vacated():
                workers.on_vacated(context, event)
            case Checkpointed() | CheckpointFailed() | SnapshotLost():
                if run := self.fleet.find(event.run):
                    context.commands += saves.on_janitors_report(run, event, now)
                    self.fleet.touch(run)
            case CheckpointNow():
                run = self.fleet.run(event.run)
                run.saves.checkpoint_due_at = run.progress.reported_step if run.leased else run.step
                leases.interrupt(context, run, if_past=run.step)
                self.fleet.touch(run)
            case Notified():
                sweep = self.fleet.sweeps[event.sweep]
                if self.fleet.is_active(sweep.id) == (event.news == "paused"):  # It may have gone on meanwhile.
                    sweep.notified = event.news
                sweep.webhook_refusal = event.refusal
                self.fleet.touch_sweep(sweep)
            case Tick():
                self._on_tick()
            case Recovered():
                self._on_recovered()
            case _ if isinstance(event, Steering):
                steering.steer(self.fleet, event)
                swept = event.sweep if isinstance(event.sweep, str) else event.sweep.id
                pruning.review(self.fleet, self.fleet.sweeps[swept], [*self.fleet.admitted.get(swept, {}).values()])
            case _:
                lease_reports.on_report(context, event)

    # Placing runs

    def _place_next(self) -> bool:
        """Starts, reserves for or moves one run. Returns False if there is nothing to do."""
        reservations.drop_impossible(self.fleet)
        match placement.next_placement(self.fleet):
            case placement.Start() as start:
                self._start(start)
            case placement.Reserve(run, pool, passed_over):
                self.fleet.reservations[run.key] = pool
                self.fleet.touch(run)
                self._pass_over(passed_over)
            case None if moving := moves.next_move(self.fleet):
                self._move(moving)
            case None:
                return bool(self.fleet.unsettled)
        return True

    def _start(self, start: placement.Start) -> None:
        run = start.run
        if run.saves.snapshot and run.saves.snapshot.host != start.workers[0].info.host and not run.checkpointed:
            # The snapshot is stranded. The checkpoint's step gives the run another place in the queue.
            run.saves.snapshot = None
            self.fleet.touch(run)
            return
        leases.grant(self._context, run, start.workers)
        self._pass_over(start.passed_over)

    def _pass_over(self, runs: list[Run]) -> None:
        for run in runs:
            run.times_passed_over += 1
            self.fleet.touch(run)

    def _move(self, run: Run) -> None:
        run.saves.is_moving = True
        self.fleet.touch(run)

    # Following up on changed runs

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
            leases.interrupt(self._context, run)
        elif run.state == "deleted":
            self._context.commands += saves.purge(run)
        elif run.state == "completed":
            self._context.commands += saves.drop_outdated(run)
        self._settle_saves(run)
        if (sweep := self.fleet.sweeps[run.key.sweep]).purpose == "train":
            saves.rewind(sweep, run)
            if saves.warn_of_loss(sweep, run):
                self.fleet.touch_sweep(sweep)
        self.fleet.index(run)

    def _settle_saves(self, run: Run) -> bool:
        every = self.fleet.sweeps[run.key.sweep].cadence.checkpoint
        return saves.settle(run, self._context.now, every.seconds if every else None)

    # Time

    def _on_tick(self) -> None:
        workers.check_deadlines(self._context)
        self._end_pauses(self._context.now)
        self._hosts.review(self._context.now)
        for sweep in self.fleet.sweeps.values():
            if sweep.deadline and sweep.has_more_to_come and not sweep.stopped:
                self.fleet.touch_sweep(sweep)  # This has its round checked against the clock.
        for run in moves.groups_on_too_small_hosts(self.fleet):
            self._move(run)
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
        now = self._context.now
        for runs in self.fleet.admitted.values():
            for run in runs.values():
                if run.saves.unsaved_since is not None:  # The clock starts anew at a reboot.
                    run.saves.unsaved_since = min(run.saves.unsaved_since, now)
        self._end_pauses(math.inf)
        self._hosts.note_recovered(now)
        workers.on_recovered(self._context)
