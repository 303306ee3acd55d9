"""Reads a spec from a file, applies `--set` overrides, and finds the line of each error in the spec."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tunefleet.datafiles.paths import resolve
from tunefleet.datafiles.text_files import open_text
from tunefleet_common.errors import Fault, InputError, KeyPath, SpecError, dotted, shortened
from tunefleet_common.limits import MAX_CHANGES, MAX_SPEC_BYTES
from tunefleet_common.spec import config_dumps, key_paths, layers, size_limits, space
from tunefleet_common.spec.long_forms import normalize


class _Constructor(SafeConstructor):
    """A date stays text, as it does in YAML 1.2."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _parts(_: KeyPath, node: Node | None) -> Iterable[tuple[str | int, Node]]:
    if isinstance(node, MappingNode):
        for key, child in node.value:
            if not isinstance(key, ScalarNode):
                yield "?", key
            yield key.value if isinstance(key, ScalarNode) else "?", child
    elif isinstance(node, SequenceNode):
        yield from enumerate(node.value)


def _read_yaml(text: str) -> tuple[Any, Node | None]:
    """Returns the values and the YAML nodes. Raises a YAMLError or a SpecError.

    The nodes' size is checked first, because building the values expands YAML merges.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        nodes = yaml.compose(text)
        for _ in size_limits.walk(nodes, _parts):
            pass
        return nodes and yaml.constructor.construct_document(nodes), nodes
    except RecursionError:
        raise SpecError([Fault((), size_limits.TOO_DEEP)]) from None
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:  # As for `!!int x`.
        raise YAMLError(f"a value cannot be read ({shortened(str(error))})") from None


@dataclass(frozen=True)
class SpecSource:
    """A spec as the user gave it. Its paths are relative to `folder`."""

    values: space.Tree
    folder: Path
    path: Path | None = None
    nodes: Node | None = None
    overridden: list[str] = field(default_factory=list)

    def explain(self, error: SpecError) -> InputError:
        return InputError("\n".join(f"{self._where(fault)}{fault}" for fault in error.faults))

    def _where(self, fault: Fault) -> str:
        if any(f"{dotted(fault.path)}.".startswith(f"{key}.") for key in self.overridden):
            return "--set "
        if self.path is None:
            return ""
        found = [(0, 0), *_matches(self.nodes, fault.path)]
        if fault.config is not None:  # An entry of `configs` overrides the same key in the rest of the spec.
            in_entry = _matches(self.nodes, ("configs", fault.config, *fault.path))
            found = [(depth - 2, line) for depth, line in in_entry if depth > 2] + found
        _, line = max(found, key=lambda match: match[0])
        return f"{self.path}, line {line}: " if line else f"{self.path}: "


def _matches(node: Node | None, path: KeyPath, depth: int = 0) -> Iterator[tuple[int, int]]:
    """Yields, for each place in the YAML that matches a prefix of `path`, the prefix's length and its last line."""
    if not path:
        return
    if isinstance(node, SequenceNode) and isinstance(path[0], int) and path[0] < len(node.value):
        yield from _matches(node.value[path[0]], path[1:], depth + 1)
    for key, child in node.value if isinstance(node, MappingNode) else []:
        if key.value == path[0]:
            yield depth + 1, key.start_mark.line + 1
            yield from _matches(child, path[1:], depth + 1)
        elif key.value == "choice" and isinstance(child, SequenceNode):
            for option in child.value:
                yield from _matches(option, path, depth)


def load_spec(spec: Mapping[str, Any] | str | os.PathLike[str], overrides: Sequence[str] = ()) -> SpecSource:
    """`overrides` are `KEY=VALUE` texts, with dotted keys and YAML values."""
    if isinstance(spec, Mapping):
        return SpecSource(dict(spec), Path.cwd())
    if len(overrides) > MAX_CHANGES:
        raise InputError(f"--set can be given at most {MAX_CHANGES:,} times. Put the values in the spec.")
    path = resolve(Path(), spec)
    values, nodes = _parse(path)
    values = normalize({"name": path.stem} | values)
    keys = []
    for override in overrides:
        key, value = parse_override(override)
        try:
            values = _overridden(values, key, normalize(space.nest(key, value)))
        except SpecError as error:
            raise InputError(f"--set {error}") from None
        keys.append(key)
    return SpecSource(values, path.absolute().parent, path, nodes, keys)


def _overridden(values: space.Tree, key: str, change: space.Tree) -> space.Tree:
    values = layers.overlay(values, change)
    if not isinstance(values.get("configs"), list):
        return values
    return values | {"configs": [_yielding(entry, key, change) for entry in values["configs"]]}


def _yielding(entry: Any, key: str, change: space.Tree) -> Any:
    """An entry of `configs` that lets the `--set` value of `key` count."""
    if not isinstance(entry, dict):
        return entry
    if key.startswith("args.") and any(map(config_dumps.is_whole, key_paths.options(entry.get("args")))):
        return layers.overlay(entry, change)  # A whole config takes nothing from the rest of the spec.
    if _has_choice_above(entry, key.split(".")):
        return layers.overlay(entry, change)  # A choice replaces the spec's block, and with it the value.
    entry = _without(layers.without_other_names(entry, change), key.split("."))
    return space.overlay_parts(entry, change)


def _has_choice_above(entry: Any, path: list[str]) -> bool:
    """Whether a block on the way to the key at `path` is a choice."""
    block = entry.get(path[0]) if isinstance(entry, dict) and len(path) > 1 else None
    return space.is_choice(block) or (block is not None and _has_choice_above(block, path[1:]))


def _without(entry: Any, path: list[str]) -> Any:
    """Removes the key at `path` from an entry of `configs`, so that the entry cannot override a `--set` value."""
    if space.is_choice(entry) and isinstance(entry["choice"], list):
        return entry | {"choice": [_without(option, path) for option in entry["choice"]]}
    if not isinstance(entry, dict) or path[0] not in entry:
        return entry
    if len(path) > 1:
        return entry | {path[0]: _without(entry[path[0]], path[1:])}
    return {key: value for key, value in entry.items() if key != path[0]}


def _parse(path: Path) -> tuple[space.Tree, Node | None]:
    with open_text(path, MAX_SPEC_BYTES) as file:
        text = file.read(MAX_SPEC_BYTES + 1)
    if len(text) > MAX_SPEC_BYTES:
        raise InputError(f"{path}: {size_limits.TOO_LARGE}")
    nodes = None
    try:
        values, nodes = (_read_json(path, text), None) if path.suffix.lower() == ".json" else _read_yaml(text)
        if not isinstance(values, dict):
            raise InputError(
                f"{path}: this is not a spec. Write a mapping with at least trainer, model and data.train."
            )
        size_limits.require_bounded(values)
    except SpecError as error:
        raise SpecSource({}, path.parent, path, nodes).explain(error) from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where}: this is not valid YAML: {problem}. Correct it there or just above.") from None
    return values, nodes


def _read_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise SpecError([Fault((), size_limits.TOO_DEEP)]) from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}. Correct it.") from None
    except ValueError:
        raise InputError(f"{path}: a whole number is past the limit of 2^64. Give a smaller one.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {shortened(override)}: expected KEY=VALUE, such as args.learning_rate=1e-4.")
    try:
        value, _ = _read_yaml(text)
        size_limits.require_bounded(space.nest(key, value))
    except SpecError as error:
        raise InputError(f"--set {shortened(key)}: {error.faults[0].message}") from None
    except YAMLError:
        raise InputError(f"--set {shortened(override)}: the value is not valid YAML. Put text in quotes.") from None
    return key, value
