"""The errors that tunefleet raises on purpose. Each message names a cause and a fix."""

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from tunefleet_common.limits import MAX_FAULTS

_SHOWN_LENGTH = 200
_MOST_LISTED = 50

KeyPath = tuple[str | int, ...]


class TunefleetError(Exception):
    """The base of every error that tunefleet raises."""


class InputError(TunefleetError):
    """A spec, file, name or setting is wrong."""


class NotFoundError(InputError):
    """No sweep, run or model goes by that name."""


class FleetError(TunefleetError):
    """The fleet cannot be started or reached."""


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a spec. `config` is the index of the entry of `configs` that has the fault."""

    path: KeyPath
    message: str
    config: int | None = None

    def __str__(self) -> str:
        return f"{dotted(self.path)}: {self.message}" if self.path else self.message


class SpecError(InputError):
    """Lists a spec's distinct faults, up to `MAX_FAULTS`."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        distinct: dict[str, Fault] = {}
        for fault in faults:
            if len(distinct) == MAX_FAULTS and str(fault) not in distinct:
                distinct[""] = Fault((), f"there are more faults than these {MAX_FAULTS}. Correct these first.")
                break
            distinct[str(fault)] = fault
        self.faults = list(distinct.values())
        super().__init__("\n".join(map(str, self.faults)))


def dotted(path: KeyPath) -> str:
    return ".".join(shortened(str(key)) for key in path)


def shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."


def excerpt(value: object) -> str:
    return shortened(repr(value))


def suggest(word: object, known: Iterable[str], noun: str = "keys", otherwise: str = "") -> str:
    """A sentence that suggests the nearest known word. With no near word, lists a few and appends `otherwise`."""
    names = tuple(sorted(known))
    # Among many names, or names made of the same few words as keys are, a loose likeness is chance.
    is_strict = noun == "keys" or len(names) > _MOST_LISTED
    if near := nearest(shortened(str(word)), names, 0.75 if is_strict else 0.6):
        return f"Did you mean '{near}'?"
    if len(names) > _MOST_LISTED:
        return f"None of the {len(names):,} {noun} is like it.{otherwise}"
    return f"The {noun} are: {', '.join(names)}.{otherwise}" if names else f"There are no {noun}."


def suggest_block(key: object, known: Iterable[str]) -> str:
    """Like `suggest`, for a top-level key of a spec, where users also misplace TRL's and PEFT's fields."""
    places = " TRL's fields go under args, such as args.learning_rate, and PEFT's under lora, such as lora.r."
    return suggest(key, known, otherwise=places)


@functools.lru_cache(maxsize=2 * MAX_FAULTS)  # Each of a grid's runs has the same misspelt key.
def nearest(word: str, names: tuple[str, ...], likeness: float) -> str | None:
    """The name that is most like `word`, if it reaches `likeness`, which lies between 0 and 1."""
    return next(iter(difflib.get_close_matches(word, names, n=1, cutoff=likeness)), None)
