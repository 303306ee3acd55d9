"""Finds out which eval row each tokenized row comes from, where TRL has dropped, doubled or shuffled rows."""

from collections.abc import Callable

from datasets import Dataset

from tunefleet_gpuworker.process.random_state import get_rng, set_rng

ROW_NUMBER = "tunefleet_row_number"


def traced(rows: Dataset, tokenized: Dataset, tokenize: Callable[[Dataset], Dataset]) -> Dataset:
    """Tokenizes a numbered copy of the rows, so that the trainer's own rows stay as they are.

    Returns a table with the column ROW_NUMBER. It has no such column if the numbers were lost, or changed the tokens.
    """
    rng = get_rng()
    try:
        numbered = tokenize(rows.add_column(ROW_NUMBER, list(range(len(rows)))))
    except Exception:  # noqa: BLE001 - A user's formatting function may not expect the column.
        return Dataset.from_dict({})
    finally:
        set_rng(rng)
    tokens = [name for name in tokenized.column_names if name.endswith("_ids")]
    if not {ROW_NUMBER, *tokens} <= set(numbered.column_names):
        return Dataset.from_dict({})
    own, copied = (each.select_columns(tokens).with_format("arrow")[:] for each in (tokenized, numbered))
    return Dataset.from_dict({ROW_NUMBER: numbered[ROW_NUMBER][:]} if own.equals(copied) else {})
