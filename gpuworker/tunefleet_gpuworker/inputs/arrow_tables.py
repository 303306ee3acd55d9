"""Writes rows of arbitrary JSON values to an Arrow file, so that they read back unchanged."""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow
from datasets import Dataset, Features, Json, List, Value
from datasets.features.features import register_feature
from pydantic_core import from_json, to_json

from tunefleet_common.data.rows import DataRow
from tunefleet_common.system.files import replacing
from tunefleet_gpuworker.process import progress_signal

_BATCH = 1000
_SCALARS = {bool: "bool", int: "int64", float: "float64", str: "string"}
_ANY = "json"
_PRINTED_WHOLE = frozenset({"tool_calls", "tools", "content"})
"""A template prints these fields' objects, so the order of their keys counts, and so does 2 against 2.0."""

Kind = str | list[Any] | dict[str, Any] | None
"""A scalar's dtype, a list of one kind, a struct of kinds, `_ANY`, or None where only nulls have been seen."""


@dataclass
class ExactJson(Json):
    """`Json` decodes with pandas, which reads 0.3 as 0.30000000000000004."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Any:
        return None if example_data is None else json.loads(example_data)


with warnings.catch_warnings(action="ignore"):  # `datasets` calls this function experimental.
    register_feature(ExactJson, ExactJson.__name__)


@contextmanager
def keeping_numbers_exact() -> Iterator[None]:
    """For TRL's `map` calls, which write new `Json` columns. pandas would round their numbers to ten decimals."""
    with mock.patch("pandas.io.json.ujson_loads", json.loads), mock.patch("pandas.io.json.ujson_dumps", json.dumps):
        yield


def _kind(value: Any, name: str, whole: frozenset[str]) -> Kind:
    """The kind of the field `name`. The objects and numbers in a field that `whole` names are stored as JSON."""
    if name in whole and isinstance(value, dict | int | float):
        return _ANY
    if isinstance(value, dict):
        return {key: _kind(item, key, whole) for key, item in value.items()} or _ANY
    if isinstance(value, list):
        kind: Kind = None
        for item in value:
            kind = _unite(kind, _kind(item, name, whole))
        return [kind]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return _ANY
    return _SCALARS.get(type(value))


def _unite(one: Kind, other: Kind) -> Kind:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [_unite(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {key: _unite(one[key], other[key]) for key in one}
    # A struct would fill in nulls for the keys that a message lacks, and chat templates would print them.
    return "float64" if (one, other) in (("int64", "float64"), ("float64", "int64")) else _ANY


def _feature(kind: Kind, json_feature: Json) -> Any:
    if isinstance(kind, dict):
        return {key: _feature(item, json_feature) for key, item in kind.items()}
    if isinstance(kind, list):
        return List(_feature(kind[0], json_feature))
    return json_feature if kind == _ANY else Value(kind or "null")


def _stored(value: Any, kind: Kind) -> Any:
    """Encodes each value of a Json feature. The feature takes a string to be JSON already, so "42" would become 42."""
    if value is None or (isinstance(kind, str) and kind != _ANY):
        return value
    if isinstance(kind, dict):
        return {key: _stored(value[key], kind[key]) for key in kind}
    return [_stored(item, kind[0]) for item in value] if isinstance(kind, list) else json.dumps(value)


class TableWriter:
    """Holds only one batch in memory. Column types are known only at the end, so rows are spooled to a file."""

    def __init__(self, path: Path, exact: bool = True) -> None:
        """Without `exact`, numbers and tool calls read back as they did in an earlier release."""
        self.count = 0
        self._whole = _PRINTED_WHOLE if exact else frozenset[str]()
        self._json: Json = ExactJson() if exact else Json()
        self._path, self._spool_path = path, path.with_suffix(".jsonl")
        self._spool = self._spool_path.open("w+b")
        self._kinds: dict[str, Kind] = {}

    def add(self, row: DataRow) -> None:
        line = to_json(row, serialize_unknown=True, bytes_mode="base64")
        for name, value in from_json(line).items():
            self._kinds[name] = _unite(self._kinds.get(name), _kind(value, name, self._whole))
        self._spool.write(line + b"\n")
        self.count += 1

    def close(self) -> None:
        features = Features({name: _feature(kind, self._json) for name, kind in self._kinds.items()})
        self._spool.seek(0)
        with self._spool, pyarrow.ipc.new_stream(str(self._path), features.arrow_schema) as stream:
            while rows := list(map(from_json, itertools.islice(self._spool, _BATCH))):
                columns = {name: [_stored(row.get(name), kind) for row in rows] for name, kind in self._kinds.items()}
                stream.write_table(Dataset.from_dict(columns, features).data.table)
        self._spool_path.unlink()


def cached_table(path: Path, rows: Iterable[DataRow]) -> Dataset:
    """The table at `path`. `rows` is read only if no worker has written that file yet."""
    with progress_signal.locked(path.with_suffix(".lock")):
        if not path.exists():
            with replacing(path) as unfinished:
                table = TableWriter(unfinished)
                for row in rows:
                    table.add(row)
                table.close()
    return Dataset.from_file(str(path))
