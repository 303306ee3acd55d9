"""Reads and changes a spec's values by their paths. A path does not count the choices that it passes through."""

from collections.abc import Iterator
from typing import Any

from tunefleet_common.errors import KeyPath
from tunefleet_common.spec import space

_SAME_IF_EMPTY = ("args", "kwargs", "model_init_kwargs", "teacher_model_init_kwargs")
"""Blocks that mean the same when empty as when left out, which `lora` does not."""


def walk(tree: Any, into_choices: bool = True, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each key and list item under `tree`, with its path and its value."""
    if space.is_choice(tree):
        for option in tree["choice"] if into_choices and isinstance(tree["choice"], list) else ():
            yield from walk(option, into_choices, path)
    elif not space.range_kind(tree):
        for key, child in space.children(tree):
            yield (*path, key), child
            yield from walk(child, into_choices, (*path, key))


def options(value: Any) -> list[Any]:
    """The values that a choice and the choices among its options stand for. Any other value stands for itself."""
    return [each for option in value["choice"] for each in options(option)] if space.is_choice(value) else [value]


def has(tree: Any, path: KeyPath) -> bool:
    """Whether `path` is set, in any option of the choices on its way."""
    if not path:
        return True
    return any(_has_key(each, path[0]) and has(each[path[0]], path[1:]) for each in options(tree))


def _has_key(tree: Any, key: str | int) -> bool:
    if isinstance(tree, list):
        return isinstance(key, int) and key < len(tree)
    return isinstance(tree, dict) and key in tree


def get(tree: Any, path: KeyPath) -> Any:
    """The value at `path`. None if there is none, or if a choice is in the way."""
    for key in path:
        tree = tree[key] if _has_key(tree, key) else None
    return tree


def put(tree: Any, path: KeyPath, value: Any) -> Any:
    """A copy of `tree` with `value` at `path`. No choice may be in the way."""
    if not path:
        return value
    child = put(get(tree, path[:1]), path[1:], value)
    if isinstance(tree, list):
        return [child if index == path[0] else item for index, item in enumerate(tree)]
    return (tree or {}) | {path[0]: child}


def with_block(tree: Any, key: str | int, block: Any) -> Any:
    """Like `put`, for a block that keys have been taken from. It is left out if nothing remains of it."""
    return without(tree, (key,)) if block == {} and key in _SAME_IF_EMPTY else put(tree, (key,), block)


def without(tree: Any, path: KeyPath) -> Any:
    """A copy of `tree` without the key at `path`, in each option of the choices on its way."""
    if not has(tree, path):
        return tree
    if space.is_choice(tree):
        return {"choice": [without(option, path) for option in tree["choice"]]}
    if len(path) > 1:
        return with_block(tree, path[0], without(tree[path[0]], path[1:]))
    return {key: value for key, value in tree.items() if key != path[0]}


def choice_above(tree: Any, path: KeyPath) -> KeyPath | None:
    """The path of the first choice below `tree` that is in the way to `path`."""
    return next((path[:end] for end in range(1, len(path)) if space.is_choice(get(tree, path[:end]))), None)


def lifted(tree: Any, path: KeyPath) -> space.Tree:
    """`tree` as a choice among copies of itself, one for each option of the choice at `path`."""
    return {"choice": [put(tree, path, option) for option in get(tree, path)["choice"]]}
