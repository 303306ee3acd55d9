"""Converts users' rows to the shape that their trainer expects, or says why a row cannot be converted."""

import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunefleet_common.data.chat_values import check_template_inputs, checked_messages
from tunefleet_common.data.conversations import Messages, RowError, as_content, as_messages, as_text, is_chat_as_json
from tunefleet_common.data.forms import PARSERS, TOKEN_COLUMNS, TRAINER_ROWS, Form, TrainerRows
from tunefleet_common.data.other_formats import translate
from tunefleet_common.errors import InputError, suggest
from tunefleet_common.spec.config import RunConfig

DataRow = dict[str, Any]

KNOWN_COLUMNS = frozenset({
    "prompt", "completion", "messages", "text", "input_ids", "chosen", "rejected",
    "conversations", "conversation", "instruction", "input", "output",
})  # fmt: skip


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
    """Rows of no known form pass unchanged, because the user's trainer or collator may read them."""
    repairs_chats: bool = True
    """False for a run that an earlier release began, which must go on with the rows that it had."""

    @classmethod
    def of(cls, config: RunConfig) -> "Shape":
        columns, text_field = tuple(config.data.columns.items()), config.args.get("dataset_text_field", "text")
        lenient = config.customizes_trainer
        return cls(config.trainer, columns, config.data.chat, text_field, lenient)

    @property
    def trainer_rows(self) -> TrainerRows:
        return TRAINER_ROWS[self.trainer]

    @property
    def expected(self) -> frozenset[str]:
        """The column names by which a header row can be recognized."""
        return KNOWN_COLUMNS | self.trainer_rows.columns | {self.text_field} | {source for _, source in self.columns}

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
        trainer = self.trainer_rows
        if self.repairs_chats:
            self._parse_chats_in_cells(row)
        if self._may_be_in_another_format(row):
            translate(row, trainer, self.chat, self.repairs_chats)
        read = self.columns_read(row)
        if not read and not self.lenient:
            raise RowError(
                f"{trainer.needs}. The columns are: {', '.join(row)}. Name yours, as in "
                f"data.columns: {{{trainer.example}}}."
            )
        content = content_columns(read)
        for name in read:
            if name in PARSERS:
                row[name] = PARSERS[name](row[name])
            elif name in content:
                row[name] = self._content(name, row[name])
        self._wrap(row, content)
        is_chat = bool(content) and isinstance(row[content[-1]], list)
        if is_chat and self.repairs_chats and not (self.lenient or trainer.reads_only_prompts):
            check_template_inputs(row)
        if "chosen" in content and not self.lenient:
            self._require_usable_pair(row)
        return row

    def columns_read(self, row: DataRow) -> Form:
        """The columns that the trainer reads from this row. Empty if the row has no known form."""
        return _form_among(self.trainer, self.text_field, tuple(row))

    def _content(self, name: str, value: Any) -> str | Messages:
        content = (as_messages if name == "messages" else as_content)(name, value, self.repairs_chats)
        if isinstance(content, str) or self.lenient or not self.repairs_chats:
            return content
        return checked_messages(name, content)

    def _parse_chats_in_cells(self, row: DataRow) -> None:
        """Parses columns that hold messages as JSON. Beside plain text, such a column is taken for plain text too."""
        content = content_columns(self.columns_read(row))
        if content in ((self.text_field,), ("messages",)):
            return
        for names in (content, ("chosen", "rejected")):  # A pair of chats may have a copy of its prompt as text.
            if all(name in content and is_chat_as_json(row[name]) for name in names):
                row |= {name: as_messages(name, row[name]) for name in names}

    def _may_be_in_another_format(self, row: DataRow) -> bool:
        if "prompt" in row:
            return False
        read = self.columns_read(row)
        return not read or read[0] == "chosen"  # A pair may have its prompt in ShareGPT's or Alpaca's columns.

    def _wrap(self, row: DataRow, content: Form) -> None:
        plain = [name for name in content if isinstance(row[name], str)]
        if plain == ["prompt"] and "chosen" in content and row["chosen"][0]["role"] != "assistant":
            del row["prompt"]  # A copy of the first turn of the whole conversations, as in UltraFeedback.
        elif plain and self.chat:
            if "chosen" in content and "prompt" not in content:
                raise RowError(
                    "data.chat needs a 'prompt' beside 'chosen' and 'rejected'. Name it, as in data.columns: "
                    "{prompt: question}, or remove data.chat."
                )
            if "prompt" not in content:
                raise RowError(
                    f"data.chat needs a prompt and a completion, and the row has only '{content[0]}'. Remove it."
                )
            row |= {
                name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}] for name in plain
            }
        elif 0 < len(plain) < len(content):
            advice = "Set data.chat to true" if "prompt" in content else "Use one form"
            raise RowError(f"{' and '.join(content)} mix plain text with chat messages. {advice}.")

    def _require_usable_pair(self, row: DataRow) -> None:
        trainer = self.trainer_rows
        if trainer.extracts_prompt and "prompt" not in row and not shares_a_start(row):
            kind = "plain text" if isinstance(row["chosen"], str) else "chats"
            raise RowError(
                f"{self.trainer.upper()} on {kind} needs a 'prompt', unless 'chosen' and 'rejected' both start with "
                "it. Name it, as in data.columns: {prompt: question}."
            )
        for name in ("completion", "label") if trainer.unpairs else ():
            if name in row:
                raise RowError(
                    f"this row has '{name}' beside 'chosen' and 'rejected', and TRL would give both answers that "
                    f"{name}. Remove one or the other, or rename it, as in data.columns: {{old_{name}: {name}}}."
                )

    def prompt_of(self, row: DataRow) -> str:
        """A shaped row's prompt as text, which is the same for a plain row and for a chat row."""
        content = content_columns(self.columns_read(row))
        if not content:
            return json.dumps(row, default=str)
        value = row[content[0]]
        if isinstance(value, list) and content[0] != "prompt":
            roles = [message["role"] for message in value]
            value = value[: roles.index("user") + 1] if "user" in roles else value
        elif content[0] == "chosen":
            # The last line of the shared start may hold the first words of both answers.
            start = os.path.commonprefix([value, row["rejected"]])  # noqa: RUF071 - These are not paths.
            value = start.rpartition("\n")[0].strip() or start or value
        if isinstance(value, list) and not self.repairs_chats:
            return "\n".join(str(message.get("content")) for message in value)
        return as_text(value)


@functools.lru_cache(maxsize=256)
def _form_among(trainer: str, text_field: str, names: tuple[str, ...]) -> Form:
    for form in TRAINER_ROWS[trainer].forms:
        form = (text_field,) if form == ("text",) else form
        if "prompt" in names and form[0] != "prompt" and form[0] not in TOKEN_COLUMNS:
            continue  # TRL uses the prompt column whenever a row has it.
        if all(name in names for name in form):
            return form
    return ()


@functools.lru_cache(maxsize=256)
def content_columns(read: Form) -> Form:
    """Those of the columns that hold text or a chat."""
    return tuple(name for name in read if name not in TOKEN_COLUMNS and name not in PARSERS)


def shares_a_start(row: DataRow) -> bool:
    """Whether 'chosen' and 'rejected' begin with the same character, or the same message."""
    return bool(row["chosen"]) and bool(row["chosen"][:1] == row["rejected"][:1])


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
