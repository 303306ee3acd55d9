"""Finds values of one run that are each valid, but cannot go together."""

from collections.abc import Iterator

from tunefleet_common.errors import Fault, KeyPath
from tunefleet_common.limits import MAX_RUNS
from tunefleet_common.spec import evaluation_only
from tunefleet_common.spec.batches import generation_faults
from tunefleet_common.spec.config import NAMED_MODELS, ModelSpec, RewardModel, RunConfig
from tunefleet_common.spec.groups import group_faults
from tunefleet_common.spec.optimizers import optimizer_of
from tunefleet_common.spec.trainers import trainers_that


def conflicts(config: RunConfig) -> Iterator[Fault]:
    if not config.trainer_info.trains:
        yield from _model(("model",), config.model)
        yield from evaluation_only.run_faults(config)
        return
    if config.data.train is None:
        yield Fault(("data", "train"), "this is required. Add it to the spec.")
    yield from _evaluation(config)
    yield from _trainer(config)
    yield from group_faults(config)
    for key in NAMED_MODELS:
        if model := getattr(config, key):
            yield from _model((key,), model)
    for index, reward in enumerate(config.rewards):
        if isinstance(reward, RewardModel):
            yield from _model(("rewards", index, "model"), reward.model)
    lora = config.lora or {}
    if lora.get("inference_mode") and lora.get("bias", "none") == "none" and not config.customizes_trainer:
        yield Fault(("lora", "inference_mode"), "this freezes the adapter, so nothing would be trained. Remove it.")
    if optimizer_of(config.args).is_low_rank and not config.args.get("optim_target_modules"):
        problem = "this optimizer needs the modules whose gradients it projects, such as all-linear or [attn, mlp]."
        yield Fault(("args", "optim_target_modules"), problem)
    if config.model.is_quantized and config.lora is None and not (config.model.adapter or config.model.sweep):
        yield Fault(("model", "quantization"), "quantized weights cannot be trained. Add lora, or remove this.")


def _evaluation(config: RunConfig) -> Iterator[Fault]:
    if config.data.eval is not None:
        return
    fix = "Set data.eval to a file or a share, such as 0.1."
    if config.args.get("eval_strategy", "no") != "no" or config.args.get("eval_on_start"):
        yield Fault(("data", "eval"), f"args asks for evaluation, but there is no eval data. {fix}")
    if config.data.eval_limit:
        yield Fault(("data", "eval_limit"), f"there is no eval data to limit. {fix}")
    if config.metrics:
        yield Fault(("metrics",), f"these are computed on eval data, and there is none. {fix}")


def _trainer(config: RunConfig) -> Iterator[Fault]:
    trainer = config.trainer_info
    if config.reference and not trainer.takes_reference:
        names = trainers_that(lambda other: other.takes_reference)
        yield Fault(
            ("reference",), f"only {_upper(names)} takes a reference model. Remove it, or set trainer to {names}."
        )
    if trainer.takes_teacher and not (config.teacher or config.customizes_trainer):
        yield Fault(("teacher",), "distillation needs the model to learn from. Give a name, a folder or {sweep: NAME}.")
    if config.teacher and not (trainer.takes_teacher or config.trainer_class):
        names = trainers_that(lambda other: other.takes_teacher)
        yield Fault(("teacher",), f"only {names} takes a teacher. Remove it, or set trainer to {names}.")
    if config.config_class and not config.trainer_class:
        yield Fault(("config_class",), "this is the config of a trainer's class. Give trainer.class too, or remove it.")
    if config.metrics and trainer.is_scorer:
        yield Fault(("metrics",), "these are computed on generated text, and a reward model generates none.")
    has_kl_term = config.args.get("loss_type") != "apo_zero_unpaired"
    if trainer.pairs_rows_within_batches and has_kl_term and not config.trainer_class:
        yield from _mismatched_pairs(config)
    if trainer.takes_rewards:
        yield from _rewards(config)
    elif config.rewards:
        names = trainers_that(lambda other: other.takes_rewards)
        yield Fault(("rewards",), f"only {_upper(names)} takes rewards. Remove them, or set trainer to {names}.")
    if trainer.default_generations:
        yield from generation_faults(config)


def _upper(names: str) -> str:
    return names.upper().replace(" OR ", " or ")


def _mismatched_pairs(config: RunConfig) -> Iterator[Fault]:
    reason = "KTO estimates its KL term from the neighbouring rows of a batch"
    if config.args.get("per_device_train_batch_size") == 1:
        problem = f"{reason}, so a batch needs 2 rows or more. Raise this, or set loss_type to apo_zero_unpaired."
        yield Fault(("args", "per_device_train_batch_size"), problem)
    if config.args.get("train_sampling_strategy", "sequential") != "sequential":
        problem = f"{reason}, so it shuffles the rows once and reads them in order. Remove this."
        yield Fault(("args", "train_sampling_strategy"), problem)


def _rewards(config: RunConfig) -> Iterator[Fault]:
    if not config.rewards:
        examples = "rewards.py:accuracy or {model: NAME}"
        yield Fault(("rewards",), f"{config.trainer.upper()} needs at least one reward, such as {examples}.")
    weights = config.args.get("reward_weights")
    if isinstance(weights, list) and len(weights) != len(config.rewards):
        yield Fault(("args", "reward_weights"), f"give one weight for each of the {len(config.rewards)} rewards.")


def _parent(path: KeyPath, model: ModelSpec) -> Iterator[Fault]:
    for key in ("revision", "adapter", "adapter_revision") if model.sweep else ("top", "rank"):
        if getattr(model, key):
            problem = "the sweep's run decides this" if model.sweep else "this chooses among the runs of a `sweep`"
            yield Fault((*path, key), f"{problem}. Remove it.")
    if model.sweep and model.top:
        yield Fault((*path, "top"), f"this makes a run for each rank, up to {MAX_RUNS:,}. For one run, set only rank.")


def _model(path: KeyPath, model: ModelSpec) -> Iterator[Fault]:
    if sum(way is not None for way in (model.name, model.factory, model.sweep)) != 1:
        yield Fault(path, "give one of name, factory and sweep, and set any other to null.")
    yield from _parent(path, model)
    if model.factory:
        for key in ("revision", "dtype", "quantization", "tokenizer", "tokenizer_kwargs"):
            if getattr(model, key):
                yield Fault((*path, key), "a factory decides this itself. Pass it to the factory through kwargs.")
        return
    for block in ("kwargs", "tokenizer_kwargs"):
        if "token" in getattr(model, block):
            yield Fault((*path, block, "token"), "a spec is stored and shown. Set HF_TOKEN for the workers.")
    for key in model.kwargs.keys() & {"dtype", "torch_dtype", "revision"}:
        yield Fault((*path, "kwargs", key), f"write this as {path[-1]}.{key.removeprefix('torch_')}.")
    if "device_map" in model.kwargs:
        yield Fault((*path, "kwargs", "device_map"), "the fleet sets the device. Remove it.")
    if model.quantization and "quantization_config" in model.kwargs:
        yield Fault((*path, "quantization"), "kwargs.quantization_config says this too. Keep one of them.")
