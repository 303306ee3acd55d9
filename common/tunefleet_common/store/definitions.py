"""What sweeps and runs are made from."""

from typing import Any

from pydantic import BaseModel

from tunefleet_common.protocol.messages import Answer
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.policies import Search
from tunefleet_common.spec.trainers import TrainerName


class Inherited(BaseModel):
    """The model of a parent sweep's run, in this sweep's own copy."""

    run: int
    model: ModelSpec


class Parent(BaseModel):
    id: str
    """It stays the parent if another sweep takes its name."""
    ranks: dict[int, Inherited] = {}
    """Each is chosen once, when a run first needs it and the parent has ended."""


class SweepDefinition(BaseModel):
    trainer: TrainerName
    template: dict[str, Any]
    search: Search
    pins: dict[str, Answer] = {}
    """The revision of each Hub name, folder and module, from when the sweep first named it."""
    pins_contents: bool = False
    """False for a sweep of format 1, whose folders and modules stay unpinned."""
    parents: dict[str, Parent] = {}
    """The sweeps that it starts from, by the names that they had then."""

    def inherited(self, model: ModelSpec) -> Inherited | None:
        return self.parents[model.sweep].ranks.get(model.rank or 1) if model.sweep else None

    def lacks(self, config: RunConfig) -> list[ModelSpec]:
        """The run's models that a parent has yet to give."""
        return [model for model in config.models if model.sweep and not self.inherited(model)]

    def resolved(self, config: RunConfig) -> RunConfig:
        return config.with_parents(lambda model: inherited.model if (inherited := self.inherited(model)) else None)


class RunDefinition(BaseModel):
    config: RunConfig
    values: dict[str, Any]
    """The run as its spec has it, by content. It says whether a later spec still lists the run."""


class StoredDefinitions(BaseModel):
    """A sweep's, as the store holds them."""

    sweep: SweepDefinition
    runs: dict[int, RunDefinition]
