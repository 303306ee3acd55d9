"""What the tests share: a tiny model, fleets, and plain TRL to compare with."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The repository."""
