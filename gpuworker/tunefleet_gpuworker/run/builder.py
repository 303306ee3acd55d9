"""Builds a run's TRL trainer from its configuration."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, set_seed

from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.spec.config import Function, ModelSpec, RewardModel, RunConfig, digest
from tunefleet_common.spec.content_pins import FolderPins, folder_has_changed, is_content_pin
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_common.store import Store, layout
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.inputs.data import Data, load_data
from tunefleet_gpuworker.inputs.function_signatures import with_columns_for
from tunefleet_gpuworker.inputs.user_code import UserCode, is_edited
from tunefleet_gpuworker.models import export, lora_names
from tunefleet_gpuworker.models.loading import HARMLESS_INITS, Recipe, adapter_writes_into_base, with_adapter
from tunefleet_gpuworker.models.shared_models import Models
from tunefleet_gpuworker.process import hub_kernels, patch_watch, progress_signal, ranks
from tunefleet_gpuworker.process.process_state import ProcessState
from tunefleet_gpuworker.run import setup_checks
from tunefleet_gpuworker.run.build_cache import BuildCache, CachedBuild
from tunefleet_gpuworker.run.generation_metrics import GenerationMetrics
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.trained_weights import TrainedWeights
from tunefleet_gpuworker.state.training_state import ConfigKeys, TrainingState
from tunefleet_gpuworker.state.weight_watch import WeightWatch
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer
from tunefleet_gpuworker.trainers.registry import ADAPTERS
from tunefleet_gpuworker.trainers.user_callbacks import UserCallbacks

_SET_BY_THE_SPEC = {"model", "ref_model", "args", "train_dataset", "eval_dataset", "peft_config", "reward_funcs"}


class Builder:
    def __init__(self, store: Store, cache_dir: Path, host: HostFolder | None = None) -> None:
        self._store, self._cache_dir = store, cache_dir
        self.code = UserCode(store, cache_dir)
        self.models = Models(self.code, host)
        self._cache, self._folder_pins = BuildCache(), FolderPins(cache_dir, progress_signal.beat)
        self._untouched = ProcessState.capture()

    def build(
        self,
        config: RunConfig,
        saved: TrainingState | None,
        weights_from: TrainingState | None = None,
        run: RunKey | None = None,
    ) -> Training:
        """Builds the run at the state `saved`, or at its start. A clone may start with the weights of `weights_from`.

        A run is always built with its starting weights and restored afterwards, because a trainer may take its
        reference model from the weights that it is built with.
        """
        setup_checks.require_optimizer(config)
        source = saved or weights_from
        pins = source.pins if source else Pins.of(config)
        if saved:
            _drop_what_a_clone_changes(saved, config)
        trainer, generation_metrics = self.trainer(config, pins, saved, run)
        self.models.unshare(trainer.model, source.weights if source else ())
        if ranks.count() > 1:
            trainer.leave_out_of_broadcast(self.models.storages([config.model.key]))
        trainer.trained_weights = TrainedWeights(trainer, has_users_code=config.trainer_kwargs is not None)
        if not isinstance(trainer.model, PeftModel):  # A clone with other functions must still get these weights.
            trainer.trained_weights.adopt(trainer.inputs.rewritten_weights)
        if weights_from:
            trainer.trained_weights.load(weights_from.weights)
        return Training(trainer, saved, pins, generation_metrics, _config_keys(config), _only_updates_write(config))

    def trainer(
        self, config: RunConfig, pins: Pins, saved: TrainingState | None = None, run: RunKey | None = None
    ) -> tuple[FleetTrainer, GenerationMetrics | None]:
        self._reset_process(config, pins)
        config, adapter = self._localized(config), ADAPTERS[config.trainer]
        args = _checked("args", adapter.config_class, self._arguments(config, pins, run))
        data = load_data(config, self._store, self._cache_dir, self.code)
        arguments: dict[str, Any] = {"args": args, "peft_config": _lora(config)}
        # Restored weights need no starting values.
        restored = saved.weights.keys() if saved and not adapter.reads_model_while_built(config) else set()
        model, tokenizer = self._model(config, pins, args.seed, restored)
        adapter.set_up_tokenizer(tokenizer)
        arguments |= {"model": model, "processing_class": tokenizer}
        progress_signal.beat()
        if (reference := self._reference(config, pins, model)) is not None:
            arguments["ref_model"] = reference
        if config.is_sharded:
            setup_checks.require_uncast_packing(filter(None, [model, reference]), args.mixed_precision)
            if args.use_cpu:  # There is no GPU to offload from, and pinning memory would fail.
                args.fsdp_plugin_args.pop("cpu_offload", None)
        if config.rewards:
            data, reward_arguments = self._rewards(config, data, pins)
            arguments |= reward_arguments
        if not args.torch_compile:
            for each in filter(None, [model, reference]):
                each.get_input_embeddings().register_forward_pre_hook(progress_signal.beat)
        rewritten_weights = []
        if config.trainer_kwargs:
            set_seed(args.seed)
            watch = WeightWatch(model)
            arguments |= _from_user(self.code.load(config.trainer_kwargs)(model, tokenizer), adapter.trl_class)
            rewritten_weights = watch.rewritten()
        callbacks = UserCallbacks(list(arguments.pop("callbacks", None) or []), saved.loop.callbacks if saved else None)
        warnings = [
            *setup_checks.before_training(config, data, model, tokenizer),
            *setup_checks.on_lost(callbacks.lost_patches()),
            *(_on_edit(function) for function in config.functions if is_edited(function)),
        ]
        run_key = digest(config, asdict(replace(pins, kernels={})), str(args.device))
        may_cache = not config.may_change_anything
        cached = self._cache.entry_for(run.sweep, config, pins) if run and may_cache else CachedBuild()
        inputs = FleetInputs(data, callbacks, warnings, run_key, cached.tokenized_rows, rewritten_weights)
        with self._reusing_peft_model(cached, config, restored), lora_names.explaining_no_target(config, model):
            trainer = adapter(inputs, **arguments)
        trainer.warnings += lora_names.unmatched_names(config, trainer.model)
        generation_metrics = (
            GenerationMetrics(config, self.code.load(config.metrics.function), data.eval) if config.metrics else None
        )
        return trainer, generation_metrics

    def _reset_process(self, config: RunConfig, pins: Pins) -> None:
        """Undoes what earlier runs left in process-wide settings, and applies this run's pins."""
        if problem := compat.problem():
            raise FleetError(problem)
        self._untouched.install()
        os.environ.update(ranks.environment())
        if config.runs_foreign_code:
            patch_watch.start()
        hub_kernels.switch(pins.swaps_layers)
        torch.set_num_threads(pins.threads)

    def require_pinned_files(self, config: RunConfig) -> None:
        """Raises if a model's folder has changed. Models map their files, so a change reaches even a built run."""
        for model in config.models:
            for folder in self._folder_pins.changed(model):
                raise InputError(f"The run cannot go on: {folder_has_changed(folder)}")

    def _reusing_peft_model(
        self, cached: CachedBuild, config: RunConfig, restored: Collection[str]
    ) -> AbstractContextManager[None]:
        if restored and config.lora is not None and not (_writes_into_base(config) or config.is_sharded):
            return cached.reusing_peft_model(config, restored, self.models.storages([config.model.key]))
        return nullcontext()

    def keep_only(self, models: Collection[str]) -> bool:
        """Drops the shared models and cached builds that are not for `models`. Returns whether a model was dropped."""
        self._cache.keep_only(models)
        return self.models.keep_only(models)

    def keep_only_views_of(self, config: RunConfig, pins: Pins) -> bool:
        """Drops every shared model that this run does not use. Returns whether any was dropped."""
        config = self._localized(config)
        own = [self._own_recipe(config, pins)] if _shares_its_base(config) else []
        reference = self._reference_recipe(config, pins)
        rewards = [
            self._reward_recipe(config, each.model, pins) for each in config.rewards if isinstance(each, RewardModel)
        ]
        if freed := self.models.keep_only_views([*own, *filter(None, [reference]), *rewards]):
            self._cache.forget_models()
        return freed

    def _arguments(self, config: RunConfig, pins: Pins, run: RunKey | None) -> dict[str, Any]:
        defaults = {"disable_tqdm": True} | ADAPTERS[config.trainer].default_args(config)
        arguments = defaults | config.model_dump()["args"]  # A copy, since TRL changes nested values.
        if arguments.get("bf16") is None and not pins.bf16:
            arguments["bf16"] = False
        output_dir = str(self._store.workspace / layout.output(run) if run else self._cache_dir / "output")
        return arguments | {"output_dir": output_dir, "report_to": "none", "use_cpu": not torch.cuda.is_available()}

    def _recipe(self, config: RunConfig, spec: ModelSpec, pins: Pins) -> Recipe:
        trust = bool(config.args.get("trust_remote_code"))
        return Recipe(
            spec,
            spec.dtype or pins.dtype,
            trust_remote_code=trust,
            swaps_layers=pins.swaps_layers,
            adds_dropped_tokens=pins.adds_dropped_tokens,
            mixed_precision=_mixed_precision(config, pins) if config.is_sharded else None,
            is_sharded=config.is_sharded,
        )

    def _reward_recipe(self, config: RunConfig, spec: ModelSpec, pins: Pins) -> Recipe:
        return replace(self._recipe(config, spec, pins), dtype=spec.dtype or "auto", scorer=True, is_sharded=False)

    def _own_recipe(self, config: RunConfig, pins: Pins) -> Recipe:
        """The recipe of the trained model. A starting adapter is merged if the run has a `lora`, and else trains on."""
        return replace(self._recipe(config, config.model, pins), merged=config.lora is not None)

    def _model(
        self, config: RunConfig, pins: Pins, seed: int, restored: Collection[str]
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        recipe = self._own_recipe(config, pins)
        if _shares_its_base(config):
            model, tokenizer = self.models.view(recipe)
        elif config.lora is None and not (config.may_change_anything or config.model.adapter):
            model, tokenizer = self.models.in_full(recipe, seed, restored)
        else:
            model, tokenizer = self.models.private(recipe, seed)
        if config.model.adapter and not recipe.merges:
            model = with_adapter(model, config.model, trainable=True)
        if config.lora is None and not isinstance(model, PeftModel) and getattr(model, "is_quantized", False):
            raise InputError(f"{config.model.label} is quantized, so its weights cannot be trained. Add lora.")
        return model, tokenizer

    def _reference_recipe(self, config: RunConfig, pins: Pins) -> Recipe | None:
        """None if TRL needs no reference model: it can turn an adapter off, or reads the weights before training."""
        if config.reference:
            return self._recipe(config, config.reference, pins)
        is_full_fine_tune = config.lora is None and not config.model.adapter
        if is_full_fine_tune and ADAPTERS[config.trainer].needs_reference(config):
            return self._own_recipe(config, pins)
        return None

    def _reference(self, config: RunConfig, pins: Pins, model: PreTrainedModel) -> PreTrainedModel | None:
        recipe = self._reference_recipe(config, pins)
        if recipe is None or (isinstance(model, PeftModel) and not config.reference):  # A factory may give an adapter.
            return None
        return self.models.view(recipe)[0]

    def _rewards(self, config: RunConfig, data: Data, pins: Pins) -> tuple[Data, dict[str, Any]]:
        rewards, tokenizers = [], []
        for reward in config.rewards:
            if isinstance(reward, Function):
                function, tokenizer = self.code.load(reward), None
                data = with_columns_for(function, reward.call, data)
            else:
                function, tokenizer = self.models.view(self._reward_recipe(config, reward.model, pins))
            rewards.append(function)
            tokenizers.append(tokenizer)
        return data, {"reward_funcs": rewards, "reward_processing_classes": tokenizers}

    def write_model(self, training: Training, config: RunConfig, sweep: str, location: str) -> None:
        """Exports the model to the store. An adapter whose base cannot be loaded by name gets a copy of that base.

        Call this on every rank.
        """
        recipe = self._own_recipe(self._localized(config), training.pins)
        is_nameless = recipe.merges or config.model.factory or str(config.model.name).startswith(layout.STORED)
        training.trainer.trained_weights.update()
        with ranks.entered_by_leader(partial(self._store.writing, location)) as folder:
            export.write_model(training.trainer, config, training.pins, folder)
            if not ranks.is_leader():
                return
            training.trainer.warnings += export.warnings(training.trainer, folder)
            if is_nameless and isinstance(training.trainer.model, PeftModel):
                base = self._store.workspace / layout.base_model(
                    sweep, digest(config.model, recipe.dtype, recipe.merges)
                )
                export.write_base(lambda: self.models.view(recipe), base)
                export.include_base(base, folder, self._store.url_of(location))

    def _localized(self, config: RunConfig) -> RunConfig:
        """The config with this host's local folders in place of the models that are in the store."""

        def local(model: ModelSpec | None) -> ModelSpec | None:
            # Adapter first: its folder holds its base.
            names = {key: getattr(model, key, None) or "" for key in ("adapter", "name")}
            folders = {
                key: str(self._store.local_folder(name.removeprefix(layout.STORED)))
                for key, name in names.items()
                if name.startswith(layout.STORED)
            }
            return model and model.model_copy(update=folders)

        return config.model_copy(update={"model": local(config.model), "reference": local(config.reference)})


def _mixed_precision(config: RunConfig, pins: Pins) -> str | None:
    if config.args.get("fp16"):
        return "float16"
    bf16 = config.args.get("bf16")
    return "bfloat16" if bf16 or (bf16 is None and pins.bf16) else None


def _config_keys(config: RunConfig) -> ConfigKeys:
    return ConfigKeys(config.optimization_key, config.start_key, callbacks=digest(config.trainer_kwargs))


def _drop_what_a_clone_changes(saved: TrainingState, config: RunConfig) -> None:
    own, parents, loop = _config_keys(config), saved.config_keys, saved.loop
    loop.optimizer.is_changed = own.optimization != parents.optimization or own.callbacks != parents.callbacks
    if own.callbacks != parents.callbacks:  # The clone's own functions decide what is trained.
        loop.callbacks, loop.optimizer.trainable, loop.optimizer.frozen = None, None, []
    if own.start != parents.start:
        for name in ADAPTERS[config.trainer].attributes_tied_to_start:
            loop.attributes.pop(name, None)


def _on_edit(function: Function) -> str:
    return (
        f"The module {function.module} has changed since the sweep was submitted, so its runs may have trained with "
        "different code. Submit the spec with --replace to train all of them with the new code."
    )


def _only_updates_write(config: RunConfig) -> bool:
    """Whether only `optimizer.step` changes weights. Users' code and some optimizers write at other times."""
    is_unusual = optimizer_of(config.args).writes_outside_step
    return not (config.trainer_kwargs or config.model.factory or config.trusts_remote_code or is_unusual)


def _shares_its_base(config: RunConfig) -> bool:
    return (config.lora is not None or bool(config.model.adapter)) and not _writes_into_base(config)


def _writes_into_base(config: RunConfig) -> bool:
    """Whether building the trainer may change base weights in place. `Models.unshare` copies what training changes."""
    if config.may_change_anything:
        return True
    if config.lora is None:
        return adapter_writes_into_base(config.model)
    return config.lora.get("init_lora_weights", True) not in HARMLESS_INITS or bool(config.lora.get("kasa_config"))


def _checked(block: str, make: Callable[..., Any], values: dict[str, Any]) -> Any:
    try:
        return make(**values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{block}: {error}") from error


def _lora(config: RunConfig) -> LoraConfig | None:
    if config.lora is None:
        return None
    # `task_type` and `revision` let `AutoPeftModelForCausalLM` load the exported adapter onto the right base.
    revision = None if is_content_pin(config.model.revision) else config.model.revision
    values = {"task_type": "CAUSAL_LM", "revision": revision} | config.model_dump()["lora"]
    if values["task_type"] is not None:  # Whatever the spec says, the trainer trains a causal language model.
        values["task_type"] = "CAUSAL_LM"
    return _checked("lora", LoraConfig, values)


def _from_user(arguments: object, trl_class: type[Trainer]) -> dict[str, Any]:
    if not isinstance(arguments, Mapping):
        raise InputError(f"trainer_kwargs returned {arguments!r:.60}. Make it return a dict of arguments.")
    known = set(inspect.signature(trl_class.__init__).parameters) - _SET_BY_THE_SPEC - {"self"}
    for key in arguments.keys() - known:
        raise InputError(f"trainer_kwargs returned '{key}', but it may set only: {', '.join(sorted(known))}.")
    return dict(arguments)
