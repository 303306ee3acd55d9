"""Finds what is odd about a shaped row, though the row can be trained on. No tokenizer is needed for that."""

from collections.abc import Iterator
from typing import Any

from tunefleet_common.data.rows import DataRow, Shape


def oddities(shape: Shape, row: DataRow) -> Iterator[str]:
    """Each oddity is worded so that "in 3 of the rows" can follow it."""
    yield from (f"'{name}' is empty" for name in shape.columns_read(row) if _is_blank(row[name]))
    if isinstance(row.get("prompt"), str):
        yield from (f"'{name}' is not part of the prompt" for name in ("system", "history") if row.get(name))


def _is_blank(value: Any) -> bool:
    text = value[-1].get("content") if isinstance(value, list) and value and isinstance(value[-1], dict) else value
    return isinstance(text, str) and not text.strip()
