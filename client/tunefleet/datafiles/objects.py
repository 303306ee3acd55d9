"""Rows that have types already: Parquet files, and Python objects."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading, as_row
from tunefleet_common.errors import InputError


def read_parquet(path: Path, reading: Reading) -> Located:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            rows = (row for batch in file.iter_batches(1000, columns=columns) for row in batch.to_pylist())
            yield from read_objects(rows, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None


def read_objects(rows: Any, name: str) -> Located:
    """Rows from a Dataset, a DataFrame, or any iterable of mappings."""
    if hasattr(rows, "itertuples"):
        frame = rows.astype(object).where(rows.notna(), None)
        rows = (dict(zip(frame.columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))
    number = 0
    for number, row in enumerate(rows, 1):
        yield as_row(f"{name}, row {number}", _plain(row))
    if not number:
        raise InputError(f"{name} has no rows. Give data that has some.")


def _plain(value: Any) -> Any:
    """`value` with arrays, tuples and the like as lists and Python's own scalars, and NaN as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
