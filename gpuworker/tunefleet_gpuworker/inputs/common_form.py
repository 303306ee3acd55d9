"""Brings the preference rows of a mixture's files into one form, by the steps that TRL takes for each file alone.

TRL chooses those steps by the first row, and would read another form's columns as nulls.
"""

from collections.abc import Collection

from trl.data_utils import extract_prompt

from tunefleet_common.data.forms import Form
from tunefleet_common.data.rows import DataRow, Shape, content_columns


def in_common_form(shape: Shape, forms: Collection[Form], row: DataRow) -> list[DataRow]:
    """`forms` are those of all the files. A pair may become two rows."""
    trainer, read = shape.trainer_rows, shape.columns_read(row)
    if any("margin" in form for form in forms) and "margin" not in read:
        row = row | {"margin": 0.0}
    if "chosen" not in read or len(set(map(content_columns, forms))) == 1:
        return [row]
    if not trainer.extracts_prompt:  # A reward model scores the prompt and the answer as one text.
        others = {name: value for name, value in row.items() if name != "prompt"}
        return [others | {side: row["prompt"] + row[side] for side in ("chosen", "rejected") if "prompt" in read}]
    if "prompt" not in read:
        row = row | extract_prompt(row)
    if not any("label" in form for form in forms):
        return [row]
    others = {name: value for name, value in row.items() if name not in ("chosen", "rejected")}
    return [others | {"completion": row[side], "label": side == "chosen"} for side in ("chosen", "rejected")]
