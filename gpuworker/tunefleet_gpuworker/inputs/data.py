"""Makes a run's train and eval sets from its sources, once per host, in a disk cache."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetsError
from pydantic_core import from_json
from transformers import set_seed

from tunefleet_common.data.rows import DataRow, Shape, fold
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import DataSpec, HubData, RunConfig, Upload
from tunefleet_common.store import Store, layout
from tunefleet_common.system.files import replacing
from tunefleet_gpuworker.inputs.arrow_tables import TableWriter
from tunefleet_gpuworker.inputs.user_code import UserCode
from tunefleet_gpuworker.process import progress_signal


@dataclass(frozen=True)
class Data:
    train: Dataset
    eval: Dataset | None
    folder: Path
    lock: Path
    """Held while tokenizing. `datasets` caches the result beside the rows, keyed by all of its inputs."""


def load_data(config: RunConfig, store: Store, cache_dir: Path, code: UserCode) -> Data:
    shape = Shape.of(config)
    folder = cache_dir / "data" / config.data_key
    with progress_signal.locked(lock := folder.with_suffix(".lock")):
        if not folder.exists():
            with replacing(folder) as partial:
                partial.mkdir()
                format = code.load_unedited(config.data.format) if config.data.format else None
                _write(config.data, shape, store, partial, format)
    train, held_out = (str(folder / f"{name}.arrow") for name in ("train", "eval"))
    return Data(Dataset.from_file(train), Dataset.from_file(held_out) if config.data.eval else None, folder, lock)


def _write(data: DataSpec, shape: Shape, store: Store, folder: Path, format: Callable[..., Any] | None) -> None:
    def rows(source: Upload | HubData) -> Iterator[DataRow]:
        check = shape.checker()
        set_seed(0)  # A format function that draws random numbers gives the same rows on every pass and host.
        for number, row in enumerate(_read(source, store), 1):
            progress_signal.beat()
            where = f"{source.name}, row {number}"
            yield check(where, _formatted(format, where, row) if format else row)

    train, held_out = TableWriter(folder / "train.arrow"), TableWriter(folder / "eval.arrow")
    if isinstance(data.eval, float):
        is_eval = _split(lambda: map(shape.prompt_of, rows(data.train)), data.eval, data.train.name)
        for row in rows(data.train):
            table, limit = (held_out, data.eval_limit) if is_eval(shape.prompt_of(row)) else (train, data.limit)
            if table.count != limit:
                table.add(row)
            if (train.count, held_out.count) == (data.limit, data.eval_limit):
                break
    else:
        for table, source, limit in ((train, data.train, data.limit), (held_out, data.eval, data.eval_limit)):
            for row in itertools.islice(rows(source), limit) if source else []:
                table.add(row)
            if source and not table.count:
                raise InputError(f"{source.name} has no rows. Give data that has some.")
    train.close()
    held_out.close()


class _AnyCase(dict[str, Any]):
    """A row whose column names match in any letter case."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if fold(key) == fold(str(name)):
                return value
        raise KeyError(f"{name} (the columns are: {', '.join(self)})")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if fold(name) in map(fold, self) else default


def _formatted(format: Callable[..., Any], where: str, row: DataRow) -> DataRow:
    try:
        result = format(_AnyCase(row))
    except Exception as error:
        error.add_note(f"data.format was given {where}.")
        raise
    if not isinstance(result, Mapping):
        raise InputError(f"data.format returned {result!r:.60} for {where}. Make it return a dict of columns.")
    return {name: value for name, value in row.items() if fold(name) not in map(fold, result)} | dict(result)


def _place(prompt: str) -> float:
    """A number in [0, 1) that depends on nothing but the prompt."""
    return int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:6]) / 2**48


def _split(prompts: Callable[[], Iterator[str]], share: float, name: str) -> Callable[[str], bool]:
    """Returns a test for whether a prompt is held out.

    In small data the threshold moves so each split gets a prompt.
    """
    lowest, highest = 1.0, 0.0
    for place in map(_place, prompts()):
        lowest, highest = min(lowest, place), max(highest, place)
        if lowest < share <= highest:
            break
    if lowest >= highest:
        raise InputError(
            f"{name} has fewer than two different prompts, so it cannot be split. Add rows, or remove data.eval."
        )
    return lambda prompt: (place := _place(prompt)) == lowest or place < min(share, highest)


def _parsed(line: bytes, where: str) -> DataRow:
    with suppress(ValueError):
        if isinstance(row := from_json(line), dict):
            return row
    raise InputError(f"{where}: this is not a JSON object. Upload JSON Lines, with an object on each line.")


def _read(source: Upload | HubData, store: Store) -> Iterator[DataRow]:
    if isinstance(source, Upload):
        with store.reading(layout.upload(source.upload)) as file:
            yield from (_parsed(line, f"{source.name}, row {number}") for number, line in enumerate(file, 1))
        return
    try:
        dataset = load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except (DatasetsError, ValueError, FileNotFoundError) as error:
        raise InputError(f"The data set {source.name} cannot be loaded: {error}") from error
    yield from dataset
