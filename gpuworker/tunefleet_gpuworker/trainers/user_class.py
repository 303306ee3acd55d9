"""Makes an adapter for a user's subclass of one of TRL's trainers.

The fleet's own classes come first in the bases, so their hooks surround the user's methods as they surround TRL's.
"""

import dataclasses
import dis
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.trainers import TRAINERS
from tunefleet_gpuworker.inputs.user_code import UserCode
from tunefleet_gpuworker.process import ranks
from tunefleet_gpuworker.state.attribute_watch import AttributeWatch, Scope
from tunefleet_gpuworker.state.training_state import ClassState
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.registry import ADAPTERS

_NEAREST = {
    "ORPOTrainer": "trainer: dpo with args.loss_type: [sigmoid_norm, sft], which also adds SFT's loss to a preference "
    "loss on the mean log-probabilities, but has a reference model",
    "CPOTrainer": "trainer: dpo with args.loss_type: [sigmoid, sft], which has a reference model",
    "OnlineDPOTrainer": "trainer: rloo, which also learns from rewards for its own completions",
    "AsyncGRPOTrainer": "trainer: grpo",
    **dict.fromkeys(
        ("AsyncDistillationTrainer", "IWOPDTrainer", "SDFTTrainer", "SDPOTrainer"), "trainer: distillation"
    ),
    "Trainer": "a subclass of SFTTrainer, which takes the same overrides",
}
"""For TRL's and Transformers' other trainers, the nearest thing that the fleet can train."""
_RESTORED_IN_A_SAMPLER = ("generator", "epoch")


def base_trainer_of(user_class: object, name: str) -> str:
    """The name that the spec has for the trainer from which the class derives."""
    if not (isinstance(user_class, type) and issubclass(user_class, Trainer)):
        raise InputError(f"{name} is not a trainer's class. Give a subclass of one of TRL's, such as SFTTrainer.")
    for trainer, adapter in ADAPTERS.items():
        if issubclass(user_class, adapter.trl_class):
            return trainer
    known = ", ".join(f"{info.trl_name}Trainer" for info in TRAINERS.values())
    nearest = next(_NEAREST[each.__name__] for each in user_class.__mro__ if each.__name__ in _NEAREST)
    raise InputError(
        f"{name} derives from none of the trainers that the fleet can pause and resume: {known}. The nearest thing "
        f"that works is {nearest}."
    )


def config_class_of(user_class: type[Trainer], default: type[TrainingArguments]) -> type[TrainingArguments]:
    """The config class that the class, or else its nearest base, points to."""
    candidates = (candidate for each in user_class.__mro__ for candidate in _config_candidates(each))
    return next((each for each in candidates if isinstance(each, type) and issubclass(each, default)), default)


def _config_candidates(trainer_class: type) -> Iterator[object]:
    """Its attribute `config_class`, the annotation of `args`, and for `NameTrainer` a `NameConfig` in its module."""
    yield vars(trainer_class).get("config_class")
    variables = _module_variables(trainer_class)
    annotation = getattr(vars(trainer_class).get("__init__"), "__annotations__", {}).get("args")
    if isinstance(annotation, str):
        yield from (variables.get(word) for word in re.findall(r"\w+", annotation))
    else:
        yield from (annotation, *typing.get_args(annotation))
    yield variables.get(trainer_class.__name__.removesuffix("Trainer") + "Config")


def _module_variables(trainer_class: type) -> dict[str, Any]:
    """A pickled class has no module here, but its methods have the variables that they use."""
    method = next(_methods_of([trainer_class]), None)
    return method.__globals__ if method else getattr(sys.modules.get(trainer_class.__module__), "__dict__", {})


def require_config_class(config_class: object, name: str, adapter: type[FleetTrainer]) -> None:
    wanted = adapter.config_class
    if not (isinstance(config_class, type) and issubclass(config_class, wanted)):
        raise InputError(f"{name} is not a subclass of {wanted.__name__}, which {adapter.trl_class.__name__} takes.")


def adapter_for(config: RunConfig, code: UserCode) -> type[FleetTrainer]:
    adapter = ADAPTERS[config.trainer]
    if config.trainer_class is None:
        return adapter
    loaded, name = code.load(config.trainer_class), config.trainer_class.call
    user_class, kwargs = without_arguments(loaded)
    if (base := base_trainer_of(user_class, name)) != config.trainer:
        raise InputError(f"{name} is a {base} trainer, but the spec has it as {config.trainer}. Correct trainer.base.")
    if config.config_class:
        config_class = code.load(config.config_class)
        require_config_class(config_class, config.config_class.call, adapter)
    else:
        config_class = config_class_of(user_class, adapter.config_class)
    if clashes := _names_of(_own_classes(user_class, adapter)) & _fleets_names(adapter) - {"config_class"}:
        raise InputError(f"{name} has an attribute '{min(clashes)}', a name that the fleet uses too. Rename it.")
    attributes = {
        "base_adapter": adapter,
        "user_class": user_class,
        "user_kwargs": kwargs,
        "config_class": config_class,
    }
    return type(user_class.__name__, (UserClassAdapter, adapter, user_class), attributes | {"__module__": __name__})


def without_arguments(loaded: Callable[..., Any]) -> tuple[Any, dict[str, Any]]:
    """A class, and the keywords that the spec's `kwargs` or a `functools.partial` give it."""
    return (loaded.func, loaded.keywords) if isinstance(loaded, functools.partial) else (loaded, {})


def parameters_of(adapter: type[FleetTrainer]) -> set[str]:
    """The arguments that the trainer takes by name, with those that a user's class passes on to its bases."""
    names: set[str] = set()
    for each in getattr(adapter, "user_class", adapter.trl_class).__mro__:
        if "__init__" in vars(each):
            parameters = list(inspect.signature(vars(each)["__init__"]).parameters.values())[1:]
            names |= {one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
            if not any(one.kind == one.VAR_KEYWORD for one in parameters):
                break
    return names


class UserClassAdapter(FleetTrainer):
    base_adapter: ClassVar[type[FleetTrainer]]
    user_class: ClassVar[type[Trainer]]
    user_kwargs: ClassVar[dict[str, Any]]
    _attribute_watch: AttributeWatch | None = None

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        try:
            super().__init__(inputs, **arguments)
        except (AttributeError, TypeError) as error:
            if "teacher_model" in parameters_of(type(self)) - arguments.keys():
                error.add_note(f"{self.user_class.__name__} takes a teacher_model, and the spec has no teacher.")
            raise
        self.user_callbacks.adopt_from(self.callback_handler)

    def arguments_to_pass(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the empty arguments, as a script would, so that the class's own defaults count."""
        parameters = inspect.signature(self.user_class.__init__).parameters
        required = {name for name, each in parameters.items() if each.default is each.empty}
        arguments = arguments | {"callbacks": self.user_callbacks.all() or None}
        arguments = {name: value for name, value in arguments.items() if value is not None or name in required}
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for name in [name for name in arguments if name not in parameters and not takes_any]:
            raise InputError(
                f"{self.user_class.__name__} does not take '{name}', which this run needs. Give its __init__ "
                "**kwargs, and pass them on."
            )
        return arguments | self.user_kwargs

    def tokenized(self, rows: Dataset, *arguments: Any) -> Dataset:
        self.inputs.tokenized_rows.clear()  # The class may prepare other rows under the same name.
        return super().tokenized(rows, *arguments)

    def has_trls_preparation(self) -> bool:
        return not compat.prepares_rows_itself(self.user_class, self.trl_class)

    def watch_class_state(self) -> None:
        libraries = self.trl_class.__mro__
        of_libraries = _set_on_self(_methods_of(libraries))
        volatile = _set_on_self(each for each in _methods_of(libraries) if each.__name__ != "__init__")
        carried = {*self.carried_attributes, *(of_libraries & {compat.COMPLETION_LOGS})}
        scope = Scope(
            skipped=volatile | _fleets_names(self.base_adapter) | carried | {"data_collator"},
            of_libraries=of_libraries,
            packages={each.__module__.partition(".")[0] for each in _own_classes(self.user_class, self.base_adapter)},
            only_watched=lambda: dict(self._uncarried_values()),
            callbacks=self.user_callbacks.all(),
        )
        self._attribute_watch = AttributeWatch(self, scope)

    def _uncarried_values(self) -> Iterator[tuple[str, object]]:
        """Variables of the class and its module, additions to `self.state`, and the collator's and sampler's state."""
        for each in _own_classes(self.user_class, self.base_adapter):
            for label, variables in ((each.__name__, vars(each)), (each.__module__, _module_variables(each))):
                names = [name for name, value in variables.items() if not name.startswith("__") and _is_data(value)]
                yield from ((f"{label}.{name}", variables[name]) for name in names)
        added = vars(self.state).keys() - {field.name for field in dataclasses.fields(self.state)}
        yield from ((f"state.{name}", getattr(self.state, name)) for name in added)
        # A rebuilt run fetches some batches again, which would move these on twice.
        for label, helper in (("data_collator", self.data_collator), ("sampler", self.train_sampler)):
            for name, value in getattr(helper, "__dict__", {}).items():
                if label != "sampler" or name not in _RESTORED_IN_A_SAMPLER:
                    yield f"{label}.{name}", value

    def capture_class_state(self) -> ClassState:
        assert self._attribute_watch is not None
        state = self._attribute_watch.capture()
        state.lost = list(dict.fromkeys(name for of_rank in ranks.gather(state.lost) for name in of_rank))
        self._warn_of(state.lost)
        return state

    def restore_class_state(self, saved: ClassState) -> None:
        assert self._attribute_watch is not None
        self.user_callbacks.restored_by_trainer = self._attribute_watch.restore(saved)
        self._warn_of(saved.lost)
        self.warnings += [
            f"A 'state' clone would have begun with another '{name}' than its parent, but has taken the parent's, "
            "which training has changed. Keep settings and state in separate attributes, or start from 'weights'."
            for name in (self._attribute_watch.begun_otherwise(saved) if saved.is_for_clone else ())
        ]

    def _warn_of(self, lost: list[str]) -> None:
        self.warnings += [
            f"{self.user_class.__name__} changes '{name}' as it trains, and a snapshot cannot hold that. A run that is "
            "rebuilt starts it anew, and may then differ from plain TRL. Keep such state in the trainer's own "
            "attributes, as numbers, text, tensors or containers of those."
            for name in lost
        ]

    def keeping_class_state(self) -> AbstractContextManager[None]:
        return self._attribute_watch.undoing_changes() if self._attribute_watch else nullcontext()


def _is_data(value: object) -> bool:
    return not isinstance(value, type | ModuleType) and not inspect.isroutine(value)


def _own_classes(user_class: type, adapter: type[FleetTrainer]) -> list[type]:
    return [each for each in user_class.__mro__ if each not in adapter.trl_class.__mro__]


def _methods_of(classes: Iterable[type]) -> Iterator[FunctionType]:
    members = (inspect.unwrap(member) for each in classes for member in vars(each).values() if callable(member))
    return (member for member in members if isinstance(member, FunctionType))


def _set_on_self(methods: Iterable[FunctionType]) -> set[str]:
    """The names to which the methods assign as `self.name`."""
    return {name for method in methods for name in _stored_by(method.__code__)}


@functools.lru_cache(maxsize=4096)
def _stored_by(code: CodeType) -> set[str]:
    steps = pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    return {store.argval for load, store in steps if store.opname == "STORE_ATTR" and load.argval == "self"}


def _names_of(classes: list[type]) -> set[str]:
    """The methods and attributes that the classes define."""
    members = {name for each in classes for name in (*vars(each), *vars(each).get("__annotations__", ()))}
    return {name for name in members if not name.startswith("__")} | _set_on_self(_methods_of(classes))


def _fleets_names(adapter: type[FleetTrainer]) -> set[str]:
    """The names that the fleet adds to TRL's trainer."""
    libraries = list(adapter.trl_class.__mro__)
    return _names_of([UserClassAdapter, *(each for each in adapter.__mro__ if each not in libraries)]) - _names_of(
        libraries
    )
