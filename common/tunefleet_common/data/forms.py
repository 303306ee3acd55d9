"""The table of the columns that each trainer reads, and the parsers for those that hold neither text nor a chat."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunefleet_common.data.conversations import RowError, excerpt, yes_or_no

Form = tuple[str, ...]
"""The columns that a trainer reads from one row."""

TOKEN_COLUMNS = frozenset({"input_ids", "chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids"})


@dataclass(frozen=True)
class TrainerRows:
    forms: tuple[Form, ...]
    """In TRL's order of preference."""
    needs: str
    """The start of the message for a row that has none of the forms."""
    example: str = "prompt: question"
    """A value of `data.columns` for that message."""
    extracts_prompt: bool = False
    """Whether TRL takes the shared start of 'chosen' and 'rejected' as the prompt of a row that has none."""
    unpairs: bool = False
    """Whether TRL turns 'chosen' and 'rejected' into two rows, each with a 'completion' and a 'label'."""
    mixes_forms: bool = False
    """Whether the files of a mixture may have different forms, because each is tokenized by itself."""
    honours_weights: bool = False
    """Whether the trainer leaves a turn of weight 0 out of the loss."""

    @functools.cached_property
    def columns(self) -> frozenset[str]:
        return frozenset(name for form in self.forms for name in form)

    def reads(self, column: str) -> bool:
        return column in self.columns

    @property
    def reads_only_prompts(self) -> bool:
        return self.forms == (("prompt",),)


_PAIR = ("chosen", "rejected")

TRAINER_ROWS: dict[str, TrainerRows] = {
    "sft": TrainerRows(
        forms=(("input_ids",), ("prompt", "completion"), ("messages",), ("text",)),
        needs="SFT needs 'prompt' and 'completion', or 'messages', or 'text'",
        example="prompt: question, completion: answer",
        mixes_forms=True,
        honours_weights=True,
    ),
    "dpo": TrainerRows(
        forms=(("prompt", *_PAIR), _PAIR),
        needs="DPO needs 'prompt', 'chosen' and 'rejected'",
        extracts_prompt=True,
    ),
    "kto": TrainerRows(
        forms=(("prompt", *_PAIR), _PAIR, ("prompt", "completion", "label")),
        needs="KTO needs 'prompt', 'completion' and 'label', or 'prompt', 'chosen' and 'rejected'",
        example="prompt: question, completion: answer, label: liked",
        extracts_prompt=True,
        unpairs=True,
    ),
    "reward": TrainerRows(
        forms=tuple(
            (*form, *margin)
            for form in (
                ("chosen_ids", "rejected_ids"),
                ("chosen_input_ids", "rejected_input_ids"),
                ("prompt", *_PAIR),
                _PAIR,
            )
            for margin in (("margin",), ())
        ),
        needs="A reward model needs 'chosen' and 'rejected', with or without a 'prompt'",
        example="chosen: better, rejected: worse",
    ),
    "grpo": TrainerRows(forms=(("prompt",),), needs="GRPO needs a 'prompt'"),
    "rloo": TrainerRows(forms=(("prompt",),), needs="RLOO needs a 'prompt'"),
    "distillation": TrainerRows(forms=(("prompt",),), needs="Distillation needs a 'prompt'"),
    "none": TrainerRows(
        forms=(("prompt", "completion"), ("prompt",), ("messages",)),
        needs="Evaluating needs a 'prompt' or 'messages'",
        example="prompt: question, completion: answer",
    ),
}


def _as_label(value: Any) -> bool:
    if (label := yes_or_no(value)) is None:
        raise RowError(f"'label' is {excerpt(value)}. Write true or false, 1 or 0, or yes or no.")
    return label


def _as_margin(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(margin := float(value)):
            return margin
    raise RowError(f"'margin' is {excerpt(value)}. Write a number, or 0 for no margin.")


PARSERS: dict[str, Callable[[Any], Any]] = {"label": _as_label, "margin": _as_margin}
