"""The errors that tunefleet raises on purpose. Each message names a cause and a fix."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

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
    """One thing that is wrong with a spec. `config` is the entry of `configs` under which it showed."""

    path: KeyPath
    message: str
    config: int | None = None

    def __str__(self) -> str:
        return f"{dotted(self.path)}: {self.message}" if self.path else self.message


class SpecError(InputError):
    """All that is wrong with a spec, each fault once."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list({str(fault): fault for fault in faults}.values())
        super().__init__("\n".join(map(str, self.faults)))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def suggest(word: object, known: Iterable[str], noun: str = "keys") -> str:
    """A sentence that offers the nearest known word, or else lists the known ones."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(str(word), names, n=1, cutoff=0.6 if len(names) <= 30 else 0):
        return f"Did you mean '{nearest[0]}'?"
    return f"The {noun} are: {', '.join(names)}." if names else f"There are no {noun}."
