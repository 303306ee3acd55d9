"""Packs users' functions for the workers, with the users' own modules that they import. Nothing here runs them."""

import ast
import base64
import dis
import functools
import io
import operator
import re
import sys
import tokenize
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from tunefleet.datafiles.paths import is_file, neighbours, resolve
from tunefleet.submit.fingerprint import fingerprint
from tunefleet.submit.partials import bound_arguments
from tunefleet_common.errors import InputError, shortened, suggest
from tunefleet_common.spec.functions import PYTHON, Bundle, Function
from tunefleet_common.system.source_files import imports_of, is_installed, module_files, parse, with_imports


def pack(function: Any, folder: Path) -> tuple[Function, Bundle | None]:
    """`function` is `file.py:name`, `package.module:name` or a callable. The caller uploads the bundle."""
    if not isinstance(function, str):
        return _pack_callable(function)
    place, _, name = function.rpartition(":")
    if not re.fullmatch(r"\w+(\.\w+)*", name) or not (place.endswith(".py") or re.fullmatch(r"\w+(\.\w+)*", place)):
        raise InputError(f"'{function}' does not name a function. Write file.py:name or package.module:name.")
    path = resolve(folder, place)
    if not place.endswith(".py"):
        path = folder / f"{place.replace('.', '/')}.py"  # `rewards:accuracy` means rewards.py, if that is there.
        if not is_file(path):
            return Function(call=function), None
    if not is_file(path):
        others = (other.name for other in neighbours(path, "*.py"))
        raise InputError(f"{shortened(str(path))} is not there. {suggest(path.name, others, 'files')}")
    _require_name(path, name.partition(".")[0])
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    files = with_imports([path], root if _is_in_package(path, root) else path.parent)
    entry = next(name for name, file in files.items() if file == path)
    return Function(call=f"{path.name}:{name}"), Bundle(files=_texts(files), entry=entry)


# Source files


def _require_name(path: Path, name: str) -> None:
    nodes = list(ast.walk(parse(path)))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    others = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    others |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    if not {name, "*"} & (defined | others):
        raise InputError(f"{path} defines no '{name}'. {suggest(name, defined, 'functions')}")


def _is_in_package(path: Path, root: Path) -> bool:
    """Whether the file imports its own package by name, unlike a script that imports the files beside it."""
    top = path.relative_to(root).parts[0]
    return root != path.parent and any(name.partition(".")[0] == top for name in imports_of(path, root))


def _texts(files: dict[str, Path]) -> dict[str, str]:
    texts = {}
    for name, path in files.items():
        with tokenize.open(path) as file:
            # The workers write the file as UTF-8, whatever encoding its first lines declare.
            texts[name] = re.sub(r"\A((?:.*\n)?#.*coding[:=]\s*)[-\w.]+", r"\1utf-8", file.read())
    return texts


# Callables


@dataclass(frozen=True)
class _Cached:
    """Unpickles as the decorator `functools.lru_cache(maxsize, typed)`."""

    parameters: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.lru_cache, (self.parameters["maxsize"], self.parameters["typed"])


class _Pickler(cloudpickle.Pickler):
    """Notes the modules that the pickle will import when it is loaded or called."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        # A cached function would be pickled by name, which the workers cannot look up in `__main__`.
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return operator.call, (_Cached(value.cache_parameters()), value.__wrapped__)
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, types.CodeType):
            self.modules |= {each.argval for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME"}
        elif isinstance(value, types.FunctionType | type):
            self.modules.add(value.__module__)
        return super().reducer_override(value)


def _own_root(module: str) -> Path | None:
    """Returns the folder from which a module is imported, if the module is the user's own and not installed."""
    if not module or module == "__main__" or module.startswith("tunefleet"):
        return None
    for entry in sys.path:
        root = Path(entry).absolute()
        place = root.joinpath(*module.split("."))
        if place.with_name(f"{place.name}.py").is_file() or (place / "__init__.py").is_file():
            return None if is_installed(root) else root
    return None


def _pack_callable(function: Any) -> tuple[Function, Bundle]:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__)
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(function)
    except Exception as error:  # noqa: BLE001 - Each of the user's objects may refuse in its own way.
        raise InputError(
            f"{name} cannot be sent to the workers: {error}. Make what it needs inside it, or put it in a file."
        ) from None
    files: dict[str, Path] = {}
    for module in sorted(pickler.modules):
        if root := _own_root(module):
            files |= with_imports(module_files(root, module), root)
    bundle = Bundle(files=_texts(files), pickle=base64.b64encode(buffer.getvalue()).decode())
    source = fingerprint([function, bundle.files])
    return Function(call=name, python=PYTHON, source=source, bound=bound_arguments(function)), bundle
