"""Finds the state of a user's trainer class: the plain values that a snapshot carries, and all else that has changed.

Nothing is known about the class, so its attributes are compared with what they held as training began.
"""

import dataclasses
import functools
import hashlib
import io
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy
import torch
from datasets import Dataset
from transformers import GenerationConfig, PreTrainedTokenizerBase

from tunefleet_gpuworker.state import encoding, shards
from tunefleet_gpuworker.state.training_state import CarriedAttribute, ClassState
from tunefleet_gpuworker.state.weight_watch import WeightWatch

_Path = tuple[str, ...]
_MISSING = object()


@dataclass(frozen=True)
class Scope:
    """Which of a trainer's attributes to look at."""

    skipped: Collection[str]
    """The attributes that the libraries or the fleet change, and that a snapshot holds otherwise, if at all."""
    of_libraries: Collection[str]
    """The attributes that the libraries set up. The class may change them too."""
    packages: Collection[str]
    """The packages that define the class. The watch looks inside their objects."""
    namespaces: Mapping[str, Mapping[str, object]]
    """The variables of the class and of its module, by a label. Changes to these are only reported."""


@dataclass(frozen=True)
class _Found:
    value: Any
    is_plain: bool
    is_own: bool


def _is_plain(value: object) -> bool:
    try:
        encoding.encode(value, {})
    except (encoding.Unencodable, RecursionError):
        return False
    return True


def _copy(value: object) -> object:
    """A copy of a plain value, in which tensors have no history."""
    tensors: dict[str, torch.Tensor] = {}
    tree = encoding.encode(value, tensors)
    return encoding.decode(tree, {name: tensor.detach() for name, tensor in tensors.items()})


def _overwrite(target: Any, value: Any) -> bool:
    """Gives a mutable object the contents of `value`. Returns whether that could be done."""
    if isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, torch.Tensor) and target.shape == value.shape:
        target.detach().copy_(value)
    elif isinstance(target, numpy.ndarray) and target.shape == value.shape:
        target[...] = value
    else:
        return False
    return True


class _Hasher(cloudpickle.Pickler):
    """Pickles a value for comparing. `stand_in` gives what stands for an object, or None to pickle the object."""

    def __init__(self, stand_in: Callable[[object], object]) -> None:
        super().__init__(buffer := io.BytesIO())
        self.buffer, self.persistent_id = buffer, stand_in
        self.fast = True  # Without a memo, the bytes do not depend on which equal objects are the same object.


class AttributeWatch:
    """Create this as training begins, in a rebuilt run too, and before any attribute is restored."""

    def __init__(self, trainer: Any, scope: Scope) -> None:
        self._trainer, self._scope = trainer, scope
        self._weight_watches: dict[int, tuple[torch.nn.Module, WeightWatch]] = {}
        self._carried_elsewhere = self._find_carried_elsewhere()
        found = dict(self._walk())
        self._first_objects = {path: each.value for path, each in found.items()}
        self._first_prints = {path: self._print(each.value) for path, each in found.items()}
        self._first_variables = self._variables()
        self._lost: list[str] = []

    def _find_carried_elsewhere(self) -> set[int]:
        trainer = self._trainer
        skipped = [value for name, value in vars(trainer).items() if name in self._scope.skipped]
        model = [*trainer.model.modules(), *trainer.model.parameters(), *trainer.model.buffers()]
        others = [trainer, trainer.accelerator, *trainer.callback_handler.callbacks, *model]
        return {id(each) for each in (*others, *(value for value in skipped if not _is_plain(value)))}

    def _walk(self) -> Iterator[tuple[_Path, _Found]]:
        seen: set[int] = set()
        for name, value in list(vars(self._trainer).items()):
            if name not in self._scope.skipped:
                yield from self._visit((name,), value, name not in self._scope.of_libraries, seen)

    def _visit(self, path: _Path, value: object, is_own: bool, seen: set[int]) -> Iterator[tuple[_Path, _Found]]:
        if id(value) in self._carried_elsewhere or id(value) in seen:
            return
        is_from_users_package = type(value).__module__.partition(".")[0] in self._scope.packages
        is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | GenerationConfig)
        has_parts = hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type | dict | list)
        if _is_plain(value):
            yield path, _Found(value, True, is_own)
        elif has_parts and (is_from_users_package or is_record):
            seen.add(id(value))
            yield path, _Found(type(value), False, is_own)
            for name, part in list(vars(value).items()):
                yield from self._visit((*path, name), part, is_own or is_from_users_package, seen)
        elif is_own or any(isinstance(each, torch.nn.Module) for each in _with_items(value)):
            yield path, _Found(value, False, is_own)

    def _stand_in(self, value: object) -> object:
        if id(value) in self._carried_elsewhere or isinstance(value, Dataset | PreTrainedTokenizerBase | io.IOBase):
            return "the same"
        if isinstance(value, type | ModuleType):
            return value.__name__
        if isinstance(value, torch.nn.Module):
            if id(value) not in self._weight_watches:
                self._weight_watches[id(value)] = value, WeightWatch(value)
            return f"{id(value)} with {len(self._weight_watches[id(value)][1].rewritten())} changed weights"
        if isinstance(value, torch.Tensor):
            flat = shards.local(value).detach().cpu().contiguous().reshape(-1)
            return f"{value.shape} {hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()}"
        return None

    def _print(self, value: object) -> object:
        """Equal for a value that has not changed."""
        hasher = _Hasher(self._stand_in)
        try:
            hasher.dump(value)
        except Exception:  # noqa: BLE001 - Each of the user's objects may refuse in its own way.
            # A generator cannot be looked into, and exists to change. A lock or a client has no bearing on training.
            return object() if isinstance(value, Iterator) else id(value)
        return hashlib.sha256(hasher.buffer.getbuffer()).digest()

    def _variables(self) -> dict[str, object]:
        return {
            f"{label}.{name}": self._print(value)
            for label, namespace in self._scope.namespaces.items()
            for name, value in list(namespace.items())
            if not name.startswith("__") and _is_plain(value)
        }

    def capture(self) -> ClassState:
        state, found = ClassState(), dict(self._walk())
        lost = [".".join(path) for path in self._first_objects if path not in found and not self._exists(path)]
        for path, each in found.items():
            is_changed = self._print(each.value) != self._first_prints.get(path, _MISSING)
            if not each.is_plain:
                lost += [".".join(path)] if is_changed else []
            elif (is_changed or each.is_own) and not any(".".join(path).startswith(f"{name}.") for name in lost):
                is_same_object = each.value is self._first_objects.get(path, _MISSING)
                state.attributes.append(CarriedAttribute(list(path), each.value, is_changed, is_same_object))
        lost += [name for name, now in self._variables().items() if now != self._first_variables.get(name)]
        self._lost = state.lost = list(dict.fromkeys([*self._lost, *lost]))
        return state

    def _owner_of(self, path: _Path) -> Any:
        return functools.reduce(lambda owner, name: getattr(owner, name, None), path[:-1], self._trainer)

    def _exists(self, path: _Path) -> bool:
        return hasattr(self._owner_of(path), path[-1])

    def restore(self, saved: ClassState) -> set[int]:
        """Returns the ids of the objects that were filled in place."""
        self._lost, filled = saved.lost, set()
        for each in saved.attributes:
            path, value = tuple(each.path), shards.restored(each.value, self._trainer.model.parameters())
            if (owner := self._owner_of(path)) is None:  # A clone's class may lack the object.
                continue
            present = getattr(owner, path[-1], None)
            if each.is_same_object and type(present) is type(value) and _overwrite(present, value):
                filled.add(id(present))
            else:
                object.__setattr__(owner, path[-1], value)
        return filled

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Afterwards each plain attribute is as it was before the block."""
        before = {path: each.value for path, each in self._walk() if each.is_plain}
        prints = {path: self._print(value) for path, value in before.items()}
        copies = {path: _copy(value) for path, value in before.items()}
        try:
            yield
        finally:
            for path, each in list(self._walk()):
                if each.is_plain and path not in before:
                    delattr(self._owner_of(path), path[-1])
            for path, value in before.items():
                if self._print(value) != prints[path]:
                    _overwrite(value, shards.restored(copies[path], self._trainer.model.parameters()))
                if (owner := self._owner_of(path)) is not None and getattr(owner, path[-1], _MISSING) is not value:
                    object.__setattr__(owner, path[-1], value)


def _with_items(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
