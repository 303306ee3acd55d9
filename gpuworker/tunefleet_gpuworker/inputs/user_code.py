"""Loads users' functions. Each run imports their modules afresh, so two sweeps may each have a `utils.py`."""

import base64
import functools
import importlib
import importlib.util
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from tunefleet_common.errors import InputError, TunefleetError
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.content_pins import module_pin
from tunefleet_common.spec.functions import Bundle, Function, python_mismatch
from tunefleet_common.store import Store, layout
from tunefleet_common.system.files import replacing
from tunefleet_common.system.source_files import module_name
from tunefleet_gpuworker.inputs.function_kwargs import with_kwargs
from tunefleet_gpuworker.process import user_modules


def describe(error: BaseException) -> str:
    """The error in a line, with the place in the user's code from which it came."""
    if isinstance(error, TunefleetError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if user_modules.is_uploaded(frame.filename)]
    place = f" (in {frames[-1].name}, {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return " ".join([f"{type(error).__name__}: {error}{place}", *getattr(error, "__notes__", [])])


def comes_from_users_code(error: BaseException, config: RunConfig) -> bool:
    """Whether the traceback passes through users' code. A pickled function's globals belong to no module."""
    packages = {each.module.partition(".")[0] for each in config.functions if each.module}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = str(frame.f_globals.get("__name__"))
        is_pickled = getattr(sys.modules.get(name), "__dict__", None) is not frame.f_globals
        if is_pickled or user_modules.is_uploaded(frame.f_code.co_filename) or name.partition(".")[0] in packages:
            return True
    return False


def is_edited(function: Function) -> bool:
    """Whether the source of an installed package's function has changed since the sweep was submitted."""
    return bool(function.module and function.source) and module_pin(str(function.module)) not in (function.source, None)


class UserCode:
    def __init__(self, store: Store, cache_dir: Path) -> None:
        self._store, self._folder = store, cache_dir / user_modules.FOLDER

    def load(self, function: Function) -> Callable[..., Any]:
        """Imports the function. Its modules stay imported, and their folder on the path, as the run's process state.

        A function or class that has `kwargs` comes back as a `functools.partial`.
        """
        return with_kwargs(self._import(function), function)

    def _import(self, function: Function) -> Callable[..., Any]:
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
        """Like `load`, but refuses an edited function, because its results are cached under the submitted source."""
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
        loaded = user_modules.loaded()
        for file, text in bundle.files.items():
            parts = module_name(file).split(".")
            user_modules.names.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))
            # Another of the run's functions may have brought a different module of the same name.
            other = getattr(loaded.get(module_name(file)), "__file__", None)
            if other and Path(other).read_text(encoding="utf-8") != text:
                del sys.modules[module_name(file)]
            # Another function may also have brought the same package, but with only the modules that it needs.
            for length in range(1, len(parts)):
                if (package := loaded.get(".".join(parts[:length]))) and isinstance(package.__path__, list):
                    package.__path__.insert(0, str(root.joinpath(*parts[:length])))
        sys.path.insert(0, str(root))
        return root


def _import_entry(root: Path, file: str) -> ModuleType:
    name = module_name(file)
    if "/" in file or name in user_modules.loaded():
        return importlib.import_module(name)
    if name in sys.modules or "." in name:  # Such as `random.py`, or `rewards.v2.py`.
        user_modules.names.add(name := f"users_{name.replace('.', '_')}")
    spec = importlib.util.spec_from_file_location(name, root / file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
