"""What an export was asked for, and what is known about its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tunefleet_common.errors import InputError, excerpt
from tunefleet_common.protocol.views import RunView, SweepView
from tunefleet_common.spec.reproduces import RecordedPins
from tunefleet_common.spec.trainers import info_of
from tunefleet_common.system.installation import require_whole_package

RECORD = "tunefleet.json"
_FORMATS = ("transformers", "ollama")


@dataclass(frozen=True)
class ExportOptions:
    merge: bool
    step: int | str | None
    format: str
    bundle: bool
    with_data: bool

    def __post_init__(self) -> None:
        if self.format not in _FORMATS:
            raise InputError(f"{excerpt(str(self.format))} is not a format. Give {' or '.join(_FORMATS)}.")
        if self.with_data and not self.bundle:
            raise InputError("--with-data adds the rows to a bundle. Give --bundle too.")
        if self.is_for_ollama:
            require_whole_package("--format ollama")

    @property
    def is_for_ollama(self) -> bool:
        return self.format == "ollama"


@dataclass(frozen=True)
class Exported:
    sweep: SweepView
    run: RunView
    step: int
    record: dict[str, Any]
    """The model's `tunefleet.json`, without secrets. It stays plain, since a worker of any release has written it."""
    checksum: str
    """Of the weights as they were trained, before any merge."""
    is_adapter: bool
    """Whether the run has trained an adapter."""
    has_base: bool
    """Whether the adapter has come with its base."""
    has_generation_config: bool
    """False for a reward model, and for an adapter of an early release."""
    is_merged: bool

    @property
    def is_scorer(self) -> bool:
        return info_of(self.record["trainer"]).is_scorer

    @property
    def is_quantized(self) -> bool:
        """Whether the spec has quantized the base."""
        model = self.record["model"]
        return bool(model.get("quantization") or model.get("kwargs", {}).get("quantization_config"))

    @property
    def environment(self) -> dict[str, str]:
        """Before release 0.2, only the run's view recorded any of this."""
        if "environment" in self.record:
            return self.record["environment"]
        return {"torch": self.run.platforms[-1].torch} if self.run.platforms else {}

    @cached_property
    def pins(self) -> RecordedPins:
        pins = self.record.get("pins") or {"dtype": self.record["model"]["dtype"]}
        return RecordedPins(**{key: pins[key] for key in pins if key in RecordedPins.model_fields})

    @property
    def is_the_originals(self) -> bool | None:
        """For a run that was submitted from a bundle, whether these are the bundle's weights."""
        original = self.record.get("reproduces")
        return None if original is None else original["weights"] == self.checksum
