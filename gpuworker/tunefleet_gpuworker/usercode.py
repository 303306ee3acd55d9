"""Loads users' functions. Each run imports their modules afresh, so two sweeps may each have a `utils.py`."""

import base64
import functools
import importlib
import importlib.util
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from tunefleet_common import layout
from tunefleet_common.config import Bundle, Function, RunConfig, python_mismatch
from tunefleet_common.content_pins import module_pin
from tunefleet_common.errors import InputError, TunefleetError
from tunefleet_common.files import replacing
from tunefleet_common.store import Store

_FOLDER = "users-code"
_names: set[str] = set()
"""The name of every module in every bundle that this process has loaded."""


def loaded_modules() -> dict[str, ModuleType]:
    """The modules of users' own that are imported now."""
    modules = {name: sys.modules[name] for name in _names if name in sys.modules}
    return {name: module for name, module in modules.items() if f"/{_FOLDER}/" in _location(module)}


def _location(module: ModuleType) -> str:
    return getattr(module, "__file__", None) or str(getattr(module, "__path__", ""))


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def describe(error: BaseException) -> str:
    """The error in a line, with the place in the user's code from which it came."""
    if isinstance(error, TunefleetError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if f"/{_FOLDER}/" in frame.filename]
    place = f" (in {frames[-1].name}, {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return " ".join([f"{type(error).__name__}: {error}{place}", *getattr(error, "__notes__", [])])


def comes_from_users_code(error: BaseException, config: RunConfig) -> bool:
    """A function that came as a pickle has globals of its own, which are no module's."""
    packages = {each.module.partition(".")[0] for each in config.functions if each.module}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = str(frame.f_globals.get("__name__"))
        is_pickled = getattr(sys.modules.get(name), "__dict__", None) is not frame.f_globals
        if is_pickled or f"/{_FOLDER}/" in frame.f_code.co_filename or name.partition(".")[0] in packages:
            return True
    return False


def is_edited(function: Function) -> bool:
    """Whether a package's function has other source now than when it was submitted."""
    return bool(function.module and function.source) and module_pin(str(function.module)) not in (function.source, None)


class Imports:
    """Python imports a module once, so a process would go on with a package's old code after that is edited."""

    def __init__(self) -> None:
        self._since, self._inherited = time.time(), set(sys.modules)

    def are_stale(self) -> bool:
        """Whether the file of a module that a task has imported has changed since this process began."""
        for name in sys.modules.keys() - self._inherited:
            module = sys.modules.get(name)
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            # These folders are written while the process runs, under names that follow from their contents.
            if file and f"/{_FOLDER}/" not in file and not file.startswith(HF_HOME):
                with suppress(OSError):
                    if Path(file).stat().st_ctime > self._since:
                        return True
        return False


class UserCode:
    def __init__(self, store: Store, cache_dir: Path) -> None:
        self._store, self._folder = store, cache_dir / _FOLDER

    def load(self, function: Function) -> Callable[..., Any]:
        """Leaves the function's modules imported and their folder on the path, as part of the run's process state."""
        if function.python and (problem := python_mismatch(function.python)):
            raise InputError(problem)
        place, _, name = function.call.rpartition(":")
        try:
            if function.code is None:
                module = importlib.import_module(place)
            else:
                bundle = Bundle.model_validate_json(self._store.read(layout.upload(function.code)))
                root = self._unpack(function.code, bundle)
                if bundle.pickle:
                    return pickle.loads(base64.b64decode(bundle.pickle))
                module = _import_entry(root, str(bundle.entry))
        except ModuleNotFoundError as error:
            raise InputError(
                f"{function.call} needs the module '{error.name}', which the workers lack. Install it where they run."
            ) from error
        try:
            found = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            raise InputError(f"{place} has no '{name}'. Correct the function's name.") from None
        if not callable(found):
            raise InputError(f"{function.call} is a {type(found).__name__}, not a function.")
        return found

    def load_unedited(self, function: Function) -> Callable[..., Any]:
        """For a function whose results are cached under the source that it was pinned to."""
        if is_edited(function):
            raise InputError(
                f"The module {function.module} has changed since the sweep was submitted. Undo that, or submit the "
                "spec with --replace to train with the new code."
            )
        return self.load(function)

    def _unpack(self, sha256: str, bundle: Bundle) -> Path:
        root = self._folder / sha256[:20]
        with FileLock(root.with_suffix(".lock")):
            if not root.exists():
                with replacing(root) as partial:
                    partial.mkdir()
                    for name, text in bundle.files.items():
                        if not (path := (partial / name).resolve()).is_relative_to(partial.resolve()):
                            raise InputError(f"The uploaded code names a file outside its folder: {name}")
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_text(text, encoding="utf-8")
        loaded = loaded_modules()
        for file, text in bundle.files.items():
            parts = _module_name(file).split(".")
            _names.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))
            # Another of the run's functions may have brought a different module of the same name.
            other = getattr(loaded.get(_module_name(file)), "__file__", None)
            if other and Path(other).read_text(encoding="utf-8") != text:
                del sys.modules[_module_name(file)]
            # Or the same package, with only those of its modules that it needs.
            for length in range(1, len(parts)):
                if (package := loaded.get(".".join(parts[:length]))) and isinstance(package.__path__, list):
                    package.__path__.insert(0, str(root.joinpath(*parts[:length])))
        sys.path.insert(0, str(root))
        return root


def _import_entry(root: Path, file: str) -> ModuleType:
    name = _module_name(file)
    if "/" in file or name in loaded_modules():
        return importlib.import_module(name)
    if name in sys.modules or "." in name:  # Such as `random.py`, or `rewards.v2.py`.
        _names.add(name := f"users_{name.replace('.', '_')}")
    spec = importlib.util.spec_from_file_location(name, root / file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
