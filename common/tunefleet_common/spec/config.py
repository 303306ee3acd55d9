"""One run's configuration: a spec with every choice made."""

import hashlib
import json
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PositiveInt,
    RootModel,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    Tag,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from tunefleet_common.limits import MAX_MIXTURE_ENTRIES, MAX_REPEAT
from tunefleet_common.spec import mixtures, space
from tunefleet_common.spec.trainers import TrainerInfo, TrainerName, info_of

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

MAX_DEVICES_PER_RUN = 64
"""A run's devices are on one host, and few hosts have more than 16 GPUs."""
MAX_THREADS = 1024

REMOVED = "<removed>"
"""What an export writes in a secret's place."""

_FOR_A_DIGEST = "for a digest"

NAMED_MODELS = ("model", "reference", "teacher")
"""The keys of a run that each hold one model. Reward models stand in a list."""

Start = Literal["fresh", "weights", "state"]
"""What a clone takes over from its parent."""
BuiltinMetric = Literal["bleu", "chrf", "rouge_l", "exact_match"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(min_length=1)]

# Arguments that cannot change what the untrained model scores, so runs that differ only in them share step 0.
OPTIMIZATION_ARGS = {
    "adam_beta1", "adam_beta2", "adam_epsilon", "gradient_accumulation_steps", "learning_rate", "logging_steps",
    "lr_scheduler_kwargs", "lr_scheduler_type", "max_grad_norm", "max_steps", "num_train_epochs", "optim",
    "optim_args", "per_device_train_batch_size", "warmup_steps", "weight_decay",
}  # fmt: skip


def python_mismatch(version: str) -> str | None:
    if version == PYTHON:
        return None
    return (
        f"a function was pickled by Python {version}, and the workers run Python {PYTHON}. Submit from Python "
        f"{PYTHON}, or put the function in a file and name it as file.py:name."
    )


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON values and models. A field that a later release adds does not change the hash."""

    def dumped(model: BaseModel) -> Any:
        return model.model_dump(mode="json", exclude_defaults=True, context=_FOR_A_DIGEST)

    text = json.dumps(parts, sort_keys=True, default=dumped)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Function(Strict):
    """A user's function. `call` is `file.py:name`, `package.module:name`, or just the name of a pickled one."""

    call: Name
    code: Sha256 | None = None
    """The upload that holds the function's Bundle. None if the workers import the function from a package."""
    python: str | None = None
    """The Python version that pickled the function. No other version can load the pickle."""
    source: str | None = None
    """A digest of what a pickled function does, or of the source that a package's function had when it was submitted.

    A hash of the pickle's bytes would not do, because those bytes also change with line numbers.
    """
    kwargs: dict[str, Any] = {}
    """Keyword arguments that the function gets at each call."""
    bound: dict[str, Any] = {}
    """The arguments that a pickled `functools.partial` holds, for labels. `source` covers them, so no digest does."""

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        values = serialize(self)
        if info.context == _FOR_A_DIGEST:
            values.pop("bound", None)
        return values

    def flat_parameters(self, key: str) -> dict[str, Any]:
        """The function's parameters, under the dotted keys that set them. `key` is where the function stands."""
        return {f"{key}.kwargs.{name}": value for name, value in (self.bound | self.kwargs).items()}

    @property
    def module(self) -> str | None:
        """The module that the workers import the function from. None for an uploaded function."""
        return None if self.code else self.call.rpartition(":")[0]


class Bundle(Strict):
    """Users' code on its way to the workers: modules by their relative paths, and perhaps a pickle in Base64."""

    files: dict[str, str]
    entry: str | None = None
    pickle: str | None = None


class ModelSpec(Strict):
    name: Name | None = None
    factory: Function | None = None
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    quantization: Literal["nf4", "fp4", "int8"] | None = None
    adapter: Name | None = None
    adapter_revision: str | None = None
    kwargs: dict[str, Any] = {}
    tokenizer: Name | None = None
    tokenizer_kwargs: dict[str, Any] = {}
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
    builtin: list[BuiltinMetric] = []
    generation: dict[str, Any] = {}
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


class Upload(Strict):
    """Rows that a client read and sent, as JSON Lines. `name` says where they came from."""

    upload: Sha256
    name: str


class HubData(Strict):
    hub: Name
    config: str | None = None
    split: str = "train"
    revision: str | None = None

    @property
    def name(self) -> str:
        return ":".join(filter(None, [self.hub, self.config, self.split]))


def _source_kind(value: Any) -> str | None:
    if isinstance(value, Upload) or (isinstance(value, dict) and "upload" in value):
        return "<upload>"
    if isinstance(value, HubData | dict):
        return None if space.is_by_position(value) else "<hub>"
    if isinstance(value, Mixture) or (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        return "<mixture>"
    return "<share>" if isinstance(value, int | float) else None


_SOURCES = Discriminator(
    _source_kind,
    custom_error_type="source",
    custom_error_message="Input should be a file, a list of files or {hub: NAME}",
)
_Source = Annotated[Upload, Tag("<upload>")] | Annotated[HubData, Tag("<hub>")]


class MixtureEntry(Strict):
    """One source of a mixture. Where `format`, `columns` or `chat` is None, the one under `data` holds."""

    file: Annotated[_Source, _SOURCES]
    repeat: Annotated[float, Field(ge=0, le=MAX_REPEAT)] = 1.0
    limit: PositiveInt | None = None
    format: Function | None = None
    columns: dict[str, str] | None = None
    chat: bool | None = None


class Mixture(RootModel[list[MixtureEntry]]):
    model_config = ConfigDict(frozen=True)

    @field_validator("root")
    @classmethod
    def _usable(cls, entries: list[MixtureEntry]) -> list[MixtureEntry]:
        if len(entries) > MAX_MIXTURE_ENTRIES:
            raise ValueError(mixtures.TOO_MANY_ENTRIES)
        if not any(entry.repeat for entry in entries):
            raise ValueError("a mixture needs an entry whose repeat is above 0")
        return entries

    @property
    def name(self) -> str:
        return " + ".join(entry.file.name for entry in self.root)

    def flat(self, key: str) -> dict[str, Any]:
        """Each entry's settings, under the dotted keys that set them."""
        flat: dict[str, Any] = {}
        for position, entry in enumerate(self.root):
            settings = entry.model_dump(exclude={"file", "format"}, exclude_none=True)
            flat |= space.flatten(settings, f"{key}.{position}.")
        return flat


_Rows = _Source | Annotated[Mixture, Tag("<mixture>")]
_Share = Annotated[float, Field(gt=0, lt=1), Tag("<share>")]


class DataSpec(Strict):
    train: Annotated[_Rows, _SOURCES] | None
    """None only with `trainer: none`."""
    eval: Annotated[_Rows | _Share, _SOURCES] | None = None
    format: Function | None = None
    columns: dict[str, str] = {}
    chat: bool = False
    limit: PositiveInt | None = None
    eval_limit: PositiveInt | None = None

    @property
    def sources(self) -> dict[str, Upload | HubData | Mixture]:
        """By "train" and "eval". An eval share is no source."""
        given = {"train": self.train, "eval": self.eval}
        return {split: each for split, each in given.items() if isinstance(each, Upload | HubData | Mixture)}

    def entries_of(self, source: Upload | HubData | Mixture) -> list[MixtureEntry]:
        """The source's entries, with the settings that they leave to `data` filled in. A single source is one entry."""
        entries = source.root if isinstance(source, Mixture) else [MixtureEntry(file=source)]
        shared = {"format": self.format, "columns": self.columns, "chat": self.chat}
        return [
            entry.model_copy(update={key: value for key, value in shared.items() if getattr(entry, key) is None})
            for entry in entries
        ]

    @property
    def uploads(self) -> dict[str, list[Upload]]:
        """The sources that a client has sent, by "train" and "eval"."""
        return {
            split: [entry.file for entry in self.entries_of(source) if isinstance(entry.file, Upload)]
            for split, source in self.sources.items()
        }

    @property
    def is_shaped_by_client(self) -> bool:
        """Whether the client has seen all the rows as the trainer gets them. It reads no Hub data and runs no code."""
        entries = [entry for source in self.sources.values() for entry in self.entries_of(source)]
        return all(isinstance(entry.file, Upload) and entry.format is None for entry in entries)

    @property
    def formats(self) -> dict[str, Function]:
        """Each `format`, by its dotted key."""
        formats = {"data.format": self.format}
        for split, source in self.sources.items():
            if isinstance(source, Mixture):
                formats |= {f"data.{split}.{position}.format": each.format for position, each in enumerate(source.root)}
        return {key: function for key, function in formats.items() if function}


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


class RecordedPins(Strict):
    """The worker's `Pins`, as a model's `tunefleet.json` has them. None where an earlier release recorded none."""

    dtype: str
    bf16: bool | None = None
    threads: Annotated[int, Field(gt=0, le=MAX_THREADS)] | None = None
    swaps_layers: bool | None = None
    kernels: dict[str, str | None] = {}
    adds_dropped_tokens: bool = False
    repairs_chats: bool = False


class Original(Strict):
    """The run that a bundle's spec trains again."""

    step: PositiveInt
    weights: str
    """The checksum of its weights at `step`."""
    data: dict[str, list[Sha256]]
    """The hashes of its uploaded rows, by "train" and "eval"."""
    pins: RecordedPins
    environment: dict[str, str] = {}
    """The versions of its worker's libraries, and the kind of device."""


class RunConfig(Strict):
    trainer: TrainerName
    model: ModelSpec
    data: DataSpec
    lora: dict[str, Any] | None = None
    args: dict[str, Any] = {}
    reference: ModelSpec | None = None
    teacher: ModelSpec | None = None
    rewards: list[_Reward] = []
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


def params_of(configs: list[RunConfig]) -> list[space.Tree]:
    """For each run, the values that set it apart. Baselines are set apart only from each other."""
    others = iter(_differing([config for config in configs if not config.baseline]))
    baselines = iter(
        _differing([config.model_copy(update={"baseline": None}) for config in configs if config.baseline])
    )
    return [
        {"baseline": config.baseline.label} | next(baselines) if config.baseline else next(others) for config in configs
    ]


def _differing(configs: list[RunConfig]) -> list[space.Tree]:
    """A revision is left out where the model's name differs too."""
    if not configs:
        return []
    names = {f"{key}.revision": key for key in NAMED_MODELS}
    names |= {"model.adapter_revision": "model.adapter", "model.tokenizer_kwargs.revision": "model.tokenizer"}
    differing = space.differences([config.flat() | {"devices_per_run": config.devices_per_run} for config in configs])
    # Where only some of the runs have an entry of a mixture, a `repeat` that is always 1 says nothing.
    telling = {key for params in differing for key in params if not _is_repeat(key) or params[key] != 1}
    return [
        {key: params[key] for key in params if key in telling and names.get(key) not in params} for params in differing
    ]


def _is_repeat(key: str) -> bool:
    return re.fullmatch(r"data\.(train|eval)\.\d+\.repeat", key) is not None
