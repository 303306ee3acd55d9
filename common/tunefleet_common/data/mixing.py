"""The rules of a mixture: how many rows each file gives, and which forms of rows a trainer can take together."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import DataRow, Shape, content_columns
from tunefleet_common.errors import InputError
from tunefleet_common.spec.data_spec import MixtureEntry


def shape_for(entry: MixtureEntry, shape: Shape) -> Shape:
    """The run's `shape` for one of `DataSpec.entries_of`."""
    return replace(shape, columns=tuple((entry.columns or {}).items()), chat=bool(entry.chat))


def worded_for_an_entry(message: str) -> str:
    """A message about a row of a mixture's file, whose advice may name a setting under `data`."""
    names_setting = any(f"data.{setting}" in message for setting in ("columns", "chat"))
    return f"{message} In a mixture, that setting goes in the file's entry." if names_setting else message


def repeated_count(rows: int, repeat: float) -> int:
    """A `repeat` above 0 never rounds to no rows at all."""
    return max(1, math.floor(rows * repeat + 0.5)) if rows and repeat else 0


def thinned(counts: Sequence[int], limit: int | None) -> list[int]:
    """The counts scaled down to a total of `limit`. Each keeps at least one row, as far as the limit allows."""
    total = sum(counts)
    if limit is None or total <= limit:
        return list(counts)
    kept = [count * limit // total for count in counts]
    by_remainder = sorted(range(len(counts)), key=lambda index: -(counts[index] * limit % total))
    for index in by_remainder[: limit - sum(kept)]:
        kept[index] += 1
    for index, count in enumerate(counts):
        if count and not kept[index] and max(kept) > 1:
            kept[kept.index(max(kept))] -= 1
            kept[index] = 1
    return kept


def opening_of(shape: Shape, row: DataRow) -> str:
    """What the user asks first. Unlike the whole prompt, that is the same in every form, and under any system text."""
    content = content_columns(shape.columns_read(row))
    if content and isinstance(chat := row[content[0]], list):
        for message in chat:
            if message["role"] == "user":
                return as_text([message])
    return shape.prompt_of(row)


def kind_of(shape: Shape, row: DataRow) -> str | None:
    """None for a row of no known form, which only users' code reads."""
    if not (read := shape.columns_read(row)):
        return None
    if not (content := content_columns(read)):
        return f"tokens in '{read[0]}'"
    return "plain text" if isinstance(row[content[0]], str) else "chats"


def require_mixable(shape: Shape, first_rows: Sequence[tuple[str, DataRow]]) -> None:
    """`first_rows` has each file's name and its first shaped row.

    SFT's files are tokenized one by one. The other trainers treat all rows, or a whole batch, like the first.
    """
    names_by_kind = {kind_of(shape, row): name for name, row in reversed(first_rows)}
    names_by_kind.pop(None, None)
    if not shape.trainer_rows.mixes_forms and len(names_by_kind) > 1:
        found = " and ".join(f"{name} has {kind}" for kind, name in reversed(names_by_kind.items()))
        fix = "Give the files one form."
        if "plain text" in names_by_kind and "chats" in names_by_kind:
            fix = f"Set chat: true in the entry of {names_by_kind['plain text']}."
        raise InputError(f"{found}, and the trainer {shape.trainer} cannot take these together. {fix}")
