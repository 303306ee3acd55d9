"""The scheduler's records, with indexes that keep the cost of an event independent of the number of runs."""

from collections import defaultdict
from collections.abc import Iterable

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import SweepState
from tunefleet_common.spec.policies import Priority
from tunefleet_controller.scheduler.records import Changes, Sweep, Worker
from tunefleet_controller.scheduler.run_queue import RunQueue
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.scheduler.topology import Pool, Topology


class Fleet:
    def __init__(
        self,
        id: str,
        leases_issued: int = 0,
        sweeps: Iterable[Sweep] = (),
        runs: Iterable[Run] = (),
        workers: Iterable[Worker] = (),
    ) -> None:
        self.id = id
        self.leases_issued = leases_issued
        self.sweeps = {sweep.id: sweep for sweep in sweeps}
        self.workers = {worker.info.id: worker for worker in workers}
        self.holders = {lease.id: worker for worker in self.workers.values() for lease in worker.leases}
        self.free = {id: worker for id, worker in self.workers.items() if worker.free}
        self.vacating = {id for id, worker in self.workers.items() if worker.vacating_since is not None}
        self.topology = Topology(self.workers.values())
        self.largest_group: int | None = None
        """The most devices that any host can give one run. None until the hosts' workers have had time to report."""
        self.reservations: dict[RunKey, Pool] = {}
        """The runs that have left their queue and wait for devices, oldest first. A restart makes them anew."""
        self.credits: dict[Priority, float] = {}
        """The seconds of a device that each lower priority is owed. A restart begins anew with none."""
        self.queues: defaultdict[str, RunQueue] = defaultdict(RunQueue)
        self.running: defaultdict[str, dict[int, float]] = defaultdict(dict)
        """For each sweep, how many devices each run has or has reserved."""
        self.oversized: defaultdict[str, dict[int, Run]] = defaultdict(dict)
        """The runs with work left that need more devices than any host has."""
        self.held: defaultdict[str, set[int]] = defaultdict(set)
        self.failed: defaultdict[str, set[int]] = defaultdict(set)
        self.deleted: defaultdict[str, set[int]] = defaultdict(set)
        self.runs: dict[str, dict[int, Run]] = {sweep: {} for sweep in self.sweeps}
        self.admitted: dict[str, dict[int, Run]] = {}
        """The runs in progress, for each sweep that has any."""
        self.winding_up: dict[RunKey, Run] = {}
        """Runs that have ended, but are still on a worker or need a worker to write their model."""
        self.awaiting: dict[RunKey, Run] = {}
        self.in_shm: dict[RunKey, Run] = {}
        self.cohorts: dict[tuple[str, int], dict[int, Run]] = {}
        """For each cohort, one run of each configuration."""
        self.seeds: defaultdict[str, dict[int, dict[int, Run]]] = defaultdict(dict)
        """For each sweep with seeds, the runs of each configuration."""
        self.needed_by: dict[str, set[RunKey]] = {}
        """For each model's key, the runs with work left that load the model."""
        self.unsettled: dict[RunKey, Run] = {}
        """Runs whose changes the scheduler has yet to follow up."""
        self._queued: dict[str, dict[int, Run]] = {}
        self._stalled: defaultdict[str, set[int]] = defaultdict(set)
        """The oversized runs that had been admitted. They give up their room to other runs."""
        self._in_progress: defaultdict[str, dict[int, set[int]]] = defaultdict(dict)
        """For each sweep, the admitted runs that are not stalled, by configuration."""
        self._group_runs: dict[RunKey, Run] = {}
        """The runs on several devices that have work left."""
        self.changes = Changes()
        ordered = sorted(runs, key=lambda run: (not run.leased, run.progress.total_steps is None, run.key))
        for run in ordered:
            self.index(run)
        self.changes = Changes()

    def run(self, key: RunKey) -> Run:
        return self.runs[key.sweep][key.run]

    def find(self, key: RunKey) -> Run | None:
        """None for an unknown run. A worker may report a run that was lost with Redis's data."""
        return self.runs.get(key.sweep, {}).get(key.run)

    def seeds_of(self, run: Run) -> list[Run]:
        """All the runs of the run's configuration."""
        return list(self.seeds[run.key.sweep][run.configuration].values()) if run.configuration else [run]

    def forget_configuration(self, run: Run) -> None:
        """Call this before a run that has been a configuration of its own joins another."""
        sweep, number = run.key
        self.cohorts.get((sweep, run.pruning.cohort), {}).pop(number, None)
        self._in_progress[sweep].pop(number, None)

    def named(self, name: str) -> Sweep | None:
        return next((sweep for sweep in self.sweeps.values() if sweep.name == name and not sweep.deleted), None)

    def touch(self, run: Run) -> None:
        """Indexes a new or changed run, and marks it for the scheduler to follow up."""
        self.unsettled[run.key] = run
        self.index(run)

    def touch_sweep(self, sweep: Sweep) -> None:
        self.sweeps[sweep.id] = sweep
        self.runs.setdefault(sweep.id, {})
        self.changes.sweeps.add(sweep.id)

    def touch_worker(self, worker: Worker) -> None:
        """Records that a worker was added, changed or removed."""
        self.changes.workers.add(id := worker.info.id)
        if id in self.workers and worker.free:
            self.free[id] = worker
        else:
            self.free.pop(id, None)
        if id in self.workers and worker.vacating_since is not None:
            self.vacating.add(id)
        else:
            self.vacating.discard(id)
        if self.topology.infos.get(id) is not (worker.info if id in self.workers else None):
            self.topology = Topology(self.workers.values())

    def set_largest_group(self, devices: int) -> None:
        self.largest_group = devices
        for key, run in sorted(self._group_runs.items()):
            if self.is_oversized(run) != (key.run in self.oversized[key.sweep]):
                self.touch(run)

    def is_oversized(self, run: Run) -> bool:
        """Whether no host can hold the run."""
        return self.largest_group is not None and run.devices > self.largest_group

    def competing_sweeps(self) -> list[str]:
        """The sweeps that have workers, or runs that are ready for one."""
        return [id for id in self.admitted if self.running[id] or self.queues[id].places]

    def devices_in_use(self, sweep: str) -> float:
        return round(sum(self.running[sweep].values()), 6)

    def index(self, run: Run) -> None:
        sweep, number = run.key
        self.changes.runs.add(run.key)
        self.runs[sweep][number] = run
        if run.is_trial:
            self.cohorts.setdefault((sweep, run.pruning.cohort), {})[run.configuration_or_number] = run
        if run.configuration:
            self.seeds[sweep].setdefault(run.configuration, {})[number] = run
        for runs, belongs in (
            (self.in_shm, run.saves.snapshot),
            (self.winding_up, run.has_work and not run.active),
            (self.awaiting, run.awaits_parent and run.active),
        ):
            if belongs:
                runs[run.key] = run
            else:
                runs.pop(run.key, None)
        for numbers, state in ((self.failed[sweep], "failed"), (self.deleted[sweep], "deleted")):
            (numbers.add if run.state == state else numbers.discard)(number)
        self._note_models(run)
        if run.devices > 1:
            self._index_group_run(run)

        admitted, queued = self.admitted.setdefault(sweep, {}), self._queued.setdefault(sweep, {})
        if not run.active:
            admitted.pop(number, None)
            queued.pop(number, None)
        elif run.pruning.is_exempt or run.leased:
            admitted[number] = queued.pop(number, run)
        elif self.is_oversized(run):
            queued.pop(number, None)
        elif run.configuration_or_number in self._in_progress[sweep]:
            admitted[number] = queued.pop(number, run)
        elif number not in admitted:
            queued[number] = run
        self._update_queue(run, number in admitted)
        while queued and self._has_room(sweep):
            first = next(iter(queued))
            if self.is_oversized(queued[first]):  # `set_largest_group` has yet to reach this run.
                del queued[first]
                continue
            for seed in [each for each in self.seeds_of(queued[first]) if each.key.run in queued]:
                self._admit(seed)
        if not admitted:
            del self.admitted[sweep]

    def _admit(self, run: Run) -> None:
        sweep, number = run.key
        self.admitted[sweep][number] = self._queued[sweep].pop(number)
        self._update_queue(run, True)
        if run.pruning.rung_scores or run.pruning.is_held:  # The run has yet to be judged.
            self.unsettled[run.key] = run

    def _index_group_run(self, run: Run) -> None:
        sweep, number = run.key
        self.oversized[sweep].pop(number, None)
        if not run.has_work:
            self._group_runs.pop(run.key, None)
            return
        self._group_runs[run.key] = run
        if self.is_oversized(run):
            self.oversized[sweep][number] = run

    def _update_queue(self, run: Run, admitted: bool) -> None:
        sweep, number = run.key
        is_stalled = self.is_oversized(run) and not run.pruning.is_held
        for numbers, belongs in ((self._stalled[sweep], is_stalled), (self.held[sweep], run.pruning.is_held)):
            (numbers.add if admitted and belongs else numbers.discard)(number)
        self._note_in_progress(run, admitted and not is_stalled)
        is_ready = not run.leased or self.sweeps[sweep].may_go_on_unsaved(run)
        wants_turn = admitted and is_ready and not (run.pruning.is_held or run.awaits_parent)
        if run.leased or not (wants_turn or run.needs_model):
            self.reservations.pop(run.key, None)

        is_reserved = run.key in self.reservations
        if admitted and is_reserved:
            self.running[sweep][number] = run.devices
        elif admitted and run.leased and not run.saves.writing:
            self.running[sweep][number] = run.device_share
        else:
            self.running[sweep].pop(number, None)
        if wants_turn and not is_reserved:
            self.queues[sweep].put(run, self.sweeps[sweep].progress(run))
        else:
            self.queues[sweep].remove(number)

    def _note_in_progress(self, run: Run, is_in_progress: bool) -> None:
        configurations = self._in_progress[run.key.sweep]
        numbers = configurations.setdefault(run.configuration_or_number, set())
        (numbers.add if is_in_progress else numbers.discard)(run.key.run)
        if not numbers:
            del configurations[run.configuration_or_number]

    def _has_room(self, sweep: str) -> bool:
        """Whether the sweep may admit another configuration.

        If all admitted runs are held there is always room, since they may be waiting for a run that has not been
        admitted. Rounds keep to `concurrent` themselves, and hold all the other runs.
        """
        if self.sweeps[sweep].has_rounds:
            return True
        are_all_held = len(self.held[sweep]) == len(self.admitted.get(sweep, ())) - len(self._stalled[sweep])
        return len(self._in_progress[sweep]) < self.sweeps[sweep].concurrent or are_all_held

    def _note_models(self, run: Run) -> None:
        for model in run.models:
            was_needed, runs = model in self.needed_by, self.needed_by.setdefault(model, set())
            (runs.add if run.has_work else runs.discard)(run.key)
            if not runs:
                del self.needed_by[model]
            if was_needed != bool(runs):
                self.changes.models.add(model)

    def trials_wanted(self, sweep: Sweep) -> int:
        """How many configurations a sampler should add now. A sweep with rounds draws when a round needs that."""
        if sweep.stopped or sweep.has_rounds or not self._has_room(sweep.id):
            return 0
        if self.holds_no_draw_of(sweep):
            return 0
        return min(sweep.trials_left, max(1, sweep.concurrent - len(self._in_progress[sweep.id])))

    def holds_no_draw_of(self, sweep: Sweep) -> bool:
        """Whether no host can hold any run that the search has drawn, so that more draws would only wait too."""
        return sweep.concurrent * sweep.runs_per_trial <= len(self.oversized[sweep.id]) == len(self.runs[sweep.id])

    def sweep_state(self, sweep_id: str) -> SweepState:
        sweep = self.sweeps[sweep_id]
        winding_up = [run for run in self.winding_up.values() if run.key.sweep == sweep_id]
        if any(lease.run.sweep == sweep_id for worker in self.holders.values() for lease in worker.leases):
            return "running"
        has_runs_left = winding_up or sweep_id in self.admitted or self.oversized[sweep_id]
        if has_runs_left or (sweep.has_more_to_come and not sweep.stopped):
            return "waiting"
        return "stopped" if sweep.stopped else "finished"

    def is_active(self, sweep_id: str) -> bool:
        return sweep_id in self.sweeps and self.sweep_state(sweep_id) in ("waiting", "running")

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes
