"""Prints messages for the user. They go to stderr, so that stdout holds only results."""

import sys


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
