"""Makes a run's train and eval sets from its sources, once per host, in a disk cache."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from datasets import Dataset
from pydantic import BaseModel

from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.data_spec import DataSpec, Mixture
from tunefleet_common.spec.strict import digest
from tunefleet_common.store import Store, data_cache
from tunefleet_common.system.files import remove, replacing
from tunefleet_gpuworker.inputs.arrow_tables import TableWriter
from tunefleet_gpuworker.inputs.eval_split import held_out_test, place_of
from tunefleet_gpuworker.inputs.mixture_tables import FileShare, MixtureSummary, part_folder, write_mixture
from tunefleet_gpuworker.inputs.source_rows import SourceRows
from tunefleet_gpuworker.inputs.user_code import UserCode
from tunefleet_gpuworker.process import progress_signal

_NOTES = "notes.json"

_LAYOUT = 2
"""Increase this when the same data starts to give different rows, so that cached rows are not reused."""


@dataclass(frozen=True)
class Data:
    train: Dataset
    eval: Dataset | None
    folder: Path
    lock: Path
    """Held while tokenizing. `datasets` caches the result beside the rows, keyed by all of its inputs."""
    warnings: Sequence[str] = ()
    files: Sequence[FileShare] = ()
    """The entries of a mixture."""
    parts: Sequence["Data"] = ()
    """For an SFT mixture of several forms, the rows of each of `files`. A part's `train` may be empty.

    `train` and `eval` then hold the same rows in the same order, with nulls in the columns that a row's file lacks.
    """
    name: str | None = None
    """A part's file."""
    eval_without_examples: Dataset | None = None
    """Set for a few-shot baseline, whose `eval` has examples before each prompt."""
    example_separator: str | None = None
    """What stands between those examples in plain text."""

    @property
    def eval_as_given(self) -> Dataset | None:
        return self.eval_without_examples or self.eval

    @property
    def uniform_parts(self) -> Sequence["Data"]:
        """The data in pieces whose rows have one form each."""
        return self.parts or [self]

    def mapped(self, change: Callable[["Data"], "Data"]) -> "Data":
        """Applies `change` to each of `uniform_parts`. It must keep the rows' number and order."""
        return replace(self, parts=list(map(change, self.parts))) if self.parts else change(self)


class _Notes(BaseModel):
    """What was found while the rows were read, for the runs that take them from the cache."""

    warnings: list[str] = []
    mixture: MixtureSummary = MixtureSummary()


def load_data(config: RunConfig, store: Store, cache_dir: Path, code: UserCode, repairs_chats: bool = True) -> Data:
    """`repairs_chats` is False for a run that an earlier release began, which must go on with the rows that it had."""
    shape = replace(Shape.of(config), repairs_chats=repairs_chats)
    folder = cache_dir / data_cache.FOLDER / f"{config.data_key}-{_LAYOUT}{'' if repairs_chats else '-unrepaired'}"
    with progress_signal.locked(lock := folder.with_suffix(".lock")):
        if not (folder / "train.arrow").exists():
            remove(folder)  # A run of a deleted sweep may have written into it after the janitor removed the rows.
            with replacing(folder) as partial:
                partial.mkdir()
                _write(config.data, shape, _sources(config.data, shape, store, code), partial)
    notes = _Notes.model_validate_json(path.read_bytes()) if (path := folder / _NOTES).exists() else _Notes()
    files = notes.mixture.files
    parts = [
        replace(_opened(part_folder(folder, position), lock), name=file.name)
        for position, file in enumerate(files if notes.mixture.has_parts else ())
    ]
    return replace(_opened(folder, lock), warnings=notes.warnings, files=files, parts=parts)


def _opened(folder: Path, lock: Path) -> Data:
    train, held_out = (Dataset.from_file(str(folder / f"{split}.arrow")) for split in ("train", "eval"))
    return Data(train, held_out if len(held_out) else None, folder, lock)


def _sources(data: DataSpec, shape: Shape, store: Store, code: UserCode) -> dict[str, list[SourceRows]]:
    """The entries of `data.train`, and of `data.eval` unless that is a share. Entries share a loaded `format`."""
    formats = {digest(function): function for function in data.formats.values()}
    load = functools.cache(lambda key: code.load_unedited(formats[key]))
    sources = {}
    for split, source in data.sources.items():
        entries = data.entries_of(source)
        if not isinstance(source, Mixture) and not isinstance(data.eval, float):  # Its limit takes the first rows.
            entries = [entries[0].model_copy(update={"limit": data.limit if split == "train" else data.eval_limit})]
        sources[split] = [
            SourceRows(entry, shape, store, load(digest(entry.format)) if entry.format else None) for entry in entries
        ]
    return sources


def _write(data: DataSpec, shape: Shape, sources: dict[str, list[SourceRows]], folder: Path) -> None:
    notes = _Notes()
    if any(isinstance(source, Mixture) for source in data.sources.values()):
        notes.mixture = write_mixture(data, shape, sources, folder, notes.warnings)
    else:
        _write_single_sources(data, shape, {split: source for split, (source,) in sources.items()}, folder)
    notes.warnings += [warning for source in itertools.chain(*sources.values()) for warning in source.warnings]
    if notes != _Notes():
        (folder / _NOTES).write_text(notes.model_dump_json(), encoding="utf-8")


def _write_single_sources(data: DataSpec, shape: Shape, sources: dict[str, SourceRows], folder: Path) -> None:
    """Reads no further than the limits ask for."""
    limits = {"train": data.limit, "eval": data.eval_limit}
    tables = {split: TableWriter(folder / f"{split}.arrow", exact=shape.repairs_chats) for split in limits}
    if isinstance(data.eval, float):
        rows = sources["train"]
        is_held_out = held_out_test((place_of(rows.prompt_of(row)) for row in rows), data.eval, rows.name)
        for row in rows:
            split = "eval" if is_held_out(place_of(rows.prompt_of(row))) else "train"
            if tables[split].count != limits[split]:
                tables[split].add(row.values)
            if all(tables[each].count == limits[each] for each in limits):
                break
    else:
        for split, rows in sources.items():
            for row in rows:
                tables[split].add(row.values)
            if not tables[split].count:
                raise InputError(f"{rows.name} has no rows. Give data that has some.")
    for table in tables.values():
        table.close()
