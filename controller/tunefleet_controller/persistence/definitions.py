"""The definitions of all sweeps and runs. The scheduler does not need them, so they are kept apart from its records."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.protocol.views import RunHistory
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.store.definitions import RunDefinition, SweepDefinition


@dataclass
class Definitions:
    sweeps: dict[str, SweepDefinition] = field(default_factory=dict)
    runs: dict[RunKey, RunDefinition] = field(default_factory=dict)
    histories: dict[RunKey, RunHistory] = field(default_factory=dict)
    """The histories that new runs start with. They are committed with the runs, and `update` does not keep them."""
    receipts: dict[str, str] = field(default_factory=dict)
    """The outcome of the request behind this change, by idempotency key. `update` does not keep receipts either."""

    def resolved(self, run: RunKey) -> RunConfig:
        return self.sweeps[run.sweep].resolved(self.runs[run].config)

    def uploads(self, sweeps: Collection[str]) -> set[str]:
        """The hashes of the uploads that these sweeps name, in runs or in options that a search may yet draw."""
        texts = {self.sweeps[sweep].model_dump_json() for sweep in sweeps}
        texts |= {run.config.model_dump_json() for key, run in self.runs.items() if key.sweep in sweeps}
        return {sha256 for text in texts for sha256 in re.findall(r'"(?:upload|code)":"([0-9a-f]{64})"', text)}

    def update(self, added: "Definitions") -> None:
        self.sweeps |= added.sweeps
        self.runs |= added.runs
