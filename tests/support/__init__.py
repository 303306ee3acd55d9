"""What the tests share: a tiny model, fleets, and plain TRL to compare with."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The repository."""
ALL_CASES = bool(os.environ.get("ALL_CASES"))
"""Set by `make test-all`. Without it, the slowest matrices leave out the cases that others nearly repeat."""
