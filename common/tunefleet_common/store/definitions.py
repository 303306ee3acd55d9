"""The stored definitions of sweeps and runs: templates, configurations, pins and parent sweeps."""

from typing import Any

from pydantic import BaseModel

from tunefleet_common.protocol.evaluations import EvaluationView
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
    """The parent is known by id, so it stays the parent if another sweep takes its name."""
    ranks: dict[int, Inherited] = {}
    """The inherited model for each rank. It is chosen once, when a run first needs it and the parent has ended."""


class SweepDefinition(BaseModel):
    trainer: TrainerName
    template: dict[str, Any]
    search: Search
    pins: dict[str, Answer] = {}
    """The revision of each Hub name, folder and module, from when the sweep first named it."""
    pins_contents: bool = False
    """False for a sweep of format 1, whose folders and modules stay unpinned."""
    parents: dict[str, Parent] = {}
    """The sweeps that this sweep starts from, by the names that they had when it first named them."""
    evaluations: list[EvaluationView] = []
    """The scores of `tunefleet evaluate`."""
    evaluated_sweep: str | None = None
    """For the temporary sweep of `tunefleet evaluate`, the id of the sweep whose runs it scores."""

    def inherited(self, model: ModelSpec) -> Inherited | None:
        return self.parents[model.sweep].ranks.get(model.rank or 1) if model.sweep else None

    def lacks(self, config: RunConfig) -> list[ModelSpec]:
        """The run's models that have yet to be inherited from a parent sweep."""
        return [model for model in config.models if model.sweep and not self.inherited(model)]

    def resolved(self, config: RunConfig) -> RunConfig:
        return config.with_parents(lambda model: inherited.model if (inherited := self.inherited(model)) else None)


class RunDefinition(BaseModel):
    config: RunConfig
    values: dict[str, Any]
    """The run's values in the spec, after `by_content`. They show whether a later spec still lists the run."""


class StoredDefinitions(BaseModel):
    """The contents of a sweep's `definitions.json` in the store."""

    sweep: SweepDefinition
    runs: dict[int, RunDefinition]
