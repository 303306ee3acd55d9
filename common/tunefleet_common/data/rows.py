"""Converts users' rows to the shape that their trainer expects, or says why a row cannot be converted."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefleet_common.data.conversations import RowError, as_content, as_messages, as_text, split_answer
from tunefleet_common.errors import InputError, suggest
from tunefleet_common.spec.config import RunConfig

DataRow = dict[str, Any]

KNOWN_COLUMNS = frozenset({
    "prompt", "completion", "messages", "text", "input_ids", "chosen", "rejected",
    "conversations", "conversation", "instruction", "input", "output",
})  # fmt: skip

# What each trainer can read, in TRL's order of preference.
_FORMS: dict[str, list[tuple[str, ...]]] = {
    "sft": [("input_ids",), ("prompt", "completion"), ("messages",), ("text",)],
    "dpo": [("prompt", "chosen", "rejected"), ("chosen", "rejected")],
    "grpo": [("prompt",)],
}
_NEEDS = {
    "sft": "SFT needs 'prompt' and 'completion', or 'messages', or 'text'",
    "dpo": "DPO needs 'prompt', 'chosen' and 'rejected'",
    "grpo": "GRPO needs a 'prompt'",
}


def fold(name: str) -> str:
    """Normalizes the letter case and the spacing of a column's name."""
    return re.sub(r"[\s_-]+", "_", name.strip()).lower()


@dataclass(frozen=True)
class Shape:
    trainer: str
    columns: tuple[tuple[str, str], ...] = ()
    """Pairs of a column's name in TRL and its name in the data."""
    chat: bool = False
    text_field: str = "text"
    lenient: bool = False
    """Rows of no known form pass unchanged, because the user's collator or formatting function may read them."""

    @classmethod
    def of(cls, config: RunConfig) -> "Shape":
        columns, text_field = tuple(config.data.columns.items()), config.args.get("dataset_text_field", "text")
        return cls(config.trainer, columns, config.data.chat, text_field, config.trainer_kwargs is not None)

    @property
    def expected(self) -> frozenset[str]:
        """The column names by which a header row can be recognized."""
        return KNOWN_COLUMNS | {self.text_field} | {source for _, source in self.columns}

    def checker(self) -> Callable[[str, DataRow], DataRow]:
        """Returns a function that shapes one source's rows in turn. Its errors name the row's position, `where`."""
        first = None

        def check(where: str, row: DataRow) -> DataRow:
            nonlocal first
            try:
                shaped = self.apply(row)
            except RowError as error:
                raise InputError(f"{where}: {error}") from None
            read = self.columns_read(shaped)
            form = (read, bool(read) and isinstance(shaped[read[0]], str))
            if (first := first or form) != form:
                raise InputError(
                    f"{where}: this row has {_form(*form)}, but the first has {_form(*first)}. Use one form."
                )
            return shaped

        return check

    def apply(self, row: DataRow) -> DataRow:
        """The row as the trainer gets it. Columns that the trainer does not read keep their values."""
        row = {new: row[old] for new, old in _renaming(self, tuple(row))}
        self._translate(row)
        read = self.columns_read(row)
        if not read and not self.lenient:
            example = "{prompt: question" + {"sft": ", completion: answer}"}.get(self.trainer, "}")
            raise RowError(
                f"{_NEEDS[self.trainer]}. The columns are: {', '.join(row)}. Name yours, as in data.columns: {example}."
            )
        for name in set(read) - {"input_ids"}:
            row[name] = as_messages(name, row[name]) if name == "messages" else as_content(name, row[name])
        self._wrap(row, read)
        return row

    def columns_read(self, row: DataRow) -> tuple[str, ...]:
        """The columns that the trainer reads from this row. Empty if the row has no known form."""
        for form in _FORMS[self.trainer]:
            form = (self.text_field,) if form == ("text",) else form
            if all(name in row for name in form):
                return form
            if form[0] == "prompt" and "prompt" in row:
                break  # TRL uses the prompt column whenever a row has it.
        return ()

    def _translate(self, row: DataRow) -> None:
        """Converts ShareGPT and Alpaca rows to TRL's forms, in place. Rows in TRL's forms stay unchanged."""
        if "prompt" in row or (self.trainer == "sft" and self.columns_read(row)):
            return
        if name := next((name for name in ("messages", "conversations", "conversation") if name in row), None):
            if name == "messages" and self.trainer == "dpo" and not isinstance(row.get("chosen"), str):
                return  # The answers are whole conversations, from which TRL takes the prompt.
            messages = as_messages(name, row.pop(name))
            if row.get("system") and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": row["system"]})
            if self.trainer == "sft":
                row["messages"] = messages
                return
            ends_in_answer = messages[-1]["role"] == "assistant"
            row["prompt"], answer = split_answer(messages) if ends_in_answer else (messages, [])
            for side in ("chosen", "rejected") if self.trainer == "dpo" else ():
                if isinstance(row.get(side), str):
                    row[side] = [{"role": "assistant", "content": row[side]}]
            if self.trainer == "grpo" and answer and "reference" not in row:
                # TRL passes every column to the reward functions, except a column named `completion`.
                row["reference"] = as_text(answer)
        elif "instruction" in row:
            parts = [as_content("instruction", row.pop("instruction")), row.pop("input", None)]
            row["prompt"] = "\n\n".join(str(part) for part in parts if part is not None and str(part).strip())
            if self.trainer == "sft" and "completion" not in row and "output" in row:
                row["completion"] = row.pop("output")
            if self.chat:
                turns = [{"role": "system", "content": row["system"]}] if row.get("system") else []
                for pair in row["history"] if isinstance(row.get("history"), list) else ():
                    if not isinstance(pair, list):
                        raise RowError("'history' must hold pairs of a question and an answer. Correct or remove it.")
                    turns += [
                        {"role": role, "content": text} for role, text in zip(("user", "assistant"), pair, strict=False)
                    ]
                row["prompt"] = [*turns, {"role": "user", "content": row["prompt"]}]

    def _wrap(self, row: DataRow, read: tuple[str, ...]) -> None:
        plain = [name for name in read if isinstance(row[name], str)]
        if plain == ["prompt"] and self.trainer == "dpo" and row["chosen"][0]["role"] != "assistant":
            del row["prompt"]  # A copy of the first turn of the whole conversations, as in UltraFeedback.
        elif plain and "prompt" not in read:
            if self.trainer == "dpo":
                raise RowError("DPO on plain text needs a 'prompt'. Name it, as in data.columns: {prompt: question}.")
            if self.chat:
                raise RowError(
                    f"data.chat needs a prompt and a completion, and the row has only '{read[0]}'. Remove it."
                )
        elif self.chat:
            row |= {
                name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}] for name in plain
            }
        elif 0 < len(plain) < len(read):
            raise RowError(f"{' and '.join(read)} mix plain text with chat messages. Set data.chat to true.")

    def prompt_of(self, row: DataRow) -> str:
        """A shaped row's prompt as text, which is the same for a plain row and for a chat row."""
        read = self.columns_read(row)
        if read in ((), ("input_ids",)):
            return json.dumps(row, default=str)
        value = row[read[0]]
        if isinstance(value, list) and read[0] != "prompt":
            roles = [message["role"] for message in value]
            value = value[: roles.index("user") + 1] if "user" in roles else value
        return as_text(value)


def _form(read: tuple[str, ...], plain: bool) -> str:
    return f"{' and '.join(read)} as {'text' if plain else 'a list'}" if read else "no known columns"


@functools.lru_cache(maxsize=256)
def _renaming(shape: Shape, names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Pairs each column's new name with its old name.

    If the expected columns are present only in another spelling, all names are normalized.
    """
    spelt = {name: name for name in names}
    expected = {fold(name): name for name in sorted(shape.expected, key=lambda name: name not in KNOWN_COLUMNS)}
    wanted = [source for _, source in shape.columns]
    is_respelt = not all(source in names for source in wanted) if wanted else shape.expected.isdisjoint(names)
    folded = {expected.get(fold(name), fold(name)): name for name in names}
    if len(folded) == len(names):
        recognized = {new: old for new, old in folded.items() if new in shape.expected}
        kept = {name: name for name in names if name not in recognized.values()}
        spelt = folded if is_respelt and recognized else recognized | kept
    for name, source in shape.columns:
        if source not in spelt:
            hint = suggest(source, names, "columns")
            raise RowError(f"data.columns.{name} names the column '{source}', which is not there. {hint}")
    renamed = {new: old for new, old in spelt.items() if new not in wanted}
    renamed |= {name: spelt[source] for name, source in shape.columns}
    positions = {name: position for position, name in enumerate(names)}
    return sorted(renamed.items(), key=lambda pair: positions[pair[1]])
