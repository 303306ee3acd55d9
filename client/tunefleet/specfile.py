"""Reads a spec from a file, and says where in the file a fault is."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from tunefleet.text import read_text
from tunefleet_common import space
from tunefleet_common.errors import Fault, InputError, KeyPath, SpecError, dotted
from tunefleet_common.spec import normalize


class _Constructor(SafeConstructor):
    """A date stays text, as it does in YAML 1.2."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml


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
        if fault.config is not None:  # An entry of `configs` wins over the rest, where it sets the same key.
            in_entry = _matches(self.nodes, ("configs", fault.config, *fault.path))
            found = [(depth - 2, line) for depth, line in in_entry if depth > 2] + found
        _, line = max(found, key=lambda match: match[0])
        return f"{self.path}, line {line}: " if line else f"{self.path}: "


def _matches(node: Node | None, path: KeyPath, depth: int = 0) -> Iterator[tuple[int, int]]:
    """For each place that spells the start of `path`: how many of its keys are there, and the last one's line."""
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
    path = Path(spec).expanduser()
    values, nodes = _parse(path)
    values, keys = normalize({"name": path.stem} | values), []
    for override in overrides:
        key, value = parse_override(override)
        change = normalize(space.nest(key, value))
        values = space.overlay(values, change)
        if isinstance(values.get("configs"), list):
            values["configs"] = [_without(entry, key.split(".")) for entry in values["configs"]]
        keys.append(key)
    return SpecSource(values, path.absolute().parent, path, nodes, keys)


def _without(entry: Any, path: list[str]) -> Any:
    """An entry of `configs` would win over the rest of the spec, but must not win over the command line."""
    if space.is_choice(entry) and isinstance(entry["choice"], list):
        return entry | {"choice": [_without(option, path) for option in entry["choice"]]}
    if not isinstance(entry, dict) or path[0] not in entry:
        return entry
    if len(path) > 1:
        return entry | {path[0]: _without(entry[path[0]], path[1:])}
    return {key: value for key, value in entry.items() if key != path[0]}


def _parse(path: Path) -> tuple[space.Tree, Node | None]:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            values, nodes = json.loads(text), None
        else:
            values, nodes = _yaml().load(text), _yaml().compose(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON: {error.msg}. Correct it.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where}: this is not valid YAML: {problem}. Correct it there or just above.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: this is not a spec. Write a mapping with at least trainer, model and data.train.")
    return values, nodes


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {override}: expected KEY=VALUE, such as args.learning_rate=1e-4.")
    try:
        return key, _yaml().load(text)
    except YAMLError:
        raise InputError(f"--set {override}: the value is not valid YAML. Put text in quotes.") from None
