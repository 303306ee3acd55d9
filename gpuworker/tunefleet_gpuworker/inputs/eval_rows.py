"""The eval rows as a person reads them: each row's prompt and reference answer, and a key for all of them."""

import json
from dataclasses import dataclass

from datasets import Dataset

from tunefleet_common.data.conversations import as_text
from tunefleet_common.data.rows import DataRow, Shape
from tunefleet_common.protocol.predictions import Predictions, RowStatistics
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.data_spec import DataSpec, HubData, Upload
from tunefleet_common.spec.strict import digest
from tunefleet_gpuworker.inputs.prompts import prompt_and_reference
from tunefleet_gpuworker.inputs.row_survey import each_row
from tunefleet_gpuworker.trainers import compat

_MOST_CACHED = 4
_cache: dict[tuple[str, str], "EvalRows"] = {}


@dataclass(frozen=True)
class EvalRows:
    key: str
    """Goes by the source and the references, so it is equal for runs that word the same rows' prompts differently."""
    prompts: list[str]
    references: list[str | None]

    def with_results(
        self,
        step: int,
        texts: list[str | None] | None,
        statistics: dict[str, RowStatistics],
        function_metrics: list[str],
    ) -> Predictions:
        return Predictions.model_construct(
            step=step,
            rows_key=self.key,
            prompts=self.prompts,
            references=self.references,
            texts=texts,
            statistics=statistics,
            function_metrics=function_metrics,
        )


def eval_rows_of(config: RunConfig, rows: Dataset, repairs_chats: bool) -> EvalRows:
    """`rows` are the run's shaped eval rows. They are read once for all the runs that have them."""
    if (cache_key := (config.data_key, compat.fingerprint(rows))) not in _cache:
        shape = Shape.of(config)
        pairs = [_as_texts(shape, row, repairs_chats) for row in each_row(rows)]
        # One file gives the same rows however a `format` words them. A share or a mixture may not.
        is_one_file = isinstance(config.data.eval, Upload | HubData)
        telling = [prompt if reference is None and not is_one_file else reference for prompt, reference in pairs]
        if len(_cache) >= _MOST_CACHED:
            del _cache[next(iter(_cache))]
        _cache[cache_key] = EvalRows(
            key=digest(_sources(config.data), telling),
            prompts=[prompt for prompt, _ in pairs],
            references=[reference for _, reference in pairs],
        )
    return _cache[cache_key]


def _sources(data: DataSpec) -> list[object]:
    """What the eval rows are read from. An upload is known by its content, whatever its name."""
    files = [entry.file for entry in data.entries_of(data.sources.get("eval") or data.sources["train"])]
    return [file.upload if isinstance(file, Upload) else file for file in files]


def _as_texts(shape: Shape, row: DataRow, repairs_chats: bool) -> tuple[str, str | None]:
    """A row of plain text or of tokens is its own prompt."""
    row = {name: value for name, value in row.items() if value is not None}  # A mixture has all its files' columns.
    try:
        if {"prompt", "messages", "chosen"}.isdisjoint(shape.columns_read(row)):
            return shape.prompt_of(row), None
        prompt, reference = prompt_and_reference(row, repairs_chats)
        return as_text(prompt) or shape.prompt_of(row), reference
    except Exception:  # noqa: BLE001 - Rows for a user's collator or class may have any form.
        return json.dumps(row, default=str), None
