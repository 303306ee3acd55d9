"""What sweeps and runs are made from. The scheduler does not need it, so it is kept beside its records."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from tunefleet_common.config import RunConfig, TrainerName
from tunefleet_common.lookup import Answer
from tunefleet_common.messages import Row, RunKey
from tunefleet_common.policies import Search


class SweepDefinition(BaseModel):
    trainer: TrainerName
    template: dict[str, Any]
    search: Search
    pins: dict[str, Answer] = {}
    """The revision of each Hub name, from when the sweep first named it."""


class RunDefinition(BaseModel):
    config: RunConfig
    values: dict[str, Any]
    """The run as its spec has it, by content. It says whether a later spec still lists the run."""


class StoredDefinitions(BaseModel):
    """A sweep's, as the store holds them."""

    sweep: SweepDefinition
    runs: dict[int, RunDefinition]


@dataclass
class Definitions:
    sweeps: dict[str, SweepDefinition] = field(default_factory=dict)
    runs: dict[RunKey, RunDefinition] = field(default_factory=dict)
    histories: dict[RunKey, list[Row]] = field(default_factory=dict)
    """The rows that new runs inherit. They are stored with the runs, and not kept here."""

    def uploads(self, sweeps: Collection[str]) -> set[str]:
        """The hashes that these sweeps name, in runs or in options that a search may yet draw."""
        texts = {self.sweeps[sweep].model_dump_json() for sweep in sweeps}
        texts |= {run.config.model_dump_json() for key, run in self.runs.items() if key.sweep in sweeps}
        return {sha256 for text in texts for sha256 in re.findall(r'"(?:upload|code)":"([0-9a-f]{64})"', text)}

    def update(self, added: "Definitions") -> None:
        self.sweeps |= added.sweeps
        self.runs |= added.runs
