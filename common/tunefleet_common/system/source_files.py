"""Finds the source files that importing a module runs, without running any of them."""

import ast
import functools
import importlib
import importlib.util
import site
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from tunefleet_common.errors import InputError


def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise InputError(f"{path}, line {line}: this is not valid Python: {getattr(error, 'msg', error)}.") from None


def imports_of(path: Path, root: Path) -> Iterator[str]:
    """The names of all the modules that the file may import."""
    package = path.relative_to(root).parts[:-1]
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)


@functools.lru_cache(maxsize=10_000)
def _cached_imports(path: Path, root: Path, text_hash: int) -> set[str]:
    return set(imports_of(path, root))


def module_name(file: str) -> str:
    """The name under which a file is imported, from its path within the root."""
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def module_files(root: Path, module: str) -> list[Path]:
    """The files under `root` that importing `module` runs."""
    files, folder = [], root
    for part in module.split("."):
        folder /= part
        files += [file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if file.is_file()][:1]
    return files


def with_imports(files: Iterable[Path], root: Path, only_package: str | None = None) -> dict[str, Path]:
    """The files and all that they import from `root`, by their paths within it."""
    pending, found, followed = list(files), dict[str, Path](), {""}
    while pending:
        path = pending.pop()
        if (name := path.relative_to(root).as_posix()) in found:
            continue
        found[name] = path
        own_package = ".".join(path.relative_to(root).parts[:-1])
        for module in {own_package, *_cached_imports(path, root, hash(path.read_bytes()))} - followed:
            followed.add(module)
            if only_package in (None, module.partition(".")[0]):
                pending += module_files(root, module)
    return dict(sorted(found.items()))


def is_installed(root: Path) -> bool:
    """Whether the folder holds Python's own modules or installed packages, and not a user's project."""
    return root in map(Path, [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()])


def sources_of(module: str) -> dict[str, Path]:
    """The module's files as this process would import it, with those of its package or project that it imports."""
    importlib.invalidate_caches()
    package = module.partition(".")[0]
    if (spec := importlib.util.find_spec(package)) is None:
        return {}
    for place in spec.submodule_search_locations or [spec.origin or ""]:
        root = Path(place).parent
        if files := module_files(root, module):
            return with_imports(files, root, package if is_installed(root) else None)
    return {}
