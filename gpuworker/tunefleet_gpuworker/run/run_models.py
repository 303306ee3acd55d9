"""Decides how each of a run's models is loaded, and whether the run shares it or gets a copy of its own."""

from collections.abc import Collection
from dataclasses import replace

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tunefleet_common.errors import InputError
from tunefleet_common.spec.config import ModelSpec, RewardModel, RunConfig
from tunefleet_common.store import Store, layout
from tunefleet_gpuworker.models import new_heads
from tunefleet_gpuworker.models.loading import (
    HARMLESS_INITS,
    SHARED_SEED,
    Recipe,
    adapter_writes_into_base,
    with_adapter,
)
from tunefleet_gpuworker.models.shared_models import Models
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.trainers.base import FleetTrainer
from tunefleet_gpuworker.trainers.registry import ADAPTERS
from tunefleet_gpuworker.trainers.user_class import parameters_of

_Loaded = tuple[PreTrainedModel, PreTrainedTokenizerBase]


class RunModels:
    def __init__(self, models: Models, store: Store, config: RunConfig, pins: Pins) -> None:
        self._models, self._pins = models, pins
        self.config = config.with_models(lambda model: _localized(model, store))
        """The config with this host's local folders in place of the models that are in the store."""
        self.warnings: list[str] = []

    def trained(self, seed: int, restored: Collection[str]) -> _Loaded:
        config, recipe = self.config, self.own_recipe()
        if _shares_its_base(config):
            model, tokenizer = self._models.view(recipe)
        elif config.lora is None and not (config.may_change_anything or config.model.adapter):
            model, tokenizer = self._models.in_full(recipe, seed, restored)
        else:
            model, tokenizer = self._models.private(recipe, seed)
        if config.model.adapter and not recipe.merges:
            model = with_adapter(model, config.model, trainable=True)
        if config.lora is None and not isinstance(model, PeftModel) and getattr(model, "is_quantized", False):
            raise InputError(f"{config.model.label} is quantized, so its weights cannot be trained. Add lora.")
        return model, tokenizer

    def for_answering(self) -> _Loaded:
        """The model of a run with `trainer: none`. An adapter stays a layer of its own, on the shared base."""
        spec, recipe = self.config.model, self.own_recipe()
        is_shared = _shares_its_base(self.config)
        model, tokenizer = self._models.view(recipe) if is_shared else self._models.private(recipe, SHARED_SEED)
        return with_adapter(model, spec, trainable=False) if spec.adapter else model, tokenizer

    def reference(self, trained: PreTrainedModel) -> PreTrainedModel | None:
        recipe = self._reference_recipe()
        if recipe is None or (isinstance(trained, PeftModel) and not self.config.reference):  # From a factory.
            return None
        return self._frozen(recipe)[0]

    def teacher(
        self, adapter: type[FleetTrainer], students_tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedModel | None:
        if (spec := self.config.teacher) is None:
            return None
        if "teacher_model" not in parameters_of(adapter):
            raise InputError(f"{adapter.__name__} takes no teacher_model. Remove teacher, or add that parameter.")
        model, tokenizer = self._frozen(self._teacher_recipe(spec))
        if self.config.trainer_info.takes_teacher:  # A user's class may align two vocabularies.
            self._compare_vocabularies(students_tokenizer.get_vocab(), tokenizer.get_vocab(), spec)
        return model

    def _compare_vocabularies(self, students: dict[str, int], teachers: dict[str, int], spec: ModelSpec) -> None:
        """TRL compares only their sizes."""
        if not (unlike := [token for token, number in students.items() if teachers.get(token) != number]):
            return
        problem = f"{len(unlike):,} of the student's {len(students):,} tokens differ in the teacher, {spec.label}"
        if len(unlike) > len(students) / 2:
            raise InputError(f"{problem}. Distillation needs a teacher with the same vocabulary.")
        self.warnings.append(f"{problem}, such as {min(unlike)!r}. For those, the student learns other tokens' odds.")

    def reward(self, spec: ModelSpec) -> _Loaded:
        model, tokenizer = self._frozen(self._reward_recipe(spec))
        if spec.sweep:  # TRL logs a reward under this name.
            model.config.name_or_path = spec.sweep
        elif new_heads.untrained_modules(model):
            self.warnings.append(
                f"The reward {spec.label} has no trained scoring head, so its scores are random. Name a reward model, "
                "or train one with trainer: reward."
            )
        return model, tokenizer

    def _frozen(self, recipe: Recipe) -> _Loaded:
        """A user's class could write to the model, as to a teacher that follows the student."""
        return self._models.private(recipe, SHARED_SEED) if self.config.trainer_class else self._models.view(recipe)

    def shared_recipes(self) -> list[Recipe]:
        """The recipes of all the models that the run may share."""
        config = self.config
        own = self.own_recipe() if _shares_its_base(config) else None
        teacher = self._teacher_recipe(config.teacher) if config.teacher else None
        rewards = [self._reward_recipe(each.model) for each in config.rewards if isinstance(each, RewardModel)]
        return [*filter(None, [own, self._reference_recipe(), teacher]), *rewards]

    def own_recipe(self) -> Recipe:
        """The recipe of the trained model. A starting adapter is merged if the run has a `lora`, and else trains on."""
        config = self.config
        return replace(self._recipe(config.model), merged=config.lora is not None, scorer=config.trainer_info.is_scorer)

    def _reference_recipe(self) -> Recipe | None:
        """None if TRL needs no reference model: it can turn an adapter off, or reads the weights before training."""
        config = self.config
        if config.reference:
            return self._recipe(config.reference)
        is_full_fine_tune = config.lora is None and not config.model.adapter
        if is_full_fine_tune and ADAPTERS[config.trainer].needs_reference(config):
            return self.own_recipe()
        return None

    def _teacher_recipe(self, spec: ModelSpec) -> Recipe:
        """TRL keeps a teacher in its checkpoint's dtype, and whole on each device."""
        return replace(self._recipe(spec), dtype=spec.dtype or "auto", is_sharded=False, keeps_quantized_base=True)

    def _reward_recipe(self, spec: ModelSpec) -> Recipe:
        return replace(self._teacher_recipe(spec), scorer=True, keeps_quantized_base=bool(spec.sweep))

    def _recipe(self, spec: ModelSpec) -> Recipe:
        config, pins = self.config, self._pins
        return Recipe(
            spec,
            spec.dtype or pins.dtype,
            trust_remote_code=bool(config.args.get("trust_remote_code")),
            swaps_layers=pins.swaps_layers,
            adds_dropped_tokens=pins.adds_dropped_tokens,
            mixed_precision=_mixed_precision(config, pins) if config.is_sharded else None,
            is_sharded=config.is_sharded,
        )


def _localized(model: ModelSpec, store: Store) -> ModelSpec:
    names = {key: getattr(model, key) or "" for key in ("adapter", "name")}  # Adapter first: its folder holds its base.
    folders = {
        key: str(store.local_folder(name.removeprefix(layout.STORED)))
        for key, name in names.items()
        if name.startswith(layout.STORED)
    }
    return model.model_copy(update=folders)


def _mixed_precision(config: RunConfig, pins: Pins) -> str | None:
    if config.args.get("fp16"):
        return "float16"
    bf16 = config.args.get("bf16")
    return "bfloat16" if bf16 or (bf16 is None and pins.bf16) else None


def _shares_its_base(config: RunConfig) -> bool:
    return config.is_base_frozen and not writes_into_base(config)


def writes_into_base(config: RunConfig) -> bool:
    """Whether building the trainer may change base weights in place. `Models.unshare` copies what training changes."""
    if config.may_change_anything:
        return True
    if config.lora is None:
        return bool(config.model.adapter) and adapter_writes_into_base(config.model)
    return config.lora.get("init_lora_weights", True) not in HARMLESS_INITS or bool(config.lora.get("kasa_config"))
