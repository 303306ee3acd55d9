"""Chained sweeps: a run that starts from a parent sweep waits for the parent to end, then inherits a model."""

import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping

from tunefleet_common.errors import Fault, SpecError, suggest
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.ranking import Standing
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec.config import NAMED_MODELS, ModelSpec, RewardModel, RunConfig
from tunefleet_common.spec.trainers import info_of
from tunefleet_common.store import layout
from tunefleet_common.store.definitions import Inherited, Parent, SweepDefinition
from tunefleet_controller.loop import Controller
from tunefleet_controller.persistence.definitions import Definitions
from tunefleet_controller.scheduler.events import ParentEnded, Score
from tunefleet_controller.scheduler.indexed_records import Fleet
from tunefleet_controller.views import Views


def _lineage(definitions: Definitions, sweeps: list[str]) -> list[str]:
    """The ids of these sweeps and of all their ancestors."""
    for id in (found := list(sweeps)):
        parents = definitions.sweeps[id].parents.values() if id in definitions.sweeps else ()
        found += [parent.id for parent in parents if parent.id not in found]
    return found


def adopted(definitions: Definitions, old: str, new: str, its_parents: Iterable[Parent]) -> dict[str, SweepDefinition]:
    """New definitions for the children of `old` that have inherited nothing yet, with `new` as their parent."""
    children, ancestors = {}, _lineage(definitions, [parent.id for parent in its_parents])
    for id, child in definitions.sweeps.items():
        for name, parent in child.parents.items():
            if parent.id == old and not parent.ranks and id not in ancestors:
                children[id] = child.model_copy(update={"parents": child.parents | {name: Parent(id=new)}})
    return children


def find_parent(fleet: Fleet, definitions: Definitions, name: str, child: str) -> Parent:
    if (parent := fleet.named(name)) is None:
        known = [sweep.name for sweep in fleet.sweeps.values() if not sweep.deleted and sweep.id != child]
        problem = f"there is no sweep named '{name}'. Submit that one too. {suggest(name, known, 'sweeps')}"
        raise SpecError([Fault(("model", "sweep"), problem)])
    if child in _lineage(definitions, [parent.id]):
        problem = f"'{name}' starts from this sweep, so they would form a cycle. Give this one another name."
        raise SpecError([Fault(("model", "sweep"), problem)])
    return Parent(id=parent.id)


def require_right_kinds(configs: list[RunConfig], parents: Mapping[str, Parent], definitions: Definitions) -> None:
    """Refuses a parent sweep whose models cannot play their part: reward models only score, and others only write."""
    trainers = {
        name: definitions.sweeps[each.id].trainer for name, each in parents.items() if each.id in definitions.sweeps
    }
    if faults := dict.fromkeys(fault for config in configs for fault in _kind_faults(config, trainers)):
        raise SpecError(list(faults))


def _kind_faults(config: RunConfig, trainers: Mapping[str, str]) -> Iterator[Fault]:
    for index, reward in enumerate(config.rewards):
        name = reward.model.sweep if isinstance(reward, RewardModel) else None
        if name and name in trainers and not info_of(trainers[name]).is_scorer:
            problem = f"'{name}' trains with {trainers[name]}, so its models give no scores. Name a reward sweep."
            yield Fault(("rewards", index, "model", "sweep"), problem)
    for key in NAMED_MODELS:
        name = model.sweep if (model := getattr(config, key)) else None
        if name is None or name not in trainers:
            continue
        if not info_of(trainers[name]).trains:
            yield Fault((key, "sweep"), f"'{name}' only evaluates, so it has no models. Name the model itself.")
        elif info_of(trainers[name]).is_scorer and not config.trainer_info.is_scorer:
            problem = f"'{name}' trains reward models, which generate no text. Name it under rewards."
            yield Fault((key, "sweep"), problem)


def _model_in(location: str, files: Iterable[str], dtype: str, parent: RunConfig) -> ModelSpec:
    """The spec that loads a parent run's model, on the same base as the parent run used."""
    here, model = layout.STORED + location, parent.model
    kwargs = {} if model.factory else dict(model.kwargs)
    kwargs |= {"trust_remote_code": True} if parent.args.get("trust_remote_code") else {}
    if "adapter_config.json" not in files:
        place = {"name": here}
    elif "base/config.json" in files:  # A quantized base has been saved in quantized form.
        place = {"name": f"{here}/base", "adapter": here}
        kwargs.pop("quantization_config", None)
    else:
        place = model.model_dump(include={"name", "revision", "quantization"}) | {"adapter": here}
    return ModelSpec.model_validate(place | {"dtype": dtype, "kwargs": kwargs})


def _before_any_freed(parent: SweepView) -> Iterator[Standing[RunView]]:
    """The ranking down to the first model that `tunefleet gc` has freed, whose rank no other model may take."""
    return itertools.takewhile(lambda standing: not standing.runs[0].is_freed, parent.standings())


def _best_models(parent: SweepView) -> list[RunView]:
    """For each configuration that has a model to give, best first, its best seed that has one."""
    able = ([run for run in standing.runs if run.model and run.may_win] for standing in _before_any_freed(parent))
    return [seeds[0] for seeds in able if seeds]


def _unwritten(parent: SweepView, ranks: int) -> list[int]:
    """The runs that were set aside and have no model, among the first `ranks` configurations that could give one."""
    able = (
        [run for run in standing.runs if (run.model and run.may_win) or run.gets_model_on_request]
        for standing in _before_any_freed(parent)
    )
    firsts = itertools.islice(filter(None, able), ranks)
    return [run.id for seeds in firsts if all(run.gets_model_on_request for run in seeds) for run in seeds]


def _choose(best: list[RunView], ranks: set[int], parent: Parent, all_runs: list[RunView]) -> dict[int, RunView]:
    """Assigns a parent's run to each of `ranks`.

    Ranks that were assigned earlier keep their runs, even if the parent has trained further. The other ranks take the
    remaining configurations, best first.
    """
    given = {each.run for each in parent.ranks.values()}
    configurations = {run.configuration or run.id for run in all_runs if run.id in given}
    free = (rank for rank in itertools.count(1) if rank not in parent.ranks)
    rest = (run for run in best if (run.configuration or run.id) not in configurations)
    return {rank: run for rank, run in zip(free, rest, strict=False) if rank in ranks}


class Inheritance:
    """The follower that gives ended parents' models to their child sweeps.

    A child has its own copy of each inherited model, so the child outlives its parent.
    """

    def __init__(self, controller: Controller, views: Views, intake_lock: threading.RLock) -> None:
        self._controller, self._views, self._intake_lock = controller, views, intake_lock

    def __call__(self, changed: str, _: Iterable[int]) -> None:
        with self._controller.reading() as fleet:
            due = [
                (child, name)
                for child in {key.sweep for key in fleet.awaiting}
                for name, parent in self._controller.definitions.sweeps[child].parents.items()
                if changed in (child, parent.id) and not fleet.is_active(parent.id)
            ]
        for child, name in due:
            self._hand_down(child, name)

    def _hand_down(self, child: str, name: str) -> None:
        definitions = self._controller.definitions
        with self._controller.reading() as fleet:
            configs = {key.run: definitions.runs[key].config for key in fleet.awaiting if key.sweep == child}
            parent_id = definitions.sweeps[child].parents[name].id
            parent = self._views.sweep(parent_id) if parent_id in fleet.sweeps else None
        if parent and parent.active:
            return
        best = _best_models(parent) if parent else []
        lacking = (model for config in configs.values() for model in definitions.sweeps[child].lacks(config))
        ranks = {model.rank or 1 for model in lacking if model.sweep == name}
        if parent and (unwritten := _unwritten(parent, max(ranks, default=0))):
            self._controller.apply([Score(parent_id, unwritten)])  # This is called again once they are written.
            return
        chosen = _choose(best, ranks, definitions.sweeps[child].parents[name], parent.runs if parent else [])
        inherited = {rank: self._copy(child, RunKey(parent_id, run.id), run) for rank, run in chosen.items()}
        warnings = [
            f"Run {run.id} of '{name}' was {run.state} at step {run.step} of {run.total_steps}, and runs start from it."
            for run in chosen.values()
            if run.state != "completed"
        ]
        warnings += [
            f"Runs start from run {run.id} of '{name}', though another seed of its configuration has no finite score."
            for run in chosen.values()
            if run.configuration and run.mean is None
        ]
        if parent and parent.best in [run.id for run in chosen.values()]:
            warnings += [f"In '{name}', which this sweep starts from: {notice}" for notice in parent.notices]
        with self._intake_lock:
            definition = self._controller.definitions.sweeps[child].model_copy(deep=True)
            if definition.parents[name].id != parent_id:  # The parent was replaced during the copy.
                return
            definition.parents[name].ranks |= inherited
            if (problems := _problems(definition, configs, name, len(best), parent)) or inherited:
                ended = ParentEnded(child, problems, bool(best), warnings)
                self._controller.apply([ended], Definitions({child: definition}))

    def _copy(self, child: str, key: RunKey, run: RunView) -> Inherited:
        store, location = self._controller.store, layout.parent_model(child, key, run.selected_step or run.step)
        store.copy(store.location_of(str(run.model)), location)
        dtype = json.loads(store.read(f"{location}/tunefleet.json"))["model"]["dtype"]
        config = self._controller.definitions.resolved(key)
        return Inherited(run=run.id, model=_model_in(location, store.files(location), dtype, config))


def _problems(
    definition: SweepDefinition, configs: dict[int, RunConfig], name: str, models: int, parent: SweepView | None
) -> dict[int, str | None]:
    """By run number: None if the run has all its models, or else why this parent leaves the run without a model."""
    if parent and any(run.is_freed for run in parent.runs):
        problem = f"`tunefleet gc` has left the sweep '{name}' only its best {models} model{'s' * (models != 1)}"
    elif models:
        problem = f"the sweep '{name}' ended with only {models} model{'s' * (models > 1)}"
    elif parent and parent.runs:
        problem = f"The sweep '{name}' ended with no model to start from. Its status says why. Resume that sweep first."
    else:
        problem = f"The sweep '{name}' was deleted before it gave a model to start from. Submit both again."
    lacks = {number: {model.sweep for model in definition.lacks(config)} for number, config in configs.items()}
    return {number: problem if names else None for number, names in lacks.items() if not names or name in names}
