"""Lays one part of a spec over another, where either may name a setting by an older name or hold a whole config."""

from collections.abc import Iterator
from typing import Any

from tunefleet_common.errors import KeyPath
from tunefleet_common.spec import config_dumps, key_paths, space
from tunefleet_common.spec.renamed_settings import QUANTIZATION_CONFIG, TEACHER, model_path, move_for
from tunefleet_common.spec.space import Tree

_BLOCKS = ("args", "lora", "model", "reference", "teacher")


def overlay(base: Tree, top: Tree) -> Tree:
    """Like `space.overlay`, and `top` also wins where `base` has the same setting under another name."""
    base, top = (space.rewrite(each, "args", config_dumps.without_derived) for each in (base, top))
    if config_dumps.is_whole(top.get("args")):
        base = key_paths.without(base, ("args",))
    result: Tree = space.overlay(without_other_names(base, top), top)
    return result


def without_other_names(base: Tree, top: Tree) -> Tree:
    """`base` without the settings that `top` gives under another name."""
    has_class = bool(base.get("trainer_class") or top.get("trainer_class"))
    given = [(path, _target(path, has_class), value) for path, value in _settings(top, into_choices=False)]
    if not given:
        return base
    pasted = {path: target for path, _ in _settings(base) if (target := _target(path, has_class)) != path}
    unwanted = []
    for path, target, value in given:
        replaces = not isinstance(value, dict) or space.is_choice(value) or target != path
        unwanted += [other for other in pasted if other != path and replaces and _covers(target, pasted[other])]
        if target != path and not _turns_off_another_value(base, path, value):
            unwanted.append(target)
        if target != path and target[-1] in ("load_in_4bit", "load_in_8bit") and value is True:
            unwanted.append((*target[:-3], "quantization"))
    for path in unwanted:
        model = model_path(path)
        if not (model and any(key_paths.has(each, (*model, "factory")) for each in (base, top))):
            base = key_paths.without(base, path)
    return base


def _turns_off_another_value(base: Tree, path: KeyPath, value: Any) -> bool:
    """Whether `value` is a switch that is off, such as `use_flash_attention_2`, and `base` never had that on."""
    move = move_for(path)
    if value is not False or not (move and move.to and move.when_on):
        return False
    return all(move.when_on not in key_paths.options(each) for place, each in _settings(base) if place == move.to)


def _settings(tree: Tree, into_choices: bool = True) -> Iterator[tuple[KeyPath, Any]]:
    blocks = {key: tree[key] for key in _BLOCKS if key in tree}
    return ((path, value) for path, value in key_paths.walk(blocks, into_choices) if len(path) > 1)


def _target(path: KeyPath, has_class: bool) -> KeyPath:
    """Where the setting at `path` ends up. A user's config class may have a field by any name."""
    if has_class and path[:-1] == ("args",) and path[-1] not in TEACHER:
        return path
    move = move_for(path)
    return move.to if move and move.to else path


def _covers(target: KeyPath, other: KeyPath) -> bool:
    """Whether a value for `target` also decides `other`."""
    if target[-1] == "quantization":
        target = (*target[:-1], *QUANTIZATION_CONFIG)
    return other[: len(target)] == target
