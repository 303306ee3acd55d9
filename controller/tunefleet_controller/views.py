"""Builds the views that users see, of the fleet, sweeps and runs, from the scheduler's records."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from tunefleet_common.protocol.messages import RunKey, Values
from tunefleet_common.protocol.views import (
    FleetView,
    ParentRun,
    Rival,
    RunView,
    SweepBrief,
    SweepView,
    WorkerView,
    referred_id,
    unknown_sweep,
)
from tunefleet_common.spec import space
from tunefleet_common.spec.params import params_of
from tunefleet_common.spec.trainers import info_of
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler import placement, priorities
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.scheduler.records import Changes, Pause, Sweep, Worker
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.ties import Ties


class HasProblems(Protocol):
    problems: dict[str, str]
    """By a sweep's id, a warning for its users."""


def _named(fleet: Fleet, name: str) -> Sweep:
    sweep = fleet.sweeps.get(sweep_id) if (sweep_id := referred_id(name)) else fleet.named(name)
    if sweep is None or sweep.deleted:
        raise unknown_sweep(name, [each.name for each in fleet.sweeps.values() if not each.deleted])
    return sweep


def _pauses(fleet: Fleet, sweep: Sweep) -> list[str | None]:
    """For each host that has a worker in use, why the sweep is paused there, if it is."""
    hosts = {worker.info.host for worker in fleet.workers.values() if not worker.set_aside}
    return [sweep.pauses.get(host, Pause()).reason for host in sorted(hosts)]


def hindrances(fleet: Fleet, sweep: Sweep) -> tuple[str | None, list[str]]:
    """Returns why an active sweep cannot continue at all, or None, and a list of what slows the sweep down."""
    pauses = _pauses(fleet, sweep)
    aside = [f"{each.info.name} is set aside. {each.set_aside}" for each in fleet.workers.values() if each.set_aside]
    if aside and not pauses:
        return f"No worker can train. {min(aside)}", []
    if pauses and all(pauses):
        return pauses[0], aside
    slowed_by = [*aside, *(f"One host waits: {each}" for each in pauses if each)]
    if not (oversized := fleet.oversized[sweep.id]):
        return None, slowed_by
    too_large = _too_large(list(oversized.values()), fleet.largest_group)
    winding_up = [key.run for key in fleet.winding_up if key.sweep == sweep.id]
    others = {*fleet.admitted.get(sweep.id, ()), *winding_up} - oversized.keys()
    if others or fleet.trials_wanted(sweep):
        return None, [*slowed_by, too_large]
    return too_large, slowed_by


def _waits_behind(fleet: Fleet, sweep: Sweep) -> list[Rival]:
    return [
        Rival(name=each.name, owner=each.owner, priority=each.priority) for each in priorities.ahead_of(fleet, sweep)
    ]


def _brief(fleet: Fleet, sweep: Sweep) -> SweepBrief:
    return SweepBrief(
        id=sweep.id,
        name=sweep.name,
        state=fleet.sweep_state(sweep.id),
        owner=sweep.owner,
        priority=sweep.priority,
        runs=len(fleet.runs[sweep.id]) - len(fleet.deleted[sweep.id]),
        failed_runs=len(fleet.failed[sweep.id]),
        waits_behind=_waits_behind(fleet, sweep) if sweep.id in fleet.admitted else [],
    )


def _too_large(runs: list[Run], largest: int | None) -> str:
    sizes = " or ".join(map(str, sorted({run.devices for run in runs})))
    who = f"Run {runs[0].key.run} waits" if len(runs) == 1 else f"{len(runs):,} runs wait"
    return (
        f"{who} for {sizes} devices on one host, and the most that a host has in use is {largest}. "
        "Start a host with more devices, or lower devices_per_run. MIG instances form no groups."
    )


def _worker_view(fleet: Fleet, worker: Worker, awaited: RunKey | None) -> WorkerView:
    lease = worker.lease
    return WorkerView(
        name=worker.info.name,
        device=worker.info.device,
        pid=worker.pid,
        sweep=fleet.sweeps[lease.run.sweep].name if lease else None,
        run=lease.run.run if lease else None,
        set_aside=worker.set_aside,
        rank=lease.rank if lease else None,
        ranks=len(lease.group) if lease and lease.group else None,
        device_id=worker.info.device_id,
        slots=worker.info.slots,
        waits_for=_wait_reason(fleet, fleet.run(awaited)) if awaited else None,
    )


def _wait_reason(fleet: Fleet, run: Run) -> str:
    need = f"{run.devices} devices" if run.devices > 1 else "room on the device"
    return f"{need} for {fleet.sweeps[run.key.sweep].name}, run {run.key.run}"


def _workers_by_run(fleet: Fleet) -> dict[RunKey, list[str]]:
    """The names of each leased run's workers, by rank."""
    return {
        lease.run: [member.name for member in lease.group] or [worker.info.name]
        for worker in fleet.holders.values()
        for lease in worker.leases
    }


def _shown_results(run: Run) -> tuple[Values, str | None]:
    """The run's metrics, and the location of its predictions. No model is shown with the results of other weights."""
    latest = run.progress.metrics
    unevaluated = {name: None if name.startswith("eval_") else value for name, value in latest.items()}
    if selected := run.selected:
        at_best = selected.logged.metrics
        if run.active:  # Its training values go on showing how it is doing.
            at_best = {name: value for name, value in at_best.items() if name.startswith("eval_")}
        return unevaluated | at_best, selected.logged.predictions
    if run.is_evaluation_outdated:
        return unevaluated, None
    return latest, run.progress.predictions


class Views:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.ties = Ties(controller)
        self.followers: list[HasProblems] = []
        self._params: dict[str, list[space.Tree]] = {}
        self._baselines: dict[str, int] = {}
        self._runs: defaultdict[str, dict[int, RunView]] = defaultdict(dict)
        controller.listeners.append(self._forget)

    def fleet(self) -> FleetView:
        with self._controller.reading() as fleet:
            awaited = placement.awaited_runs(fleet)
            workers = [
                _worker_view(fleet, worker, awaited.get(worker.info.id))
                for worker in sorted(fleet.workers.values(), key=lambda worker: worker.info.name)
            ]
            sweeps = [
                _brief(fleet, sweep)
                for sweep in fleet.sweeps.values()
                if not sweep.deleted and sweep.purpose != "resample"
            ]
        return FleetView(workers=workers, sweeps=sorted(sweeps, key=lambda sweep: sweep.name))

    def named(self, name: str, history: bool = False) -> SweepView:
        with self._controller.reading() as fleet:
            sweep = _named(fleet, name)
            waits_behind = _waits_behind(fleet, sweep)
        view = self.sweep(sweep.id)
        view.waits_behind = waits_behind  # Not in `sweep`, whose view the store keeps.
        view.warnings += filter(None, (follower.problems.get(view.id) for follower in self.followers))
        for run in view.runs if history else []:
            run.add(self._controller.redis_records.histories.whole(RunKey(view.id, run.id)))
        return view

    def with_ties(self, name: str, history: bool = False) -> SweepView:
        """Like `named`, with the ties and intervals. It may wait for them, so never call it within `reading`."""
        view = self.named(name, history)
        self.ties.mark(view)
        return view

    def keys(self, name: str, among: Iterable[int] | None = None) -> list[RunKey]:
        with self._controller.reading() as fleet:
            runs = fleet.runs[_named(fleet, name).id]
            numbers = runs.keys() if among is None else runs.keys() & among
            return [runs[number].key for number in sorted(numbers) if runs[number].state != "deleted"]

    def key(self, name: str, number: int) -> RunKey:
        with self._controller.reading() as fleet:
            run = fleet.runs[_named(fleet, name).id].get(number)
            if run is None or run.state == "deleted":
                raise self.named(name).unknown_run(number)
            return run.key

    def _forget(self, changes: Changes) -> None:
        for sweep, number in changes.runs:
            self._runs[sweep].pop(number, None)

    def _run_views(self, fleet: Fleet, sweep: Sweep) -> list[RunView]:
        """Rebuilds only the views of changed runs, because the scheduler is blocked during this call."""
        runs = fleet.runs[sweep.id]
        if len(self._params.get(sweep.id, ())) != len(runs):  # Runs are only ever added.
            configs = [self._controller.definitions.runs[RunKey(sweep.id, number)].config for number in sorted(runs)]
            self._params[sweep.id] = params_of(configs)
            self._runs[sweep.id].clear()
        if self._baselines.get(sweep.id) != len(sweep.baselines):
            self._baselines[sweep.id] = len(sweep.baselines)
            self._runs[sweep.id].clear()
        workers = _workers_by_run(fleet)
        views = self._runs[sweep.id]
        for run in [runs[number] for number in runs.keys() - views.keys() if runs[number].state != "deleted"]:
            params = self._params[sweep.id][run.key.run - 1]
            views[run.key.run] = self._run(sweep, run, params, workers.get(run.key, []))
        return [views[number] for number in sorted(views)]

    def sweep(self, sweep_id: str) -> SweepView:
        with self._controller.reading() as fleet:
            sweep, state = fleet.sweeps[sweep_id], fleet.sweep_state(sweep_id)
            open_leases = len(fleet.holders)
            runs = self._run_views(fleet, sweep)
            problems = {
                run.saves.checkpoint_problem
                for run in fleet.in_shm.values()
                if run.saves.checkpoint_wanted and run.key.sweep == sweep_id
            }
            paused, slowed_by = hindrances(fleet, sweep) if state in ("waiting", "running") else (None, [])
            problems.update(slowed_by)
            view = SweepView(
                id=sweep.id,
                name=sweep.name,
                state=state,
                owner=sweep.owner,
                priority=sweep.priority,
                tags=sweep.tags,
                submitted_at=sweep.submitted_at,
                device_seconds=sweep.device_seconds,
                objective=sweep.objective,
                trains=info_of(self._controller.definitions.sweeps[sweep_id].trainer).trains,
                trials_left=sweep.trials_left * sweep.runs_per_trial,
                deadline=sweep.deadline.ends_at if sweep.deadline else None,
                has_rounds=sweep.has_rounds,
                evaluations=self._controller.definitions.sweeps[sweep_id].evaluations,
                warnings=[
                    *sweep.warnings,
                    *sorted(filter(None, [*problems, sweep.budget_warning, sweep.webhook_refusal])),
                ],
                paused=paused,
                waits_for=self._awaited(fleet, sweep_id),
                runs=[],
            )
        view.runs = [run.model_copy() for run in runs]
        if view.state == "waiting" and not view.paused and any(run.step for run in view.runs) and open_leases:
            view.state = "running"  # The sweep is between chunks, while another sweep has the workers.
        view.mark_leaders()
        has_scores = sweep.purpose in ("train", "evaluate")
        if (
            view.best is None
            and has_scores
            and any(run.state == "completed" and not run.is_baseline for run in view.runs)
        ):
            view.warnings.append(f"No run has a finite value of the objective '{sweep.metric}'.")
        return view

    def _awaited(self, fleet: Fleet, sweep_id: str) -> list[str]:
        definition = self._controller.definitions.sweeps[sweep_id]
        waits = definition.parents and any(key.sweep == sweep_id for key in fleet.awaiting)
        return [name for name, parent in definition.parents.items() if waits and fleet.is_active(parent.id)]

    def _starts_from(self, run: RunKey) -> ParentRun | None:
        model = self._controller.definitions.runs[run].config.model
        inherited = self._controller.definitions.sweeps[run.sweep].inherited(model)
        return ParentRun(sweep=str(model.sweep), run=inherited.run) if inherited else None

    def _run(self, sweep: Sweep, run: Run, params: space.Tree, workers: list[str]) -> RunView:
        assert run.state != "deleted"
        step = run.progress.reported_step if run.leased or run.state == "diverged" else run.step
        steps_left = (run.progress.total_steps or 0) - step
        scores = {metric: run.ranked_score(metric) for metric in sweep.objective}
        partial = None if run.selected else run.progress.partial
        metrics, predictions = _shown_results(run)
        return RunView(
            id=run.key.run,
            state=run.state,
            params=params,
            step=step,
            total_steps=run.progress.total_steps,
            metrics=metrics,
            evaluated_step=run.progress.evaluated_step,
            selected_step=run.selected.step if run.selected else None,
            best_evaluation=run.progress.best_evaluation,
            predictions=predictions,
            configuration=run.configuration,
            throughput=run.progress.throughput,
            parent=run.parent,
            start=run.begins,
            is_baseline=run.is_baseline,
            starts_from=self._starts_from(run.key),
            score=scores[sweep.metric],
            scores=scores,
            partial_score=partial.score if partial else None,
            partial_rows=partial.rows if partial else None,
            partial_step=partial.step if partial else None,
            is_set_aside=run.is_set_aside,
            baseline=sweep.baselines.get(run.start, {}).get(sweep.metric),
            curve=[loss for _, loss in sorted(run.progress.curve.items())],
            seconds_left=run.progress.seconds_per_step * steps_left
            if run.progress.seconds_per_step and run.active
            else None,
            worker=workers[0] if workers else None,
            devices=run.devices,
            workers=workers,
            retries=run.failures.retries,
            platforms=run.progress.platforms,
            stopped_by=run.stopped_by,
            reason=run.reason,
            error=run.failures.error,
            bad_input=run.failures.is_bad_input,
            model=run.model and self._controller.store.url_of(run.model),
            models={step: self._controller.store.url_of(location) for step, location in run.models_by_step.items()},
            saving=not run.active and run.has_work,
            is_freed=run.is_freed,
        )
