"""One run's configuration: a spec with every choice made."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import Discriminator, Field, PositiveInt, Tag, ValidationInfo, field_validator, model_validator

from tunefleet_common.spec import space
from tunefleet_common.spec.data_spec import DataSpec, Mixture
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.reproduces import Original
from tunefleet_common.spec.strict import Name, Strict, digest
from tunefleet_common.spec.trainers import TrainerInfo, TrainerName, info_of

MAX_DEVICES_PER_RUN = 64
"""A run's devices are on one host, and few hosts have more than 16 GPUs."""

NAMED_MODELS = ("model", "reference", "teacher")
"""The keys of a run that each hold one model. Reward models stand in a list."""

Start = Literal["fresh", "weights", "state"]
"""What a clone takes over from its parent."""
BuiltinMetric = Literal["bleu", "chrf", "rouge_l", "exact_match"]

# Arguments that cannot change what the untrained model scores, so runs that differ only in them share step 0.
OPTIMIZATION_ARGS = {
    "adam_beta1", "adam_beta2", "adam_epsilon", "gradient_accumulation_steps", "learning_rate", "logging_steps",
    "lr_scheduler_kwargs", "lr_scheduler_type", "max_grad_norm", "max_steps", "num_train_epochs", "optim",
    "optim_args", "per_device_train_batch_size", "warmup_steps", "weight_decay",
}  # fmt: skip


class ModelSpec(Strict):
    name: Name | None = None
    factory: Function | None = None
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    quantization: Literal["nf4", "fp4", "int8"] | None = None
    adapter: Name | None = None
    adapter_revision: str | None = None
    kwargs: dict[str, Any] = Field(default={})
    tokenizer: Name | None = None
    tokenizer_kwargs: dict[str, Any] = Field(default={})
    sweep: Name | None = None
    top: PositiveInt | None = None
    """`make_plan` turns `top` into a choice of `rank`."""
    rank: PositiveInt | None = None

    @field_validator("kwargs")
    @classmethod
    def _set_once(cls, kwargs: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if (factory := info.data.get("factory")) and (twice := sorted(kwargs.keys() & factory.kwargs.keys())):
            raise ValueError(f"factory.kwargs sets '{twice[0]}' too, so keep one of the two")
        return kwargs

    @property
    def label(self) -> str:
        if self.sweep:
            place = f"model ranked {self.rank}" if (self.rank or 1) > 1 else "model"
            return f"the {place} of the sweep '{self.sweep}'"
        return self.factory.call if self.factory else str(self.name)

    @property
    def key(self) -> str:
        """Identifies the model. The key of a parent sweep's model is the same before and after that sweep ends."""
        return digest(self.sweep, self.rank or 1) if self.sweep else digest(self)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.kwargs.get("quantization_config"))

    def laid_over(self, parents: "ModelSpec") -> "ModelSpec":
        """The parent sweep's model, overridden by the fields that this spec sets beside `sweep`."""
        own = self.model_dump(exclude_defaults=True) | {"kwargs": parents.kwargs | self.kwargs}
        return parents.model_copy(update=own)


class RewardModel(Strict):
    model: ModelSpec


class Metrics(Strict):
    function: Function | None = None
    builtin: list[BuiltinMetric] = Field(default=[])
    generation: dict[str, Any] = Field(default={})
    resample: bool = True
    """Whether `function` may be called again and again once the runs have ended, for the intervals."""

    @property
    def answers_per_row(self) -> Any:
        return self.generation.get("num_return_sequences") or 1

    @model_validator(mode="after")
    def _scores_something(self) -> "Metrics":
        if self.builtin and self.answers_per_row != 1:
            raise ValueError("a built-in metric scores one answer a prompt. Remove generation.num_return_sequences")
        if not (self.function or self.builtin):
            raise ValueError(f"give a function, or builtin with some of {', '.join(get_args(BuiltinMetric))}")
        return self


def _reward_kind(value: Any) -> str:
    is_model = isinstance(value, RewardModel) or (isinstance(value, dict) and "call" not in value)
    return "<model>" if is_model else "<function>"


_Reward = Annotated[
    Annotated[Function, Tag("<function>")] | Annotated[RewardModel, Tag("<model>")], Discriminator(_reward_kind)
]


class Baseline(Strict):
    few_shot: int
    """How many solved examples each prompt gets. 0 for the model as it is."""

    @property
    def label(self) -> str:
        return f"{self.few_shot}-shot" if self.few_shot else "untuned"


class RunConfig(Strict):
    trainer: TrainerName
    model: ModelSpec
    data: DataSpec
    lora: dict[str, Any] | None = None
    args: dict[str, Any] = Field(default={})
    reference: ModelSpec | None = None
    teacher: ModelSpec | None = None
    rewards: list[_Reward] = Field(default=[])
    metrics: Metrics | None = None
    trainer_kwargs: Function | None = None
    trainer_class: Function | None = None
    """A subclass of the TRL trainer that `trainer` names. A spec may also give it as `trainer: {class: …}`."""
    config_class: Function | None = None
    """The class that takes `args`, if `trainer_class` does not show it."""
    devices_per_run: Annotated[int, Field(gt=0, le=MAX_DEVICES_PER_RUN)] = 1
    baseline: Baseline | None = None
    """Set for the runs that a spec's `baselines` makes. They are scored as the other runs are, and never trained."""
    reproduces: Original | None = Field(default=None, exclude_if=lambda original: original is None)
    """Written by `export --bundle`. The run takes the original's pins, and refuses other data.

    It is left out where it is not set, because a client of release 0.1 refuses a configuration that has the key.
    """

    @property
    def trains(self) -> bool:
        return self.trainer_info.trains and self.baseline is None

    @property
    def is_base_frozen(self) -> bool:
        """Whether the run has an adapter on its base, or has no trainer."""
        return self.lora is not None or bool(self.model.adapter) or not self.trainer_info.trains

    @property
    def is_sharded(self) -> bool:
        """Whether the run's ranks divide the model among them with FSDP2. Under DDP each rank has all of it."""
        return bool(self.args.get("fsdp"))

    @property
    def models(self) -> list[ModelSpec]:
        """Every model that the run loads, its own first."""
        rewards = [reward.model for reward in self.rewards if isinstance(reward, RewardModel)]
        return [self.model, *filter(None, [self.reference, self.teacher]), *rewards]

    @property
    def functions_by_key(self) -> dict[str, Function]:
        """Each of the run's functions and classes, by the dotted key at which it stands."""
        found = {f"{key}.factory": model.factory for key in NAMED_MODELS if (model := getattr(self, key))}
        for position, reward in enumerate(self.rewards):
            if isinstance(reward, Function):
                found[f"rewards.{position}"] = reward
            else:
                found[f"rewards.{position}.model.factory"] = reward.model.factory
        found |= self.data.formats
        found["metrics.function"] = self.metrics.function if self.metrics else None
        found |= {key: getattr(self, key) for key in ("trainer_kwargs", "trainer_class", "config_class")}
        return {key: function for key, function in found.items() if function}

    @property
    def functions(self) -> list[Function]:
        return list(self.functions_by_key.values())

    @property
    def trusts_remote_code(self) -> bool:
        options = [self.args, *(block for model in self.models for block in (model.kwargs, model.tokenizer_kwargs))]
        return any(each.get("trust_remote_code") for each in options)

    @property
    def runs_foreign_code(self) -> bool:
        """Whether the run executes code from outside the training libraries, which may patch those libraries."""
        return bool(self.functions or self.trusts_remote_code or self.args.get("use_liger_kernel"))

    @property
    def customizes_trainer(self) -> bool:
        """Whether users' code takes part in the trainer, and so gets the model and the tokenizer."""
        return bool(self.trainer_kwargs or self.trainer_class)

    @property
    def may_change_anything(self) -> bool:
        """Whether the run may alter its model or tokenizer. A chat template may add tokens."""
        return self.customizes_trainer or "chat_template_path" in self.args

    @property
    def data_key(self) -> str:
        """Equal for runs with the same rows.

        Users' code may bring a formatting function, which `datasets` knows by its name and not by its code.
        """
        text_field = self.args.get("dataset_text_field", "text")
        users_code = [self.trainer_kwargs, *filter(None, [self.trainer_class])]
        return digest(1, self.data, self.trainer, text_field, *users_code)  # The 1 is part of keys that are stored.

    @property
    def optimization_key(self) -> str:
        """Equal for runs with the same optimizer and schedule."""
        return digest({key: value for key, value in self.args.items() if key in OPTIMIZATION_ARGS - {"logging_steps"}})

    @property
    def trainer_info(self) -> TrainerInfo:
        return info_of(self.trainer)

    @property
    def start_key(self) -> str:
        """Equal for runs whose evaluation at step 0 must be the same."""
        args = {key: value for key, value in self.args.items() if key not in OPTIMIZATION_ARGS}
        if self.trainer_class:  # The class may read any argument.
            args = self.args
        elif self.trainer_info.pairs_rows_within_batches:
            args |= {key: self.args[key] for key in self.args.keys() & {"per_device_train_batch_size"}}
        # An adapter that is initialized in the default way adds exactly zero, whatever its shape.
        neutral = self.lora is not None and self.lora.get("init_lora_weights", True) is True
        lora = {} if neutral and not self.customizes_trainer else self.lora
        return digest(self.model_copy(update={"args": args, "lora": lora, "reproduces": None}))

    def with_models(self, change: Callable[[ModelSpec], ModelSpec]) -> "RunConfig":
        """A copy with `change` applied to each of `models`."""
        changed = {key: change(model) for key in NAMED_MODELS if (model := getattr(self, key))}
        rewards = [
            RewardModel(model=change(each.model)) if isinstance(each, RewardModel) else each for each in self.rewards
        ]
        return self.model_copy(update={**changed, "rewards": rewards})

    def with_parents(self, given: Callable[[ModelSpec], ModelSpec | None]) -> "RunConfig":
        """A copy in which each model that names a sweep is filled in, if `given` returns a model for it."""

        def filled(model: ModelSpec) -> ModelSpec:
            return model.laid_over(parents) if model.sweep and (parents := given(model)) else model

        return self.with_models(filled)

    def flat(self) -> dict[str, Any]:
        """The values that were set, under dotted keys, as a person would write them."""
        flat = space.flatten(
            {"lora": None} | self.model_dump(mode="json", exclude_defaults=True, exclude={"reproduces"})
        )
        for split, source in self.data.sources.items():
            flat[f"data.{split}"] = source.name
            if isinstance(source, Mixture):
                flat |= source.flat(f"data.{split}")
        if self.rewards:
            flat["rewards"] = [each.call if isinstance(each, Function) else each.model.label for each in self.rewards]
        for key, function in self.functions_by_key.items():
            if not key.startswith("rewards."):
                flat[key] = function.call
            flat |= function.flat_parameters(key)
        if self.baseline:
            del flat["baseline.few_shot"]
            flat["baseline"] = self.baseline.label
        names = {f"{key}.name": key for key in NAMED_MODELS}
        return {names.get(key, key): value for key, value in flat.items()}


RUN_KEYS = [key for key in RunConfig.model_fields if key not in ("trainer", "baseline")]
"""The keys of a spec that may differ from run to run."""
