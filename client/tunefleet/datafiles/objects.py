"""Reads rows whose values already have types: from Parquet files, and from Python objects."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tunefleet.datafiles.base import Located, Reading, as_row, too_deep, too_large
from tunefleet.datafiles.spool import require_uploadable
from tunefleet_common.data.arrow_nulls import without_filled_nulls
from tunefleet_common.errors import InputError
from tunefleet_common.limits import MAX_NESTING, MAX_ROW_BYTES, VALUE_BYTES
from tunefleet_common.system.installation import require_parquet

_BATCH_ROWS = 100


def read_parquet(path: Path, reading: Reading) -> Located:
    require_parquet(path)
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_sizes(file.metadata, path)
            columns = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            rows = (row for batch in file.iter_batches(_BATCH_ROWS, columns=columns) for row in batch.to_pylist())
            yield from read_objects(without_filled_nulls(rows, file.schema_arrow), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None


def _check_sizes(metadata: Any, path: Path) -> None:
    """Checks the sizes in the Parquet footer against the limits, before any data is unpacked."""
    first, groups = 1, [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    require_uploadable(sum(group.total_byte_size for group in groups))
    for group in groups:
        if group.total_byte_size > MAX_ROW_BYTES * max(1, group.num_rows):
            last = first + group.num_rows - 1
            raise too_large(f"{path}, row {first}" if last <= first else f"{path}, one of rows {first} to {last}")
        first += group.num_rows


def read_objects(rows: Any, name: str) -> Located:
    """Rows from a Dataset, a DataFrame, or any iterable of mappings."""
    if hasattr(rows, "itertuples"):
        frame = rows.astype(object).where(rows.notna(), None)
        rows = (dict(zip(frame.columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))
    elif schema := getattr(getattr(rows, "features", None), "arrow_schema", None):
        rows = without_filled_nulls(rows, schema)
    number = 0
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        yield as_row(where, _plain(row, where))
    if not number:
        raise InputError(f"{name} has no rows. Give data that has some.")


def _plain(row: Any, where: str) -> Any:
    """Converts `row` to plain Python: arrays, tuples and the like to lists and built-in scalars, and NaN to None.

    Size and depth are checked during the conversion, because a value may contain itself or be endless.
    """
    size = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal size
        size += VALUE_BYTES + (len(value) if isinstance(value, str | bytes) else 0)
        if size > MAX_ROW_BYTES:
            raise too_large(where)
        if depth > MAX_NESTING:
            raise too_deep(where)
        if type(value) in (str, int):
            return value
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return [convert(item, depth + 1) for item in value]
        return None if isinstance(value, float) and math.isnan(value) else value

    return convert(row, 0)
