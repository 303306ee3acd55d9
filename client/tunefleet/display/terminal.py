"""Prints messages and questions for the user. They go to stderr, so that stdout holds only results."""

import sys

from tunefleet_common.errors import InputError


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def confirm(question: str) -> None:
    """Asks before something is deleted, and raises unless the answer is yes."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was deleted. Answer y, or give --yes.")
