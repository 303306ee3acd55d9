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
from tunefleet_gpuworker.state.trained_weights import modules_in
from tunefleet_gpuworker.state.training_state import CarriedAttribute, ClassState
from tunefleet_gpuworker.state.weight_watch import WeightWatch, checksum

_Path = tuple[str, ...]
_MISSING = object()
_LARGE = 1 << 20
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Scope:
    """Which of a trainer's attributes to look at."""

    skipped: Collection[str]
    """The attributes that the libraries or the fleet change, and that a snapshot holds otherwise, if at all."""
    of_libraries: Collection[str]
    """The attributes that the libraries set up. The class may change them too."""
    packages: Collection[str]
    """The packages that define the class. The watch looks inside their objects."""
    only_watched: Callable[[], Mapping[str, object]]
    """Returns further values by their names. A change to one of these is reported, even if the value is plain."""
    callbacks: Collection[object]


@dataclass(frozen=True)
class _Found:
    value: Any
    is_plain: bool
    is_own: bool


def is_plain(value: object) -> bool:
    if isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
        return False  # It is trained, and a snapshot has the optimizer's moments only for the model's weights.
    try:
        encoding.encode(value, {})
    except (encoding.Unencodable, RecursionError):
        return False
    return True


def _set_aside(value: object) -> Callable[[], object]:
    """Keeps a copy of a plain value in the host's memory. Calling the result gives a copy on the value's devices."""
    tensors: dict[str, torch.Tensor] = {}
    tree = encoding.encode(value, tensors)
    kept = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    return functools.partial(encoding.decode, tree, kept)


def _tensor_fingerprint(tensor: torch.Tensor) -> str:
    """A large tensor is summed on its device, which is quick but would miss values that only swap places."""
    if tensor.numel() > _LARGE:
        return f"{tensor.shape} {checksum(tensor).item()}"
    flat = shards.local(tensor).detach().cpu().contiguous().reshape(-1)
    return f"{tensor.shape} {hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()}"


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
        self._first_fingerprints = {path: self._fingerprint(each.value) for path, each in found.items()}
        self._first_watched = self._only_watched()
        self._lost: list[str] = []

    def _find_carried_elsewhere(self) -> set[int]:
        trainer = self._trainer
        skipped = [value for name, value in vars(trainer).items() if name in self._scope.skipped]
        model = [*trainer.model.modules(), *trainer.model.parameters(), *trainer.model.buffers()]
        others = [trainer, trainer.accelerator, *self._scope.callbacks, *model]
        return {id(each) for each in (*others, *(value for value in skipped if not is_plain(value)))}

    def _walk(self) -> Iterator[tuple[_Path, _Found]]:
        seen: set[int] = set()
        for name, value in list(vars(self._trainer).items()):
            if name not in self._scope.skipped:
                yield from self._visit((name,), value, name not in self._scope.of_libraries, seen)

    def _visit(self, path: _Path, value: object, is_own: bool, seen: set[int]) -> Iterator[tuple[_Path, _Found]]:
        if id(value) in seen:
            return
        if id(value) in self._carried_elsewhere:  # Only which object the attribute holds is the class's own state.
            yield from [(path, _Found(value, False, is_own))] if is_own else []
            return
        is_from_users_package = self._is_users(value)
        is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | GenerationConfig)
        has_parts = hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type | dict | list)
        if is_plain(value):
            yield path, _Found(value, True, is_own)
        elif has_parts and (is_from_users_package or is_record):
            seen.add(id(value))
            yield path, _Found(type(value), False, is_own)
            for name, part in list(vars(value).items()):
                yield from self._visit((*path, name), part, is_own or is_from_users_package, seen)
        elif is_own or modules_in(value):
            yield path, _Found(value, False, is_own)

    def _stand_in(self, value: object) -> object:
        if id(value) in self._carried_elsewhere or isinstance(value, Dataset | PreTrainedTokenizerBase | io.IOBase):
            return str(id(value))
        if isinstance(value, type | ModuleType):
            return value.__name__
        if isinstance(value, torch.nn.Module):
            return self._module_fingerprint(value)
        return _tensor_fingerprint(value) if isinstance(value, torch.Tensor) else None

    def _module_fingerprint(self, module: torch.nn.Module) -> str:
        """Covers the weights, the buffers, and the plain attributes of users' own layers."""
        if id(module) not in self._weight_watches:
            self._weight_watches[id(module)] = module, WeightWatch(module)
        changed_weights = len(self._weight_watches[id(module)][1].rewritten())
        own_layers = [each for each in module.modules() if self._is_users(each)]
        attributes = [value for each in own_layers for name, value in vars(each).items() if name not in _OF_ANY_MODULE]
        others = [*module.buffers(), *filter(is_plain, attributes)]
        return f"{id(module)} {changed_weights} {self._fingerprint(others)}"

    def _is_users(self, value: object) -> bool:
        return type(value).__module__.partition(".")[0] in self._scope.packages

    def _fingerprint(self, value: object) -> object:
        """Equal for a value that has not changed."""
        hasher = _Hasher(self._stand_in)
        try:
            hasher.dump(value)
        except Exception:  # noqa: BLE001 - Each of the user's objects may refuse in its own way.
            # A generator cannot be looked into, and exists to change. A lock or a client has no bearing on training.
            return object() if isinstance(value, Iterator) else id(value)
        return hashlib.sha256(hasher.buffer.getbuffer()).hexdigest()

    def _only_watched(self) -> dict[str, object]:
        return {name: self._fingerprint(value) for name, value in self._scope.only_watched().items()}

    def capture(self) -> ClassState:
        state, found = ClassState(), dict(self._walk())
        lost = [".".join(path) for path in self._first_objects if path not in found and not self._exists(path)]
        for path, each in found.items():
            is_changed = self._fingerprint(each.value) != self._first_fingerprints.get(path, _MISSING)
            if not each.is_plain:
                lost += [".".join(path)] if is_changed else []
            elif (is_changed or each.is_own) and not any(".".join(path).startswith(f"{name}.") for name in lost):
                is_same_object = each.value is self._first_objects.get(path, _MISSING)
                began_as = str(self._first_fingerprints.get(path, ""))
                state.attributes.append(CarriedAttribute(list(path), each.value, is_changed, is_same_object, began_as))
        lost += [name for name, now in self._only_watched().items() if now != self._first_watched.get(name)]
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

    def begun_otherwise(self, saved: ClassState) -> list[str]:
        """The saved attributes with which this trainer began otherwise than the trainer that saved them."""
        first = self._first_fingerprints
        return [".".join(each.path) for each in saved.attributes if each.began_as != first.get(tuple(each.path), "")]

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Afterwards each plain attribute is as it was before the block."""
        before = {path: each.value for path, each in self._walk() if each.is_plain}
        fingerprints = {path: self._fingerprint(value) for path, value in before.items()}
        copies = {path: _set_aside(value) for path, value in before.items()}
        try:
            yield
        finally:
            for path, each in list(self._walk()):
                if each.is_plain and path not in before:
                    delattr(self._owner_of(path), path[-1])
            for path, value in before.items():
                if self._fingerprint(value) != fingerprints[path]:
                    _overwrite(value, shards.restored(copies[path](), self._trainer.model.parameters()))
                if (owner := self._owner_of(path)) is not None and getattr(owner, path[-1], _MISSING) is not value:
                    object.__setattr__(owner, path[-1], value)
