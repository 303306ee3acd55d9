"""Writes the train and eval tables of a mixture: splits off the eval share, and then repeats and thins each file."""

import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from tunefleet_common.data.mixing import kind_of, repeated_count, require_mixable, thinned
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.errors import InputError
from tunefleet_common.spec.data_spec import DataSpec
from tunefleet_gpuworker.inputs.arrow_tables import TableWriter
from tunefleet_gpuworker.inputs.common_form import in_common_form
from tunefleet_gpuworker.inputs.eval_split import held_out_test, place_of
from tunefleet_gpuworker.inputs.source_rows import PREFERRED_TO_TEXT, SourceRows
from tunefleet_gpuworker.process import progress_signal

SPLITS = ("train", "eval")
_TEMPLATE_OPTIONS = "chat_template_kwargs"
_SFT_MASKS = ("completion_mask", "assistant_masks")


class FileShare(BaseModel):
    """What one entry of a mixture gives to the run."""

    name: str
    rows: int
    held_out: int = 0
    repeat: float
    is_train: bool
    """False for an entry of `data.eval`."""
    first_train_row: int | None = None
    """Where the entry's rows begin in the train table."""


class MixtureSummary(BaseModel):
    files: list[FileShare] = []
    has_parts: bool = False
    """Whether each file also has tables of its own, in `part_folder`."""


def part_folder(folder: Path, position: int) -> Path:
    return folder / f"part-{position}"


class _File:
    """An entry's shaped rows, spooled so that the `format` runs only once for each."""

    def __init__(self, source: SourceRows, spool: IO[bytes], is_train: bool) -> None:
        self.source, self._spool, self.is_train = source, spool, is_train
        self.count = 0
        self.first: DataRow = {}
        self.columns: set[str] = set()
        self.places = array("d")
        self.numbers: dict[str, Sequence[int]] = dict.fromkeys(SPLITS, ())
        """The rows that belong to each split."""

    def read(self, with_places: bool, across_forms: bool) -> None:
        for row in self.source:
            self._spool.write(to_json(row.values, serialize_unknown=True, bytes_mode="base64") + b"\n")
            self.first = self.first or row.values
            self.columns.update(row.values)
            self.count += 1
            if with_places:
                self.places.append(place_of(self.source.prompt_of(row, across_forms)))
        if not self.count:
            raise InputError(f"{self.source.name} has no rows. Give data that has some.")
        self.numbers["train" if self.is_train else "eval"] = range(self.count)

    def wanted(self, split: str) -> int:
        """How many rows the file gives, before any limit. Rows that are held out of train count once."""
        is_held_out = self.is_train and split == "eval"
        return repeated_count(len(self.numbers[split]), 1 if is_held_out else self.source.entry.repeat)

    def take(self, split: str, count: int) -> Iterator[DataRow]:
        """Whole copies of the split's rows, and then the rest of `count`, chosen by a hash of each row's number."""
        if not count:
            return
        numbers = self.numbers[split]
        copies, rest = divmod(count, len(numbers))
        passes = [set(numbers)] * copies
        if rest:
            passes.append(set(sorted(numbers, key=lambda number: place_of(str(number)))[:rest]))
        for chosen in passes:
            self._spool.seek(0)
            for number, line in enumerate(self._spool):
                progress_signal.beat()
                if number in chosen:
                    yield from_json(line)


def write_mixture(
    data: DataSpec, shape: Shape, sources: dict[str, list[SourceRows]], folder: Path, warnings: list[str]
) -> MixtureSummary:
    """`sources` has the entries of `data.train`, and of `data.eval` unless that is a share."""
    share = data.eval if isinstance(data.eval, float) else None
    with ExitStack() as stack:
        files = [
            _File(source, stack.enter_context(tempfile.TemporaryFile(dir=folder)), is_train=split == "train")
            for split, of_split in sources.items()
            for source in of_split
        ]
        for file in files:
            file.read(with_places=share is not None, across_forms=len(files) > 1)
        if share is not None:
            _hold_out(files, share, data.sources["train"].name)
        has_parts = shape.trainer_rows.mixes_forms and len({_as_sft_sees(shape, file) for file in files}) > 1
        summary = MixtureSummary(files=list(map(_share_of, files)), has_parts=has_parts)
        for split in SPLITS:
            counts = _counts(data, split, files)
            if split == "train":
                warnings += _on_missing(files, counts)
            _write_split(shape, split, files, counts, folder, summary)
    return summary


def _hold_out(files: list[_File], share: float, name: str) -> None:
    """One threshold serves all the files, so a prompt that several of them have stays on one side."""
    is_held_out = held_out_test((place for file in files for place in file.places), share, name)
    for file in files:
        file.numbers["eval"] = [number for number, place in enumerate(file.places) if is_held_out(place)]
        file.numbers["train"] = [number for number, place in enumerate(file.places) if not is_held_out(place)]


def _as_sft_sees(shape: Shape, file: _File) -> tuple[str | None, frozenset[str]]:
    """Equal for files that SFT prepares in the same way."""
    deciding = {*PREFERRED_TO_TEXT, *_SFT_MASKS, shape.text_field}
    return kind_of(shape, file.first), frozenset(file.columns & deciding)


def _share_of(file: _File) -> FileShare:
    return FileShare(
        name=file.source.name,
        rows=file.count,
        held_out=len(file.numbers["eval"]) if file.is_train else 0,
        repeat=file.source.entry.repeat,
        is_train=file.is_train,
    )


def _counts(data: DataSpec, split: str, files: list[_File]) -> list[int]:
    counts = thinned([file.wanted(split) for file in files], data.limit if split == "train" else data.eval_limit)
    if split == "train" and not any(counts):
        raise InputError(
            "The eval share takes all the rows of the files whose repeat is above 0. Add rows, or lower data.eval."
        )
    return counts


def _on_missing(files: list[_File], counts: list[int]) -> Iterator[str]:
    for file, count in zip(files, counts, strict=True):
        if file.is_train and file.source.entry.repeat and not count:
            cause = "data.limit has no room for them" if file.numbers["train"] else "all its prompts are held out"
            yield f"No row of {file.source.name} is trained on, because {cause}."


def _write_split(
    shape: Shape, split: str, files: list[_File], counts: list[int], folder: Path, summary: MixtureSummary
) -> None:
    # A file that gives no train rows still decides the form, so that `repeat` never changes the eval rows.
    members = [file for file in files if file.numbers[split]]
    require_mixable(shape, [(file.source.name, file.first) for file in members])
    forms = {shape.columns_read(file.first) for file in members}
    has_options = any(_TEMPLATE_OPTIONS in file.columns for file in members)
    table = TableWriter(folder / f"{split}.arrow", exact=shape.repairs_chats)
    for position, (file, count) in enumerate(zip(files, counts, strict=True)):
        tables = [table]
        if summary.has_parts:
            part_folder(folder, position).mkdir(exist_ok=True)
            tables.append(TableWriter(part_folder(folder, position) / f"{split}.arrow", exact=shape.repairs_chats))
        if split == "train" and count:
            summary.files[position].first_train_row = table.count
        for row in file.take(split, count):
            if has_options and row.get(_TEMPLATE_OPTIONS) is None:  # TRL fails on a null there.
                row[_TEMPLATE_OPTIONS] = {}
            for each in in_common_form(shape, forms, row):
                for target in tables:
                    target.add(each)
        for part in tables[1:]:
            part.close()
    table.close()
