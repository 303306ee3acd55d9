"""Warns of settings that the libraries accept and then ignore, as far as a run's configuration shows that."""

from collections.abc import Iterator
from typing import Any

from tunefleet_common.errors import shortened, suggest
from tunefleet_common.spec import optimizers
from tunefleet_common.spec.catalog import SET_BY_FLEET
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.config_dumps import OLDER_NAMES
from tunefleet_common.spec.fsdp import ineffective_fsdp_settings
from tunefleet_common.spec.trainers import trainers_that

_Values = dict[str, Any]

_NEVER_USED = {
    ("hub_",): "the fleet pushes nothing to the Hub",
    ("local_rank",): "the fleet gives each device its rank",
    ("vllm_", "transformers_continuous_batching_config"): "the fleet generates with Transformers' generate()",
    ("ref_model_",): "the reference never changes",
    ("trackio_", "project"): "the spec's trackers get the logs",
    ("ds3_",): "the fleet does not use DeepSpeed",
    ("do_predict",): "the fleet only trains and evaluates",
}
"""Why arguments are never used, by the prefixes of their names."""

_ONLY_DDP = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph")
_SCHEDULES_FROM_SCORES = ("reduce_lr_on_plateau", "greedy")
_SMOOTHED_LOSSES = {"exo_pair", "robust", "aot", "aot_unpaired", "udpo"}
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
_PEFTS_GROUP_SIZE = 16
"""The default of `qalora_group_size`, which every `LoraConfig.to_dict()` has."""
_INITS_BY_CONFIG = {
    "loftq_config": "loftq",
    "eva_config": "eva",
    "corda_config": "corda",
    "astra_config": "astra",
    "lora_ga_config": "lora_ga",
}


def ineffective_settings(runs: list[RunConfig]) -> Iterator[str]:
    """Yields each distinct warning once."""
    found = (warning for run in runs for warning in [*(_of_run(run) if run.trains else ()), *_generation(run)])
    yield from dict.fromkeys(found)
    capped = [run.args for run in runs if run.args.get("max_steps", 0) > 0]
    if len({args.get("num_train_epochs") for args in capped} - {None}) > 1:
        yield "The runs differ in args.num_train_epochs, which does nothing where args.max_steps is set."


def _of_run(config: RunConfig) -> Iterator[str]:
    for key in SET_BY_FLEET:
        if key in config.args and key != "report_to":  # `pasted_trackers.py` says what becomes of `report_to`.
            yield f"args.{key} is set by the fleet, so your value is not used."
    for old, new in OLDER_NAMES.items():
        if None not in (values := (config.args.get(old), config.args.get(new))) and values[0] != values[1]:
            yield f"args.{old} does nothing, because args.{new} is its newer name and has another value."
    for beginnings, reason in _NEVER_USED.items():
        for key in [key for key, value in config.args.items() if key.startswith(beginnings) and value]:
            yield f"args.{key} does nothing, because {reason}."
    yield from _unmet("args", config.args, _needs_of_args(config))
    yield from _dataset_kwargs(config)
    yield from _optimizer(config.args)
    yield from _devices(config)
    if config.lora is not None:
        yield from _unmet("lora", config.lora, _needs_of_lora(config.lora))
        yield from _lora(config, config.lora)


def _generation(config: RunConfig) -> Iterator[str]:
    if config.metrics:
        needs = (
            {} if config.metrics.generation.get("do_sample") else dict.fromkeys(_SAMPLING_OPTIONS, "do_sample: true")
        )
        yield from _unmet("metrics.generation", config.metrics.generation, needs)


def _unmet(block: str, values: _Values, needs: dict[str, str]) -> Iterator[str]:
    """Warns of each set value whose prerequisite is missing. A value of 0, false or null counts as not set."""
    for key, need in needs.items():
        if values.get(key):
            yield f"{block}.{key} does nothing without {need}."


def _needs_of_args(config: RunConfig) -> dict[str, str]:
    """The fields that this run would ignore, each with its missing prerequisite."""
    args, needs = config.args, {}

    def need(what: str, is_there: object, keys: str) -> None:
        if not is_there:
            needs.update(dict.fromkeys(keys.split(), what))

    evaluates, saves = args.get("eval_strategy", "no"), args.get("save_strategy", "steps")
    need("eval_strategy: steps", evaluates == "steps", "eval_steps")
    need("an eval_strategy", evaluates != "no", "eval_delay")
    need("save_strategy: steps", saves == "steps", "save_steps")
    asks_for_saves = saves != "no" and args.keys() & {"save_steps", "save_strategy"}
    need("save_steps or a save_strategy", asks_for_saves, "save_total_limit")
    times_evaluations = evaluates == "steps" and not args.get("eval_steps")
    need(
        "logging_strategy: steps",
        args.get("logging_strategy", "steps") == "steps" or times_evaluations,
        "logging_steps",
    )

    schedule, optimizer = args.get("lr_scheduler_type"), optimizers.optimizer_of(args)
    warms_up = optimizer.warms_up_itself or schedule not in ("constant", *_SCHEDULES_FROM_SCORES)
    need("an lr_scheduler_type that warms up, such as constant_with_warmup", warms_up, "warmup_steps")
    takes_options = schedule not in ("constant", "constant_with_warmup")
    need("an lr_scheduler_type that takes options", takes_options, "lr_scheduler_kwargs")
    need("a GaLore or APOLLO optimizer", optimizer.is_low_rank, "optim_target_modules")
    reads_metric = schedule in _SCHEDULES_FROM_SCORES or saves == "best" or config.customizes_trainer
    reads_metric |= bool(args.get("load_best_model_at_end"))
    need("a schedule or callback that reads it. To rank the runs, set objective", reads_metric, "metric_for_best_model")

    need("fsdp: true", config.is_sharded, "fsdp_config")
    need("packing: true", args.get("packing") or args.get("eval_packing"), "packing_strategy")
    need("use_liger_kernel: true", args.get("use_liger_kernel"), "liger_kernel_config")
    need("precompute_ref_log_probs: true", args.get("precompute_ref_log_probs"), "precompute_ref_batch_size")
    need("log_completions: true", args.get("log_completions"), "num_completions_to_print log_unique_prompts")
    need("tools, which trainer_kwargs can give", config.customizes_trainer, "max_tool_calling_iterations")
    if config.trainer_class:  # The class may have a loss of its own, which reads any of the settings below.
        return needs

    loss_type = args.get("loss_type") or []
    losses = set(map(str, loss_type)) if isinstance(loss_type, list) else {loss_type}
    smoothing_trainers = trainers_that(lambda trainer: trainer.reads_label_smoothing_factor)
    smooths = config.trainer_info.reads_label_smoothing_factor and "dft" not in losses
    need(f"trainer: {smoothing_trainers} and its usual loss", smooths, "label_smoothing_factor")
    need("a loss_type that smooths labels, such as robust", losses & _SMOOTHED_LOSSES, "label_smoothing")
    need("loss_type: discopop", "discopop" in losses, "discopop_tau")
    is_alpha = args.get("f_divergence_type") == "alpha_divergence"
    need("f_divergence_type: alpha_divergence", is_alpha, "f_alpha_divergence_coef")

    need("loss_type: sapo", "sapo" in losses, "sapo_temperature_neg sapo_temperature_pos")
    need("loss_type: vespo", "vespo" in losses, "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg")
    need("a loss_type that clips on both sides", not losses & {"sapo", "vespo", "cispo"}, "epsilon delta")
    need("a loss_type that clips", not losses & {"sapo", "vespo"}, "epsilon_high")
    adaptive = "entropy_target entropy_coef_min entropy_coef_max entropy_coef_delta"
    need("use_adaptive_entropy: true", args.get("use_adaptive_entropy"), adaptive)
    return needs


def _dataset_kwargs(config: RunConfig) -> Iterator[str]:
    given = config.args.get("dataset_kwargs")
    for key in given if isinstance(given, dict) and not config.trainer_class else ():
        if key != "skip_prepare_dataset":
            yield f"args.dataset_kwargs.{shortened(key)} does nothing: TRL reads only skip_prepare_dataset there."


def _devices(config: RunConfig) -> Iterator[str]:
    given = [key for key, value in config.args.items() if key.startswith("ddp_") and value]
    if config.devices_per_run == 1:
        yield from (f"args.{key} does nothing without a devices_per_run of 2 or more." for key in given)
    elif config.is_sharded:
        yield from (f"args.{key} does nothing, because args.fsdp replaces DDP." for key in given if key in _ONLY_DDP)
        yield from ineffective_fsdp_settings(config.args)


def _optimizer(args: _Values) -> Iterator[str]:
    if str(args.get("optim")).endswith("_layerwise") and args.get("lr_scheduler_type") != "constant":
        yield (
            "A layerwise optimizer keeps its learning rate, whatever the logs say: Transformers does not pass the "
            "schedule on to it. Set args.lr_scheduler_type to constant, or take the optimizer that is not layerwise."
        )
    name, optimizer = args.get("optim", optimizers.DEFAULT), optimizers.optimizer_of(args)
    for key in optimizer.ignored_args:
        if args.get(key):
            yield f"args.{key} does nothing, because Transformers does not pass it to the optimizer {name}."
    for option in optimizers.option_names(args):
        if option not in optimizer.options:
            hint = suggest(option, optimizer.options, "options")
            yield f"'{shortened(option)}' in args.optim_args is no option of the optimizer {name}. {hint}"


def _needs_of_lora(lora: _Values) -> dict[str, str]:
    init = lora.get("init_lora_weights")
    needs = {key: f"init_lora_weights: {name}" for key, name in _INITS_BY_CONFIG.items() if init != name}
    if lora.get("use_qalora") or lora.get("qalora_group_size") == _PEFTS_GROUP_SIZE:
        return needs
    return needs | {"qalora_group_size": "use_qalora: true"}


def _lora(config: RunConfig, lora: _Values) -> Iterator[str]:
    for key, instead in (("revision", "model.revision"), ("base_model_name_or_path", "model")):
        if lora.get(key):
            yield f"lora.{key} does not choose the model that is trained. Set {instead}."
    if lora.get("peft_type") not in (None, "LORA"):
        yield "lora.peft_type does nothing: the adapter is always LoRA. For another kind, return it from model.factory."
    task_type = "SEQ_CLS" if config.trainer_info.is_scorer else "CAUSAL_LM"
    if lora.get("task_type") not in (None, task_type):
        yield f"lora.task_type does nothing: the model that {config.trainer} trains and exports is always {task_type}."
    if lora.get("inference_mode"):
        yield "lora.inference_mode freezes the adapter, so it learns nothing. Remove it."
    if lora.get("lora_alpha") == 0 or lora.get("lora_dropout") == 1:
        yield "With a lora_alpha of 0 or a lora_dropout of 1, the adapter learns nothing."
    init = str(lora.get("init_lora_weights"))
    if init in ("eva", "lora_ga") and not (config.customizes_trainer or config.model.factory):
        yield (
            f"lora.init_lora_weights: {init} needs a pass over the data that TRL does not make, so the adapter starts "
            "as a usual one."
        )
    if init.startswith("pissa_niter"):
        yield (
            f"lora.init_lora_weights: {init} changes the base by a random SVD, which PEFT draws anew when it loads the "
            "adapter. So the export is not the model that was scored. Use pissa."
        )
