"""The files and log lines through which `tunefleet selftest` talks to its parts in the worker's package."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

FAULT_STEP = 5
"""The step after which a run provokes its fault."""
TIMING_TURNS = 3
"""How often the fleet and plain TRL are timed, in turn."""


class PlainOutcome(BaseModel):
    """The result of training a case with plain TRL. As in the fleet's history, a non-finite value is None."""

    history: list[dict[str, Any]] = []
    final_evaluation: dict[str, Any] | None = None
    skipped: str | None = None
    """Why the device cannot train the case."""
    error: str | None = None


class PlainTimes(BaseModel):
    step_starts: list[float]
    switches: list[float]
    """Seconds from one trainer's last step to the first step of a trainer that resumes from a checkpoint."""


@dataclass(frozen=True)
class PlainFolder:
    """The files of plain TRL's runs on one device. The client writes the specs, and the worker package the rest."""

    root: Path

    @property
    def for_groups(self) -> "PlainFolder":
        """Holds the cases that are trained on several devices. Their specs name this folder's model and rows."""
        return PlainFolder(self.root / "groups")

    @property
    def tiny_teacher(self) -> Path:
        return self.tiny_model.with_name("teacher")

    @property
    def tiny_model(self) -> Path:
        return self.root / "tiny"

    @property
    def device_description(self) -> Path:
        """Exists once torch has computed on the device, and the tiny model and the rows are written."""
        return self.root / "device.txt"

    def timing_spec(self, turn: int) -> Path:
        """Writing this file starts that turn of the timing."""
        return self.root / f"timing-spec-{turn}.json"

    def times(self, turn: int) -> Path:
        return self.root / f"times-{turn}.json"

    def rows(self, trainer: str, split: str) -> Path:
        return self.root / f"{trainer}-{split}.jsonl"

    def cases(self) -> list[str]:
        return sorted(path.name for path in self.root.glob("cases/*"))

    def spec(self, case: str) -> Path:
        return self.root / "cases" / case / "spec.json"

    def outcome(self, case: str) -> Path:
        return self.root / "cases" / case / "outcome.json"

    def trained_model(self, case: str) -> Path:
        return self.root / "cases" / case / "model"


def print_note(**values: Any) -> None:
    """Prints values from within a run on the fleet, for `read_notes` to find in the run's log."""
    print(f"\nselftest note: {json.dumps(values)}", flush=True)


def read_notes(log: str) -> list[dict[str, Any]]:
    return [json.loads(text) for text in re.findall(r"^selftest note: (.*)$", log, re.MULTILINE)]
