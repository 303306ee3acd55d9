"""Everything that a run needs to resume at a step. `TrainingState.to_values` gives the names that a snapshot stores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

import torch

from tunefleet_gpuworker.process.random_state import RandomState
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.trainers.compat import Completions

Weights = Mapping[str, torch.Tensor]
StateDict = dict[str, Any]
"""What a torch object's `state_dict()` returns, or one of an optimizer's parameter groups."""
Tally = dict[str, tuple[float, float]]
"""The sum and the count of each training value, since the chunk began."""

MOMENTS_PATH = ("learned", "moments")
"""The keys that lead to the optimizer's moments in `TrainingState.to_values()`."""


class OptimizerAsBuilt(TypedDict):
    """The settings before the first step. A clone compares them with its own, to see which settings it has changed."""

    optimizer: str
    scheduler: str
    groups: list[StateDict]
    schedule: StateDict


@dataclass
class OptimizerState:
    moments: Mapping[str, StateDict]
    """By the parameter's name."""
    groups: list[StateDict]
    schedule: StateDict
    scaler: StateDict | None
    attributes: StateDict = field(default_factory=dict)
    """What the optimizer keeps outside its `state`."""
    as_built: OptimizerAsBuilt | None = None
    """None in snapshot format 1."""
    trainable: list[str] | None = None
    """The parameters that require a gradient. None if no user's code can have changed them."""
    members: list[list[str]] = field(default_factory=list)
    """The parameters in each group. Read only if `trainable` is set."""
    frozen: list[str] = field(default_factory=list)
    """Snapshot format 1 has this field in place of `trainable`."""
    is_changed: bool = False
    """Set after reading, for a clone whose optimizer or schedule may differ from its parent's."""


@dataclass
class TrainerProgress:
    """The fields of Transformers' `TrainerState` that a snapshot holds."""

    epoch: float
    global_step: int
    num_input_tokens_seen: int
    total_flos: float
    log_history: list[dict[str, Any]]
    best_metric: float | None
    best_global_step: int | None


@dataclass
class DataPosition:
    epoch: int = 0
    batches: int = 0
    """How many of the epoch's batches have been trained."""
    epoch_rng: RandomState = field(default_factory=lambda: RandomState())
    """The global generators as the epoch began. They decide the shuffle, unless the sampler has its own generator."""
    sampler: torch.Tensor | None = None
    """The sampler's generator as the epoch began."""
    fetch_rng: RandomState = field(default_factory=lambda: RandomState())
    """The generators before the last batch was fetched."""


@dataclass
class CallbackState:
    attributes: dict[str, object]
    begins: bool
    """Whether the callback must get `on_train_begin` again when its run is rebuilt."""
    patched: list[str] = field(default_factory=list)
    """The libraries' names that callbacks had patched during training."""


@dataclass
class CarriedAttribute:
    """A plain value that belongs to a user's trainer class."""

    path: list[str]
    """The names of the attributes that lead from the trainer to the value."""
    value: object
    is_changed: bool
    """Whether training has changed the value. A clone keeps its own value otherwise."""
    is_same_object: bool
    """Whether the attribute still holds the object that it held as training began, to which others may refer."""
    began_as: str = ""
    """A hash of the value as training began."""


@dataclass
class ClassState:
    attributes: list[CarriedAttribute] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """What training has changed and a snapshot cannot hold."""
    is_for_clone: bool = False
    """Set after reading, for a clone whose configuration differs from its parent's."""


@dataclass
class LoopState:
    """The part of a run's state that belongs to TRL's trainer."""

    optimizer: OptimizerState
    attributes: dict[str, Any]
    """The trainer's attributes that its adapter names in `carried_attributes`."""
    progress: TrainerProgress
    position: DataPosition
    callbacks: list[CallbackState] | None
    """None for a clone that has other callbacks than its parent."""
    completions: Completions
    rng: RandomState
    seconds_trained: float
    has_eval_workers: bool
    gradient_buckets: list[list[int]] | None = None
    """Under DDP, the layout of the buckets in which gradients are summed."""
    is_training: bool | None = None
    """The model's mode, which counts for code that runs it before a step sets the mode. None in older snapshots."""
    class_state: ClassState = field(default_factory=ClassState)


@dataclass(frozen=True)
class ConfigKeys:
    """Digests of three parts of the run's configuration. A clone compares them with its own."""

    optimization: str
    start: str
    callbacks: str


@dataclass
class TrainingState:
    weights: Weights
    """The weights may be mapped from a file, so copy them before use. All other tensors are copies already."""
    loop: LoopState
    pins: Pins
    config_keys: ConfigKeys
    tally: Tally
    last_times: dict[str, float]
    """When each action of the cadence was last due, in seconds of training."""
    overflowed_steps: list[int]
    sharded_weights: list[str] = field(default_factory=list)
    """Under FSDP, the names in `weights` that stand for this rank's slice and not for the whole weight."""
    is_replica: bool = False
    """Under DDP, set in a rank's part that leaves out the weights and moments, because they equal rank 0's."""

    def to_values(self) -> dict[str, Any]:
        """All but the weights, as plain containers. No tensor is copied."""
        loop = self.loop
        return {
            "learned": _fields_of(loop.optimizer),
            "trainer": loop.attributes,
            "progress": _fields_of(loop.progress),
            "position": _fields_of(loop.position),
            "callbacks": list(map(_fields_of, loop.callbacks or [])),
            "completions": loop.completions,
            "rng": loop.rng,
            "seconds_trained": loop.seconds_trained,
            "has_eval_workers": loop.has_eval_workers,
            "pins": asdict(self.pins),
            "identity": asdict(self.config_keys),
            "tally": self.tally,
            "last_times": self.last_times,
            "overflowed_steps": self.overflowed_steps,
            "gradient_buckets": loop.gradient_buckets,
            "is_training": loop.is_training,
            "class_attributes": list(map(_fields_of, loop.class_state.attributes)),
            "lost_attributes": loop.class_state.lost,
            "sharded_weights": self.sharded_weights,
            "is_replica": self.is_replica,
        }

    @classmethod
    def from_values(cls, weights: Weights, values: dict[str, Any]) -> "TrainingState":
        loop = LoopState(
            optimizer=OptimizerState(**values["learned"]),
            attributes=values["trainer"],
            progress=TrainerProgress(**values["progress"]),
            position=DataPosition(**values["position"]),
            callbacks=[CallbackState(**callback) for callback in values["callbacks"]],
            completions=values["completions"],
            rng=values["rng"],
            seconds_trained=values["seconds_trained"],
            has_eval_workers=values["has_eval_workers"],
            gradient_buckets=values.get("gradient_buckets"),
            is_training=values.get("is_training"),
            class_state=ClassState(
                [CarriedAttribute(**each) for each in values.get("class_attributes", [])],
                values.get("lost_attributes", []),
            ),
        )
        return cls(
            weights=weights,
            loop=loop,
            pins=Pins(**values["pins"]),
            config_keys=ConfigKeys(**values["identity"]),
            tally=values["tally"],
            last_times=values["last_times"],
            overflowed_steps=values.get("overflowed_steps", []),  # Format 1 lacks it.
            sharded_weights=values.get("sharded_weights", []),
            is_replica=values.get("is_replica", False),
        )


def _fields_of(
    record: OptimizerState | TrainerProgress | DataPosition | CallbackState | CarriedAttribute,
) -> dict[str, Any]:
    """Unlike `asdict`, this copies nothing."""
    return {each.name: getattr(record, each.name) for each in fields(record)}
