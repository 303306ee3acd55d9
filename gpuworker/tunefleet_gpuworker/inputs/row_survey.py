"""Counts the traits and the oddities of all of a run's rows, once per host, in a file beside the cached rows."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from tunefleet_common.data.chat_traits import Trait, traits_of
from tunefleet_common.data.oddities import oddities
from tunefleet_common.data.rows import DataRow, Shape, content_columns
from tunefleet_common.system.files import replacing
from tunefleet_gpuworker.inputs.data import Data
from tunefleet_gpuworker.process import progress_signal

_BATCH = 1000
_MOST_KINDS = 10_000
"""Bounds the file for data such as markup, in which any number of things look like tokens."""


@dataclass(frozen=True)
class Finding:
    """Which rows have a trait or an oddity."""

    split: str
    first: int
    count: int
    total: int
    file: str | None
    """Set for a part of a mixture."""

    def __str__(self) -> str:
        of_file = f" of {self.file}" if self.file else ""
        return f"{self.count} of the {self.total} {self.split} rows{of_file} (the first is row {self.first + 1})"


def splits_of(data: Data) -> dict[str, Dataset]:
    """Those that have rows."""
    return {split: rows for split, rows in (("train", data.train), ("eval", data.eval)) if rows}


def each_row(rows: Dataset) -> Iterator[DataRow]:
    for batch in rows.iter(_BATCH):
        progress_signal.beat()
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def survey_traits(shape: Shape, data: Data, split: str) -> dict[Trait, Finding]:
    def read(rows: Dataset) -> Dataset:
        """Only the columns that can have a trait, because decoding takes most of the time."""
        columns = shape.columns_read(dict.fromkeys(rows.column_names))
        others = [name for name in ("tools", "chat_template_kwargs") if name in rows.column_names]
        return rows.select_columns([*columns, *others]) if content_columns(columns) else rows.select([])

    found = _survey(data, split, "traits", read, lambda row: traits_of(shape, row))
    return {Trait(*trait): finding for trait, finding in found}


def survey_oddities(shape: Shape, data: Data, split: str) -> dict[str, Finding]:
    return dict(_survey(data, split, "oddities", lambda rows: rows, lambda row: set(oddities(shape, row))))


def _survey(
    data: Data, split: str, name: str, read: Callable[[Dataset], Dataset], find: Callable[[DataRow], Iterable[Hashable]]
) -> list[tuple[Any, Finding]]:
    rows, path = splits_of(data)[split], data.folder / f"{split}-{name}.json"
    if not path.exists():
        with progress_signal.locked(path.with_suffix(".lock")):
            if not path.exists():
                with replacing(path) as unfinished:
                    unfinished.write_text(json.dumps(_counted(each_row(read(rows)), find)))
    counted = json.loads(path.read_bytes())
    return [(key, Finding(split, first, count, len(rows), data.name)) for key, first, count in counted]


def _counted(rows: Iterable[DataRow], find: Callable[[DataRow], Iterable[Hashable]]) -> list[tuple[Any, int, int]]:
    """Each thing that `find` finds, with the index of its first row and the number of its rows."""
    counts: dict[Any, tuple[int, int]] = {}
    for index, row in enumerate(rows):
        for key in find(row):
            if key in counts or len(counts) < _MOST_KINDS or not _is_about_a_token(key):
                first, count = counts.get(key, (index, 0))
                counts[key] = first, count + 1
    return sorted((key, first, count) for key, (first, count) in counts.items())


def _is_about_a_token(key: Hashable) -> bool:
    return isinstance(key, Trait) and key.is_about_a_token
