"""Builds a run's TRL trainer from its configuration."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import set_seed

from tunefleet_common.data.rows import Shape
from tunefleet_common.errors import FleetError, InputError, suggest
from tunefleet_common.protocol.messages import RunKey
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.content_pins import FolderPins, folder_has_changed, is_content_pin
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_common.spec.strict import digest
from tunefleet_common.store import Store, layout
from tunefleet_gpuworker.host.shared_memory import HostFolder
from tunefleet_gpuworker.inputs.data import Data, load_data
from tunefleet_gpuworker.inputs.few_shot import with_examples
from tunefleet_gpuworker.inputs.function_signatures import with_columns_for
from tunefleet_gpuworker.inputs.user_code import UserCode, is_edited
from tunefleet_gpuworker.models import export, lora_names, new_heads
from tunefleet_gpuworker.models.shared_models import Models
from tunefleet_gpuworker.process import hub_kernels, patch_watch, progress_signal, ranks
from tunefleet_gpuworker.process.process_state import ProcessState
from tunefleet_gpuworker.run import reproduction, setup_checks
from tunefleet_gpuworker.run.answering import Answering
from tunefleet_gpuworker.run.build_cache import BuildCache, CachedBuild
from tunefleet_gpuworker.run.chat_setup import ChatSetup
from tunefleet_gpuworker.run.generation_metrics import GenerationMetrics
from tunefleet_gpuworker.run.run_models import RunModels, writes_into_base
from tunefleet_gpuworker.run.scoring import Scorer
from tunefleet_gpuworker.run.text_generation import Writer
from tunefleet_gpuworker.run.training import Training
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.trained_weights import TrainedWeights
from tunefleet_gpuworker.state.training_state import ConfigKeys, TrainingState
from tunefleet_gpuworker.state.weight_watch import WeightWatch
from tunefleet_gpuworker.trainers import compat, reference_logps, user_class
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
        trainer.trained_weights = TrainedWeights(trainer, has_users_code=config.customizes_trainer)
        if not isinstance(trainer.model, PeftModel):  # A clone with other functions must still get these weights.
            trainer.trained_weights.adopt(trainer.inputs.rewritten_weights)
        if weights_from:
            trainer.trained_weights.load(weights_from.weights)
        scorer = Scorer(config, generation_metrics)
        return Training(trainer, saved, pins, scorer, _config_keys(config), _only_updates_write(config))

    def trainer(
        self, config: RunConfig, pins: Pins, saved: TrainingState | None = None, run: RunKey | None = None
    ) -> tuple[FleetTrainer, GenerationMetrics | None]:
        self._reset_process(config, pins)
        models = self._models_of(config, pins)
        config, adapter = models.config, user_class.adapter_for(config, self.code)
        args = _checked("args", adapter.config_class, self._arguments(config, pins, run))
        data = load_data(config, self._store, self._cache_dir, self.code, pins.repairs_chats)
        # Restored weights need no starting values.
        restored = saved.weights.keys() if saved and not adapter.reads_model_while_built(config) else set()
        model, tokenizer = models.trained(args.seed, restored)
        rng_after_new_head = new_heads.draw(model, args.seed)
        adapter.set_up_tokenizer(tokenizer)
        progress_signal.beat()
        arguments = {"args": args, "peft_config": _lora(config), "model": model, "processing_class": tokenizer}
        frozen = {"ref_model": models.reference(model), "teacher_model": models.teacher(adapter, tokenizer)}
        arguments |= {name: each for name, each in frozen.items() if each is not None}
        _ready_models(arguments, config)
        if config.rewards:
            data, reward_arguments = self._rewards(models, data)
            arguments |= reward_arguments
        watch = WeightWatch(model) if config.customizes_trainer else None
        if config.trainer_kwargs:
            set_seed(args.seed)
            arguments |= _from_user(self.code.load(config.trainer_kwargs)(model, tokenizer), adapter, config)
        callbacks = UserCallbacks(list(arguments.pop("callbacks", None) or []), saved.loop.callbacks if saved else None)
        warnings = [
            *data.warnings,
            *models.warnings,
            *setup_checks.before_training(config, data, model, tokenizer),
            *reproduction.on_other_environment(config),
            *setup_checks.on_lost(callbacks.lost_patches()),
            *(_on_edit(function) for function in config.functions if is_edited(function)),
        ]
        chats = ChatSetup(config, pins, data, model, tokenizer)
        may_cache = not config.may_change_anything
        cached = self._cache.entry_for(run.sweep, config, pins) if run and may_cache else CachedBuild()
        device = asdict(replace(pins, kernels={})), str(args.device)
        inputs = FleetInputs(
            data=_prompted(config, chats.data),
            callbacks=callbacks,
            warnings=warnings,
            run_key=digest(config, *device),
            reference_key=digest(reference_logps.deciding_config(config), *device),
            is_rebuild=saved is not None,
            tokenized_rows=cached.tokenized_rows,
            rewritten_weights=watch.rewritten() if watch else [],
            pins=pins,
            rng_after_new_head=rng_after_new_head,
        )
        warnings += setup_checks.on_long_examples(inputs.data, model, tokenizer)
        with (
            self._reusing_peft_model(cached, config, restored),
            lora_names.explaining_no_target(config, model),
            chats.building(),
        ):
            trainer = adapter(inputs, **arguments)
        if watch and config.trainer_class:
            inputs.rewritten_weights[:] = watch.rewritten()
        trainer.warnings += chats.warnings(trainer)
        trainer.warnings += lora_names.unmatched_names(config, trainer.model)
        trainer.warnings += new_heads.left_untrained(trainer.model)
        return trainer, self._metrics(config, inputs.data, pins.repairs_chats) if config.metrics else None

    def answering(self, config: RunConfig, pins: Pins) -> Answering:
        """Builds a run with `trainer: none`."""
        self._reset_process(config, pins)
        models = self._models_of(config, pins)
        config, data = models.config, load_data(config, self._store, self._cache_dir, self.code)
        model, tokenizer = models.for_answering()
        warnings = [
            *data.warnings,
            *setup_checks.before_training(config, data, model, tokenizer),
            *(_on_edit(function) for function in config.functions if is_edited(function)),
        ]
        data = _prompted(config, ChatSetup(config, pins, data, model, tokenizer).data)
        warnings += setup_checks.on_long_examples(data, model, tokenizer)
        writer = Writer(model, tokenizer, model.device, step=0)
        return Answering(config, writer, self._metrics(config, data, pins.repairs_chats), data, warnings)

    def generation_metrics(self, config: RunConfig) -> GenerationMetrics:
        """For scoring texts that were generated earlier. It needs the eval rows, but no model."""
        self._untouched.install()
        return self._metrics(config, load_data(config, self._store, self._cache_dir, self.code), repairs_chats=True)

    def _metrics(self, config: RunConfig, data: Data, repairs_chats: bool) -> GenerationMetrics:
        function = config.metrics and config.metrics.function
        return GenerationMetrics(config, self.code.load(function) if function else None, data, repairs_chats)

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
        if restored and config.lora is not None and not (writes_into_base(config) or config.is_sharded):
            return cached.reusing_peft_model(config, restored, self.models.storages([config.model.key]))
        return nullcontext()

    def keep_only(self, models: Collection[str]) -> bool:
        """Drops the shared models and cached builds that are not for `models`. Returns whether a model was dropped."""
        self._cache.keep_only(models)
        return self.models.keep_only(models)

    def keep_only_views_of(self, config: RunConfig, pins: Pins) -> bool:
        """Drops every shared model that this run does not use. Returns whether any was dropped."""
        if freed := self.models.keep_only_views(self._models_of(config, pins).shared_recipes()):
            self._cache.forget_models()
        return freed

    def _arguments(self, config: RunConfig, pins: Pins, run: RunKey | None) -> dict[str, Any]:
        defaults = {"disable_tqdm": True} | ADAPTERS[config.trainer].default_args(config)
        arguments = defaults | config.model_dump()["args"]  # A copy, since TRL changes nested values.
        if arguments.get("bf16") is None and not pins.bf16:
            arguments["bf16"] = False
        if config.baseline and config.baseline.few_shot:
            arguments |= ADAPTERS[config.trainer].args_for_long_prompts
        output_dir = str(self._store.workspace / layout.output(run) if run else self._cache_dir / "output")
        return arguments | {"output_dir": output_dir, "report_to": "none", "use_cpu": not torch.cuda.is_available()}

    def _models_of(self, config: RunConfig, pins: Pins) -> RunModels:
        return RunModels(self.models, self._store, config, pins)

    def _rewards(self, models: RunModels, data: Data) -> tuple[Data, dict[str, Any]]:
        rewards, tokenizers = [], []
        for reward in models.config.rewards:
            if isinstance(reward, Function):
                function, tokenizer = self.code.load(reward), None
                data = with_columns_for(function, reward.call, data)
            else:
                function, tokenizer = models.reward(reward.model)
            rewards.append(function)
            tokenizers.append(tokenizer)
        return data, {"reward_funcs": rewards, "reward_processing_classes": tokenizers}

    def write_model(self, training: Training, config: RunConfig, sweep: str, location: str) -> None:
        """Exports the model to the store. An adapter whose base cannot be loaded by name gets a copy of that base.

        Call this on every rank.
        """
        recipe = self._models_of(config, training.pins).own_recipe()
        is_nameless = recipe.merges or config.model.factory or str(config.model.name).startswith(layout.STORED)
        training.trainer.trained_weights.update()
        with ranks.entered_by_leader(partial(self._store.writing, location)) as folder:
            export.write_model(training.trainer, config, training.pins, folder)
            if not ranks.is_leader():
                return
            training.trainer.warnings += export.warnings(training.trainer, folder)
            training.trainer.warnings += reproduction.on_other_weights(config, training, folder)
            if is_nameless and isinstance(training.trainer.model, PeftModel):
                base = self._store.workspace / layout.base_model(
                    sweep, digest(config.model, recipe.dtype, recipe.merges)
                )
                export.write_base(lambda: self.models.view(recipe), base)
                export.include_base(base, folder, self._store.url_of(location))


def _prompted(config: RunConfig, data: Data) -> Data:
    examples = config.baseline.few_shot if config.baseline else 0
    return with_examples(Shape.of(config), data, examples) if examples else data


def _ready_models(arguments: Mapping[str, Any], config: RunConfig) -> None:
    """Checks that FSDP2 can take the trainer's models, and has each of their passes count as progress."""
    args, model, reference = arguments["args"], arguments["model"], arguments.get("ref_model")
    if config.is_sharded:
        setup_checks.require_uncast_packing(filter(None, [model, reference]), args.mixed_precision)
        if args.use_cpu:  # There is no GPU to offload from, and pinning memory would fail.
            args.fsdp_plugin_args.pop("cpu_offload", None)
    if not args.torch_compile:
        for each in filter(None, [model, reference, arguments.get("teacher_model")]):
            each.get_input_embeddings().register_forward_pre_hook(progress_signal.beat)


def _config_keys(config: RunConfig) -> ConfigKeys:
    sources_of_callbacks = [config.trainer_kwargs, *filter(None, [config.trainer_class])]
    return ConfigKeys(config.optimization_key, config.start_key, callbacks=digest(*sources_of_callbacks))


def _drop_what_a_clone_changes(saved: TrainingState, config: RunConfig) -> None:
    own, parents, loop = _config_keys(config), saved.config_keys, saved.loop
    loop.optimizer.is_changed = own.optimization != parents.optimization or own.callbacks != parents.callbacks
    if own.callbacks != parents.callbacks:  # The clone's own functions decide what is trained.
        loop.callbacks, loop.optimizer.trainable, loop.optimizer.frozen = None, None, []
    if own.start != parents.start:
        for name in ADAPTERS[config.trainer].attributes_tied_to_start:
            loop.attributes.pop(name, None)
        loop.class_state.attributes = [each for each in loop.class_state.attributes if each.is_changed]
        loop.class_state.is_for_clone = True


def _on_edit(function: Function) -> str:
    return (
        f"The module {function.module} has changed since the sweep was submitted, so its runs may have trained with "
        "different code. Submit the spec with --replace to train all of them with the new code."
    )


def _only_updates_write(config: RunConfig) -> bool:
    """Whether only `optimizer.step` changes weights. Users' code and some optimizers write at other times."""
    is_unusual = optimizer_of(config.args).writes_outside_step
    return not (config.customizes_trainer or config.model.factory or config.trusts_remote_code or is_unusual)


def _checked(block: str, config_class: Any, values: dict[str, Any]) -> Any:
    known = [field.name for field in fields(config_class)]
    for key in [key for key in values if key not in known]:  # The controller cannot know a user's class.
        raise InputError(f"{block}.{key}: {config_class.__name__} has no such field. {suggest(key, known)}")
    try:
        return config_class(**values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{block}: {error}") from error


def _lora(config: RunConfig) -> LoraConfig | None:
    if config.lora is None:
        return None
    # `task_type` and `revision` let `AutoPeftModelForCausalLM` load the exported adapter onto the right base.
    revision = None if is_content_pin(config.model.revision) else config.model.revision
    values = {"task_type": "CAUSAL_LM", "revision": revision} | config.model_dump()["lora"]
    if config.trainer_info.is_scorer:  # With this type PEFT trains and saves the head.
        values["task_type"] = new_heads.SCORING_TASK
    elif values["task_type"] is not None:  # Whatever the spec says, the trainer trains a causal language model.
        values["task_type"] = "CAUSAL_LM"
    return _checked("lora", LoraConfig, values)


def _from_user(arguments: object, adapter: type[FleetTrainer], config: RunConfig) -> dict[str, Any]:
    if not isinstance(arguments, Mapping):
        raise InputError(f"trainer_kwargs returned {arguments!r:.60}. Make it return a dict of arguments.")
    known = user_class.parameters_of(adapter) - _SET_BY_THE_SPEC - ({"teacher_model"} if config.teacher else set())
    for key in arguments.keys() - known:
        raise InputError(f"trainer_kwargs returned '{key}', but it may set only: {', '.join(sorted(known))}.")
    return dict(arguments)
