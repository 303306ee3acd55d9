"""The `tunefleet` command."""

from tunefleet.cli.arguments import app, main

__all__ = ["app", "main"]
