"""Notices when users' code has patched the training libraries, which all the runs in a process share.

The watch keeps a copy of every namespace in those libraries: each module, each class, and each dict in either, such as
the table of activation functions. A difference is a patch, unless it is of a kind that the libraries make themselves.
"""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from huggingface_hub.constants import HF_HOME

from tunefleet_gpuworker.process import native_settings
from tunefleet_gpuworker.trainers import compat

_LIBRARIES = frozenset({
    "accelerate", "bitsandbytes", "builtins", "datasets", "math", "numpy", "peft", "random", "safetensors",
    "tokenizers", "torch", "transformers", "trl",
})  # fmt: skip
_PACKAGES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), HF_HOME)
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_PRIVATE = re.compile(r"\._(?!_\w+__$)")
_COUNTERS = frozenset({"torch.utils.hooks.RemovableHandle.next_id"})
"""Names that look like settings, but are counters: torch increments `next_id` for each hook that is registered."""
_ABSENT = object()

Patches = dict[str, object]
"""For each patched name, a value that differs if the name is patched once more."""


def start() -> None:
    """Starts the watch. Call this before any users' code is loaded. Only the first call takes time."""
    _watch()


def patches() -> Patches:
    """All that differs from when the watch started."""
    return _watch().patches()


def differing(before: Patches, after: Patches) -> list[str]:
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


class _Namespace:
    """A watched namespace, with a copy of its entries. `owner` is the module or class, or None for a table."""

    def __init__(self, name: str, owner: object, entries: Mapping[Any, Any]) -> None:
        self._name, self._owner, self._entries = name, owner, entries
        # A table's class may import or build things when it is read in the usual way.
        self._items = dict.items(entries) if isinstance(entries, dict) else entries.items()
        self._before = dict(self._items)

    def patches(self) -> Iterator[tuple[str, object]]:
        with suppress(Exception):  # A new value may not be comparable: a tensor, for example.
            if self._before == self._entries:  # The fast path, and nearly all of the work: C compares by identity.
                return
        present = dict(self._items)
        for key in present.keys() | self._before.keys():
            old, new = self._before.get(key, _ABSENT), present.get(key, _ABSENT)
            if old is new:
                continue
            if self._is_patch(name := f"{self._name}.{key}", old, new):
                yield name, id(new)
            elif new is _ABSENT:
                del self._before[key]
            else:
                self._before[key] = new

    def _is_patch(self, name: str, old: object, new: object) -> bool:
        code = _code_of(new)
        if code and not _library_of(code):
            if code.co_filename.startswith(_PACKAGES):
                if isinstance(self._owner, type) or "hook" in name:
                    return True
            elif not code.co_filename.startswith(_PYTHONS_OWN):
                return True
        # Libraries keep their own state under private names, fill in names lazily, and register what they load.
        if _PRIVATE.search(name) or name in _COUNTERS or old is _ABSENT or old is None:
            return False
        if callable(old) or _code_of(old):
            return old != new and not (code and self._is_own_wrapper(code))
        is_setting = self._owner is not None and isinstance(old, bool | int | float | str)
        return is_setting and (type(old) is not type(new) or old != new)

    def _is_own_wrapper(self, code: CodeType) -> bool:
        """A library may wrap its own functions when they are first needed. torch wraps each optimizer's `step`."""
        is_optimizer = isinstance(self._owner, type) and issubclass(self._owner, torch.optim.Optimizer)
        wrappers = {self._name.partition(".")[0], *["torch"] * is_optimizer}
        return "<locals>" in code.co_qualname and _library_of(code) in wrappers


def _code_of(value: Any) -> CodeType | None:
    """The code behind a callable. Goes by type, since some objects import a module on any attribute access."""
    kind = type(value)
    if kind is FunctionType:
        return value.__code__
    if kind in (staticmethod, classmethod, MethodType):
        return _code_of(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return _code_of(value.func)
    call = value.fget if kind is property else vars(kind).get("__call__")
    return call.__code__ if type(call) is FunctionType else None


def _library_of(code: CodeType) -> str | None:
    folders = ((name, folder) for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ()))
    return next((name for name, folder in folders if code.co_filename.startswith(f"{folder}/")), None)


def _is_watched(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _table_in(value: Any) -> dict[Any, Any] | None:
    return value if issubclass(type(value), dict) else compat.interface_entries(value)


class _Watch:
    """Watches the libraries' namespaces. Also an import hook, so a later import is copied before it can be patched."""

    def __init__(self) -> None:
        self._namespaces: dict[int, _Namespace] = {}
        self._native_settings = native_settings.read()
        for name, module in list(sys.modules.items()):
            if _is_watched(name) and issubclass(type(module), ModuleType):
                self.add(name, module)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _is_watched(name) else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _WatchingLoader(name, spec.loader.path)
        return spec

    def add(self, name: str, owner: ModuleType | type) -> None:
        if id(owner) in self._namespaces:
            return
        self._namespaces[id(owner)] = _Namespace(name, owner, vars(owner))
        for key, value in list(vars(owner).items()):
            if issubclass(type(value), type):
                if _is_watched(value.__module__):
                    self.add(f"{value.__module__}.{value.__qualname__}", value)
            elif not key.startswith("__") and (table := _table_in(value)) is not None:
                self._namespaces.setdefault(id(table), _Namespace(f"{name}.{key}", None, table))

    def patches(self) -> Patches:
        present = native_settings.read()
        found = {name: present.get(name) for name in differing(self._native_settings, present)}
        for namespace in list(self._namespaces.values()):
            found.update(namespace.patches())
        return found


class _WatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _watch().add(self.name, module)


@functools.cache
def _watch() -> _Watch:
    return _Watch()
