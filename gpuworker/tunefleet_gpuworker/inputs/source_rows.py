"""Reads the rows of one data source, and passes them through the user's `format` and into the trainer's shape."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from datasets import load_dataset
from datasets.exceptions import DatasetsError
from pydantic_core import from_json
from transformers import set_seed

from tunefleet_common.data.arrow_nulls import without_filled_nulls
from tunefleet_common.data.conversations import RowError
from tunefleet_common.data.mixing import opening_of, shape_for
from tunefleet_common.data.rows import DataRow, Shape, fold
from tunefleet_common.errors import InputError
from tunefleet_common.spec.data_spec import HubData, MixtureEntry, Upload
from tunefleet_common.store import Store, layout
from tunefleet_gpuworker.process import progress_signal

PREFERRED_TO_TEXT = ("input_ids", "labels", "prompt", "completion", "messages", "conversations")
"""If a row has one of these columns, SFT does not just train on the row's text."""


@dataclass(frozen=True)
class ShapedRow:
    values: DataRow
    before_text: DataRow | None = None
    """The row as it was read, if the `format` has turned it into text."""


class SourceRows:
    """Each pass reads the source anew. `entry` is one of `DataSpec.entries_of`."""

    def __init__(self, entry: MixtureEntry, shape: Shape, store: Store, format: Callable[..., Any] | None) -> None:
        self.entry, self.name, self.shape = entry, entry.file.name, shape_for(entry, shape)
        self._store, self._format = store, format
        self._set_aside: dict[str, None] = {}

    def __iter__(self) -> Iterator[ShapedRow]:
        # `columns` names the columns of a row, and text from a `format` has taken their place.
        check, check_text = self.shape.checker(), replace(self.shape, columns=()).checker()
        first_is_text = None
        set_seed(0)  # A format function that draws random numbers gives the same rows on every pass and host.
        rows = _read(self.entry.file, self._store, self.shape.repairs_chats)
        for number, row in enumerate(itertools.islice(rows, self.entry.limit), 1):
            progress_signal.beat()
            where = f"{self.name}, row {number}"
            result = self._formatted(where, row)
            is_text = isinstance(result, str)
            first_is_text = is_text if number == 1 else first_is_text
            if is_text != first_is_text:
                raise InputError(f"{where}: data.format returns text for some rows and a dict for others. Use one.")
            if isinstance(result, str):
                yield ShapedRow(check_text(where, self._with_text(row, result)), before_text=row)
            else:
                yield ShapedRow(check(where, result))

    def prompt_of(self, row: ShapedRow, across_forms: bool = False) -> str:
        """The text by which the row is held out or not. `across_forms` makes it the same in files of other forms."""
        if row.before_text is not None:
            prompts_only = replace(self.shape, trainer="grpo", lenient=False)
            with suppress(RowError):  # If the row had no prompt, its text stands for one.
                return opening_of(prompts_only, prompts_only.apply(row.before_text))
        return opening_of(self.shape, row.values) if across_forms else self.shape.prompt_of(row.values)

    @property
    def warnings(self) -> list[str]:
        if not self._set_aside:
            return []
        columns = ", ".join(f"'{name}'" for name in self._set_aside)
        return [
            f"The run trains on the text that data.format returns, in place of {columns} of {self.name}. As TRL's "
            "formatting_func, the function would be refused or ignored for such rows, so plain TRL's weights differ."
        ]

    def _formatted(self, where: str, row: DataRow) -> DataRow | str:
        if self._format is None:
            return row
        try:
            result = self._format(_AnyCase(row))
        except Exception as error:
            error.add_note(f"data.format was given {where}.")
            raise
        if isinstance(result, Mapping):
            return {name: value for name, value in row.items() if fold(name) not in map(fold, result)} | dict(result)
        takes_text = self.shape.trainer_rows.reads("text")
        if isinstance(result, str) and takes_text and not self.shape.chat:
            return result
        raise InputError(f"data.format returned {result!r:.60} for {where}. {self._advice(result, takes_text)}")

    def _advice(self, result: Any, takes_text: bool) -> str:
        if self.shape.trainer_rows.reads_only_prompts:
            return "Make it return a dict of columns, with a 'prompt'."
        if not takes_text:
            return "Make it return a dict of columns. Only SFT can train on a text alone."
        if isinstance(result, str):
            return "Text is trained on as it is, so remove data.chat, or return a 'prompt' and a 'completion'."
        if isinstance(result, list | tuple) and all(isinstance(item, str) for item in result):
            return (
                "It gets one row at a time, and not a batch as in older versions of TRL. Remove its loop over the "
                "rows, and return one text."
            )
        return "Make it return a dict of columns, or text."

    def _with_text(self, row: DataRow, text: str) -> DataRow:
        field = self.shape.text_field
        in_the_way = {*PREFERRED_TO_TEXT, fold(field)}
        # TRL puts the text of a formatting function into 'text', whichever column it then reads.
        read_by_trl = {*PREFERRED_TO_TEXT, field} - {"text", "completion"}
        self._set_aside |= dict.fromkeys(name for name in row if name in read_by_trl)
        return {name: value for name, value in row.items() if fold(name) not in in_the_way} | {field: text}


class _AnyCase(dict[str, Any]):
    """A row whose column names match in any letter case."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if fold(key) == fold(str(name)):
                return value
        raise KeyError(f"{name} (the columns are: {', '.join(self)})")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if fold(name) in map(fold, self) else default


def _parsed(line: bytes, where: str) -> DataRow:
    with suppress(ValueError):
        if isinstance(row := from_json(line), dict):
            return row
    raise InputError(f"{where}: this is not a JSON object. Upload JSON Lines, with an object on each line.")


def _read(source: Upload | HubData, store: Store, drops_filled_nulls: bool) -> Iterator[DataRow]:
    if isinstance(source, Upload):
        with store.reading(layout.upload(source.upload)) as file:
            yield from (_parsed(line, f"{source.name}, row {number}") for number, line in enumerate(file, 1))
        return
    try:
        dataset = load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except (DatasetsError, ValueError, FileNotFoundError) as error:
        raise InputError(f"The data set {source.name} cannot be loaded: {error}") from error
    yield from without_filled_nulls(dataset, dataset.features.arrow_schema) if drops_filled_nulls else dataset
