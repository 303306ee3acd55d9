"""Removes the nulls that Arrow has filled into tool calls and tools, which a chat template would print.

A struct has the fields of all of its column's values, so after a trip through Parquet or a `Dataset` each call has
every other call's arguments, as nulls. Nulls in JSON, also in a JSON field of such a table, are the user's and stay.
"""

from collections.abc import Iterable, Iterator
from typing import Any

_OPTIONS = "chat_template_kwargs"


def without_filled_nulls(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """`schema` is the rows' `pyarrow.Schema`."""
    kinds = {field.name: field.type for field in schema if field.name == _OPTIONS or _holds_a_function(field.type)}
    for row in rows:
        yield {
            name: _cleaned(value, kinds[name], strips=name == _OPTIONS) if name in kinds else value
            for name, value in row.items()
        }


def _is_struct(kind: Any) -> bool:
    return hasattr(kind, "names")


def _is_function(kind: Any) -> bool:
    """Whether this is the type of a function's call, or of its definition."""
    return _is_struct(kind) and "name" in kind.names and not {"arguments", "parameters"}.isdisjoint(kind.names)


def _holds_a_function(kind: Any) -> bool:
    return _is_function(kind) or any(_holds_a_function(kind.field(at).type) for at in range(kind.num_fields))


def _cleaned(value: Any, kind: Any, strips: bool) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_cleaned(item, kind.value_type, strips) for item in value]
    if isinstance(value, dict) and _is_struct(kind):
        strips = strips or _is_function(kind)
        kept = {key: item for key, item in value.items() if item is not None or not strips}
        return {key: _cleaned(item, kind.field(key).type, strips) for key, item in kept.items()}
    return value
