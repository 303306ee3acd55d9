"""Steering as users ask for it: by name, and checked before anything changes."""

import time

from tunefleet_common import space
from tunefleet_common.bounds import require_bounded
from tunefleet_common.cloning import Start, clone_values, warm_faults
from tunefleet_common.config import RunConfig, digest
from tunefleet_common.errors import Fault, FleetError, InputError, SpecError
from tunefleet_common.messages import Row, RunKey
from tunefleet_common.spec import check_run
from tunefleet_common.store import link_or_copy, remove
from tunefleet_controller.intake import Intake
from tunefleet_controller.loop import Controller
from tunefleet_controller.scheduler.events import Delete, Resume, RunsAdded, Secure, Stop
from tunefleet_controller.scheduler.state import Run
from tunefleet_controller.views import Views

_SECURE_SECONDS = 500
"""How long a parent may take to end its step and have a checkpoint written. Clients wait for 600 s."""


class Controls:
    def __init__(self, controller: Controller, views: Views, intake: Intake) -> None:
        self._controller, self._views, self._intake = controller, views, intake

    def order(self, kind: type[Stop | Resume | Delete], name: str, numbers: list[int] | None) -> None:
        """Runs that are as ordered already are left alone."""
        with self._controller.reading():
            sweep = self._views.named(name)
            numbers = numbers and list(dict.fromkeys(numbers))
            for run in [sweep.run(number) for number in numbers or ()]:
                if kind is Resume and run.state == "diverged":
                    raise InputError(
                        f"Run {run.id} diverged, and would again. Clone it, as with a lower learning rate."
                    )
            self._controller.apply([kind(sweep.id, numbers)])
        store = self._controller.store
        if kind is Delete and numbers is None:
            remove(store.sweep(sweep.id))
        for number in numbers or () if kind is Delete else ():
            remove(store.path(RunKey(sweep.id, number).location))

    def config(self, name: str, number: int) -> RunConfig:
        return self._controller.definitions.runs[self._views.key(name, number)].config

    def clone(self, name: str, number: int, changes: space.Tree, start: Start) -> int:
        """Returns the clone's id. It has its own copy of all that it takes from its parent."""
        key, parent = self._views.key(name, number), self.config(name, number)
        values = clone_values(parent, changes)
        require_bounded(values)
        faults = []
        if space.is_searched(values):
            faults.append(Fault((), "a clone is one run, so it takes no choice or range. Make a clone for each value."))
        if not faults and (config := check_run(parent.trainer, values, self._intake.catalog, faults)):
            faults += warm_faults(parent, config, start)
        if faults or config is None:
            raise SpecError(faults)
        self._require_room(key.sweep)
        if start != "fresh":
            self._secure(key, start, same_length=_length(config) == _length(parent))

        with self._intake.lock:
            self._require_room(key.sweep)  # Others may have been added during the wait.
            definition = self._controller.definitions.sweeps[key.sweep].model_copy(deep=True)
            (run,), added = self._intake.make(key.sweep, definition, [values])
            run.parent, run.begins, run.spared = number, start, True
            with self._controller.reading() as fleet:  # While it is held, the parent's checkpoint stays.
                if start != "fresh":
                    added.histories[run.key] = self._inherit(run, fleet.run(key))
                self._controller.apply([RunsAdded(key.sweep, [run])], added)
        return run.key.run

    def _require_room(self, sweep_id: str) -> None:
        with self._controller.reading() as fleet:
            self._intake.require_room(fleet.sweeps[sweep_id], 1)

    def _secure(self, key: RunKey, start: Start, same_length: bool) -> None:
        """Waits until the store holds the parent at the step that it has now, or a later one."""
        with self._controller.reading() as fleet:
            parent = fleet.run(key)
            step = parent.reported_step if parent.leased else parent.step
            if step == 0:
                raise InputError(f"Run {key.run} has no trained weights to start from. Clone it 'fresh', or wait.")
            if start == "state" and parent.state == "completed" and same_length:
                raise InputError(
                    f"Run {key.run} has no steps left to go on with. Raise args.max_steps or args.num_train_epochs, "
                    "or start from its 'weights'."
                )
            self._controller.apply([Secure(key)])
        deadline = time.monotonic() + _SECURE_SECONDS
        while time.monotonic() < deadline:
            with self._controller.reading() as fleet:
                parent = fleet.run(key)
                stored = parent.stored
                if (stored and stored.step >= step) or (parent.checkpointed and not parent.leased):
                    return
            time.sleep(0.05)
        raise FleetError(f"Run {key.run} wrote no checkpoint in {_SECURE_SECONDS} s. Clone it again later.")

    def _inherit(self, run: Run, parent: Run) -> list[Row]:
        """Gives the clone its origin, and returns the history that it takes over."""
        stored = parent.stored
        if stored is None or (parent.state == "completed" and stored.step < parent.step):
            raise InputError(f"The state of run {parent.key.run} was lost with its host. Clone it 'fresh'.")
        store = self._controller.store
        run.origin = stored.model_copy(update={"location": store.checkpoint_location(run.key, "origin")})
        (path := store.path(run.origin.location)).parent.mkdir(parents=True, exist_ok=True)
        remove(path)
        link_or_copy(store.path(stored.location), path)
        if run.begins == "weights":
            run.start = digest(run.start, stored.id)
            return []
        rows = [row for row in self._controller.registry.histories.rows(parent.key) if row.step <= stored.step]
        # The summary of a parent that has ended is not the clone's.
        summary = {
            name for row in rows[-1:] for name in row.values if name.startswith("train_") or name == "total_flos"
        }
        if rows and "train_loss" in summary:
            rows[-1] = rows[-1].model_copy(
                update={"values": {k: v for k, v in rows[-1].values.items() if k not in summary}}
            )
        run.metrics = {name: value for row in rows for name, value in row.values.items()}
        return rows


def _length(config: RunConfig) -> list[object]:
    return [config.args.get("max_steps"), config.args.get("num_train_epochs")]
