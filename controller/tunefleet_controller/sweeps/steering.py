"""Checks and carries out users' requests to stop, resume, delete, clone and evaluate runs."""

import time

from tunefleet_common.errors import FleetError, InputError, NotFoundError
from tunefleet_common.protocol.messages import Row, RunKey, Saved
from tunefleet_common.protocol.views import FREED, RunHistory, RunView
from tunefleet_common.spec import space
from tunefleet_common.spec.cloning import most_steps, pasted_warnings
from tunefleet_common.spec.config import RunConfig, Start
from tunefleet_common.spec.data_spec import HubData, Mixture, Upload
from tunefleet_common.spec.objectives import default_objective
from tunefleet_common.spec.plan import run_warnings
from tunefleet_common.spec.policies import Priority
from tunefleet_common.spec.strict import digest
from tunefleet_common.store import layout
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import (
    CheckpointNow,
    Delete,
    Order,
    Prioritized,
    Resume,
    RunsAdded,
    Score,
    Submitted,
)
from tunefleet_controller.scheduler.records import Sweep
from tunefleet_controller.scheduler.run_record import Run
from tunefleet_controller.sweeps.cleanup import remove_sweep
from tunefleet_controller.sweeps.idempotency import Receipt
from tunefleet_controller.sweeps.kept_scores import keep_scores
from tunefleet_controller.sweeps.run_creation import RunCreator
from tunefleet_controller.sweeps.submissions import new_id
from tunefleet_controller.views import Views

_WAIT_SECONDS = 500
"""How long a parent may take to end its step and have a checkpoint written. Clients wait for 600 s."""

OrderKind = type[Order]


def _require_kept(parent: Run) -> Run:
    if parent.state == "deleted":
        raise NotFoundError(f"Run {parent.key.run} has been deleted meanwhile. Name another run.")
    return parent


def _on_other_rows(config: RunConfig, data: Upload | HubData | Mixture) -> space.Tree:
    """The changes with which a run is scored on `data`.

    A trainer cannot be built without train rows, so a few of `data` stand in, unless the run takes examples from them.
    """
    takes_examples = config.baseline and config.baseline.few_shot
    stand_in = {} if takes_examples else {"train": data.model_dump(), "limit": 16}
    return {"data": {"eval": data.model_dump(), "eval_limit": None} | stand_in}


def _require_state(run: Run) -> Run:
    if _require_kept(run).is_freed:
        raise InputError(f"Run {run.key.run} has no state any more: {FREED}")
    return run


def _start_of(scored: RunConfig) -> Start:
    return "weights" if scored.trains else "fresh"


def _group_seeds(scoring: list[Run], scored: list[RunView]) -> None:
    """Has an evaluation rank its runs by their configurations' means, if it scores several seeds of any.

    A seed that has not completed is in one mean only with the seeds that ended at the same step.
    """
    groups = [(run.configuration or run.id, None if run.state == "completed" else run.step) for run in scored]
    first_of: dict[tuple[int, int | None], int] = {}
    for run, group in zip(scoring, groups, strict=True) if len(set(groups)) < len(groups) else ():
        run.configuration = first_of.setdefault(group, run.key.run)


def _start_warnings(clone: Run, parent: Run) -> list[str]:
    if clone.origin is None or parent.selected is None or parent.selected.step == clone.origin.step:
        return []
    return [
        f"Run {clone.key.run} starts from step {clone.origin.step} of run {parent.key.run}, and not from step "
        f"{parent.selected.step}, at which that run is ranked and exported. A chained sweep starts from the best step."
    ]


class SteeringRequests:
    def __init__(self, controller: Controller, views: Views, run_creator: RunCreator) -> None:
        self._controller, self._views, self._run_creator = controller, views, run_creator

    def order(self, kind: OrderKind, name: str, numbers: list[int] | None, receipt: Receipt) -> None:
        """Stops, resumes, deletes or scores runs. A run that is already in the requested state is left alone."""
        if kind is Delete and numbers is None:
            keep_scores(self._controller, self._views, self._run_creator, name)
        with self._controller.reading():
            sweep = self._views.named(name)
            numbers = numbers and list(dict.fromkeys(numbers))
            for run in [sweep.run(number) for number in numbers or ()]:
                if issubclass(kind, Resume) and run.state == "diverged":
                    raise InputError(
                        f"Run {run.id} diverged, and would again. Clone it, as with a lower learning rate."
                    )
                if issubclass(kind, Resume | Score) and run.is_freed:
                    raise InputError(f"Run {run.id} has no state any more: {FREED}")
            self._controller.apply([kind(sweep.id, numbers)], Definitions(receipts=receipt.of("done")))
        # Remove the files now, so that the space is free on return. `StoreCleaner` removes any late writes.
        store = self._controller.store
        if kind is Delete and numbers is None:
            remove_sweep(store, sweep.id)
        for number in numbers or () if kind is Delete else ():
            store.remove(layout.run(RunKey(sweep.id, number)))

    def prioritize(self, name: str, priority: Priority, receipt: Receipt) -> None:
        with self._controller.reading():
            event = Prioritized(self._views.named(name).id, priority)
            self._controller.apply([event], Definitions(receipts=receipt.of("done")))

    def config(self, name: str, number: int) -> RunConfig:
        return self._controller.definitions.runs[self._views.key(name, number)].config

    def clone(self, name: str, number: int, changes: space.Tree, start: Start, receipt: Receipt) -> RunKey:
        """The clone has its own copy of all that it takes from its parent."""
        key = self._views.key(name, number)
        parent = self._controller.definitions.runs[key].config
        values, config = self._run_creator.changed(parent, changes, start)
        translated = pasted_warnings(parent, changes, self._run_creator.catalog)
        self._require_room(key.sweep)
        if start != "fresh":
            self._checkpoint_parent(key, config if start == "state" else None)

        # Holding `archiving` keeps the parent's checkpoint from being removed.
        with self._controller.archiving, self._run_creator.lock:
            self._require_room(key.sweep)  # Other runs may have been added during the wait.
            definition = self._controller.definitions.sweeps[key.sweep].model_copy(deep=True)
            (run,), added = self._run_creator.make(key.sweep, definition, [values], afresh=True)
            run.parent, run.begins, run.pruning.is_exempt = number, start, True
            self._run_creator.join_configuration(run, added)
            if start != "fresh":
                added.histories[run.key] = RunHistory(rows=self._inherit(run, key))
            added.receipts = receipt.of(run.key)
            with self._controller.reading() as fleet:
                warnings = _start_warnings(run, _require_kept(fleet.run(key)))
                warnings += run_warnings([parent, added.runs[run.key].config], fleet.sweeps[key.sweep].objective)
                self._controller.apply([RunsAdded(key.sweep, [run], warnings=[*translated, *warnings])], added)
        return run.key

    def evaluate(self, name: str, numbers: list[int], data: Upload | HubData | Mixture, receipt: Receipt) -> str:
        """Submits a temporary sweep that evaluates the given runs, and returns its id.

        The caller deletes that sweep, which hands its scores to the runs' own sweep.
        """
        view, definitions = self._views.named(name), self._controller.definitions
        for run in [run for run in map(view.run, numbers) if run.is_freed]:
            raise InputError(f"Run {run.id} cannot be evaluated: {FREED}")
        if unasked := [run.id for run in map(view.run, numbers) if run.gets_model_on_request]:
            self._controller.apply([Score(view.id, unasked)])
            view = self._views.named(view.reference)
        for run in [run for run in map(view.run, numbers) if view.is_trained(run) and not (run.model or run.saving)]:
            raise InputError(f"Run {run.id} is {run.state}, so it has no model. Name runs that have ended with one.")
        keys = [RunKey(view.id, number) for number in sorted(set(numbers))]
        configs = [definitions.runs[key].config for key in keys]
        changed = [self._run_creator.changed(each, _on_other_rows(each, data), _start_of(each)) for each in configs]
        models = [self._await_model(key) if each.trains else None for key, each in zip(keys, configs, strict=True)]
        objective = {metric: way for metric, way in view.objective.items() if metric.startswith("eval_")}
        objective = objective or default_objective([each for _, each in changed])
        id = new_id(f"{view.name} evaluation")
        with self._run_creator.lock:
            for_evaluation = {"evaluations": [], "evaluated_sweep": view.id}
            definition = definitions.sweeps[view.id].model_copy(update=for_evaluation, deep=True)
            runs, added = self._run_creator.make(id, definition, [values for values, _ in changed], afresh=True)
            for each, key, config, model in zip(runs, keys, configs, models, strict=True):
                each.parent, each.begins, each.model_to_score = key.run, _start_of(config), model
            _group_seeds(runs, [view.run(key.run) for key in keys])
            sweep = Sweep(id, id, view.owner, 1, objective, trackers=[], purpose="evaluate")
            sweep.priority = "high" if view.priority == "high" else "normal"  # Someone is waiting for the scores.
            sweep.submitted_at = time.time()
            added.receipts = receipt.of(id)
            self._controller.apply([Submitted(sweep, runs)], added)
        return id

    def _await_model(self, key: RunKey) -> str:
        """The location of the run's model, which a worker may still be writing."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            with self._controller.reading() as fleet:
                run = _require_kept(fleet.run(key))
                if run.active or not run.has_work:
                    if run.model is None:
                        raise InputError(f"Run {key.run} has no model. Name runs that have ended with one.")
                    return run.model
            time.sleep(0.05)
        raise FleetError(f"No worker wrote the model of run {key.run} in {_WAIT_SECONDS} s. Evaluate it later.")

    def _require_room(self, sweep_id: str) -> None:
        with self._controller.reading() as fleet:
            self._run_creator.require_room(fleet.sweeps[sweep_id], 1)

    def _checkpoint_parent(self, key: RunKey, going_on_as: RunConfig | None) -> None:
        """Waits until the store has a checkpoint of the parent at its current step or later."""
        config = self._controller.definitions.runs[key].config
        with self._controller.reading() as fleet:
            parent = _require_state(fleet.run(key))
            step = parent.progress.reported_step if parent.leased else parent.step
            if step == 0:
                raise InputError(f"Run {key.run} has no trained weights to start from. Clone it 'fresh', or wait.")
            total = step if parent.state == "completed" else parent.progress.total_steps
            if going_on_as and total and most_steps(going_on_as, config, total) <= step:
                raise InputError(
                    f"Run {key.run} is at step {step}, so its clone would have no steps left. Raise args.max_steps or "
                    "args.num_train_epochs, or start from its 'weights'."
                )
            self._controller.apply([CheckpointNow(key)])
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            with self._controller.reading() as fleet:
                parent = _require_state(fleet.run(key))
                stored = parent.stored
                if (stored and stored.step >= step) or (
                    (parent.checkpointed or parent.saves.is_stranded) and not parent.leased
                ):
                    return
            time.sleep(0.05)
        raise FleetError(f"Run {key.run} wrote no checkpoint in {_WAIT_SECONDS} s. Clone it again later.")

    def _give_origin(self, heir: Run, key: RunKey) -> Saved:
        with self._controller.reading() as fleet:
            run = _require_state(fleet.run(key))
            stored = run.stored
            has_ended = run.state == "completed" or (run.saves.is_stranded and not run.active)
            if stored is None or (has_ended and stored.step < run.step):
                problem = "is on a host that does not answer" if run.saves.snapshot else "was lost with its host"
                raise InputError(f"The state of run {key.run} {problem}. Clone it 'fresh'.")
        # The parent's evaluation may be of other rows than the clone's.
        logged = stored.logged.model_copy(update={"evaluated_step": None, "predictions": None, "partial": None})
        heir.origin = stored.model_copy(update={"location": layout.checkpoint(heir.key, "origin"), "logged": logged})
        self._controller.store.copy(stored.location, heir.origin.location)
        return stored

    def _inherit(self, run: Run, parent: RunKey) -> list[Row]:
        """Copies the parent's checkpoint to the clone, and returns the history rows that the clone inherits."""
        stored = self._give_origin(run, parent)
        if run.begins == "weights":
            run.start = digest(run.start, stored.id)
            return []
        rows = [row for row in self._controller.redis_records.histories.rows(parent) if row.step <= stored.step]
        # Drop an ended parent's final summary, which does not describe the clone.
        summary = {
            name for row in rows[-1:] for name in row.values if name.startswith("train_") or name == "total_flos"
        }
        if rows and "train_loss" in summary:
            rows[-1] = rows[-1].model_copy(
                update={"values": {k: v for k, v in rows[-1].values.items() if k not in summary}}
            )
        run.progress.metrics = {name: value for row in rows for name, value in row.values.items()}
        return rows
