"""Warns when runs differ in a setting that changes what their objective measures, so that scores cannot be compared."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tunefleet_common.spec import mixtures, objectives
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.trainers import LOSS_PER_TOKEN, TrainerInfo

NOT_COMPARABLE = "may not measure the same thing"
"""Each of the warnings has these words."""


@dataclass(frozen=True)
class _Rule:
    traits: set[str]
    """The rule applies to a metric that has all of these traits. See `_traits`."""
    keys: tuple[str, ...]
    """Dotted keys. Each key also covers the keys nested under it."""
    reason: str


def _args(names: str) -> tuple[str, ...]:
    return tuple(f"args.{name}" for name in names.split())


_BASE = ("model.name", "model.factory", "model.sweep")
_TOKENIZER = (*_BASE, "model.tokenizer", "model.tokenizer_kwargs")
_MASKS = _args(
    "completion_only_loss assistant_only_loss max_length truncation_mode packing packing_strategy "
    "chat_template_path dataset_text_field dataset_kwargs eos_token"
)
_LOSSES = _args(
    "loss_type loss_weights label_smoothing label_smoothing_factor router_aux_loss_coef beta f_divergence_type "
    "f_alpha_divergence_coef use_weighting discopop_tau epsilon epsilon_high delta sapo_temperature_neg "
    "sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level "
    "multi_objective_aggregation scale_rewards mask_truncated_completions top_entropy_quantile entropy_coef "
    "use_adaptive_entropy off_policy_mask_threshold use_bias_correction_kl desirable_weight undesirable_weight "
    "center_rewards_coefficient normalize_advantages reward_clip_range"
)
_SAMPLING = _args(
    "temperature top_p top_k min_p repetition_penalty generation_kwargs max_completion_length "
    "max_tool_calling_iterations"
)
_REPEAT = "the repeat of an entry of data.train"
_OTHER_ROWS = "it is taken over other rows"
_OTHER_TOKENS = "it is taken over other tokens"
_BY_BATCH = "TRL takes the mean of the eval batches' means, which moves with the rows that share a batch"
_OTHER_REFERENCE = "it is relative to the reference model"

_RULES = (
    _Rule({"eval"}, ("data.eval", "data.eval_limit"), _OTHER_ROWS),
    _Rule({"eval", "held out"}, ("data.train",), _OTHER_ROWS),
    _Rule({"eval", "batched"}, _args("dataloader_drop_last"), _OTHER_ROWS),
    _Rule({"eval", "whole set"}, _args("dataloader_drop_last"), _OTHER_ROWS),
    _Rule({"train"}, ("data.train", _REPEAT, "data.limit"), _OTHER_ROWS),
    _Rule(
        set(), ("data.format", "data.columns", "data.chat", "args.chat_template_kwargs"), "the rows read differently"
    ),
    _Rule(set(), ("trainer_kwargs",), "that function can set another loss, collator or metric"),
    _Rule(set(), ("trainer_class", "config_class"), "a class can have another loss, collator or metric"),
    _Rule({"taught"}, ("teacher",), "it is the distance to the teacher"),
    _Rule(
        {"mismatched pairs"}, _args("per_device_train_batch_size"), "KTO pairs each row with its neighbour in a batch"
    ),
    _Rule({"per token"}, _TOKENIZER, "another tokenizer would cut the text into other tokens"),
    _Rule({"given answers"}, _MASKS, _OTHER_TOKENS),
    _Rule({"given answers", "eval"}, _args("eval_packing"), _OTHER_TOKENS),
    _Rule({"given answers", "train"}, ("lora.lora_dropout", "args.neftune_noise_alpha"), "it includes their noise"),
    _Rule({"eval", "batched"}, ("args.per_device_eval_batch_size", "devices_per_run"), _BY_BATCH),
    _Rule({"eval", "batched", "given answers", "grouped by length"}, _args("train_sampling_strategy"), _BY_BATCH),
    _Rule({"eval", "shuffles eval rows", "batched"}, _args("shuffle_dataset"), _BY_BATCH),
    _Rule({"eval", "shuffles eval rows", "batched", "shuffled"}, _args("seed"), _BY_BATCH),
    _Rule({"loss"}, _LOSSES, "the loss has another formula"),
    _Rule({"loss", "several devices"}, _args("average_tokens_across_devices"), "the devices are weighted differently"),
    _Rule({"scaled by beta"}, _args("beta"), "the rewards are multiplied by beta"),
    _Rule({"log-probability"}, _args("ld_alpha"), "the tokens of long answers are weighted differently"),
    _Rule({"relative"}, ("reference",), _OTHER_REFERENCE),
    _Rule(
        {"relative", "own reference"},
        (*_BASE, "model.rank", "model.revision", "model.adapter", "model.adapter_revision"),
        f"{_OTHER_REFERENCE}, which is the model that a run starts from",
    ),
    _Rule({"sampled"}, _SAMPLING, "the completions are sampled in another way"),
    _Rule({"per group"}, _args("num_generations num_generations_eval"), "it depends on the size of a group"),
    _Rule({"reward"}, ("rewards", "args.reward_weights"), "other rewards are added up"),
    _Rule({"users"}, ("metrics",), "the answers are generated or scored in another way"),
)

_PROMPTING = ("data.format", "data.columns", "data.chat", "args", "metrics.generation")
"""What a sweep with `trainer: none` is there to compare."""

_ABOUT_THE_TRAINING = (objectives.EVAL_SPEEDS | objectives.LOGGED_LATE) - {"train_loss"}
"""Speeds and counts, which mean the same whatever the settings."""

_REVISIONS = {
    "model.name": "model.revision",
    "model.adapter": "model.adapter_revision",
    "model.tokenizer": "model.tokenizer_kwargs.revision",
}
"""Each name's revision key. Where the names differ the revisions differ too, so a warning mentions only the name."""


def _traits(trainer: TrainerInfo, metric: str, runs: list[Tree]) -> set[str]:
    """The traits that describe how the metric is computed. They select the `_RULES` that apply."""
    traits = {"eval" if metric.startswith("eval_") else "train"}
    own_traits = trainer.traits_of(metric.removeprefix("eval_").removeprefix("train_"))
    if metric == LOSS_PER_TOKEN and trainer.has_loss_per_token:  # It does not depend on the batches.
        traits |= {"sampled" if trainer.generates else "given answers", "whole set", *trainer.metrics["loss"]}
    elif own_traits is None and "eval" in traits and any(_values_at("metrics", run) for run in runs):
        traits.add("users")
    else:  # A metric that a reward or `trainer_kwargs` logs also comes from the trainer's own batches.
        traits |= {"batched", "sampled" if trainer.generates else "given answers", *(own_traits or ())}
    conditions = {
        "shuffles eval rows": trainer.shuffles_eval_rows,
        "held out": any(isinstance(run.get("data.eval"), float) for run in runs),
        "own reference": not all(_values_at("reference", run) for run in runs),
        "several devices": any("devices_per_run" in run for run in runs),
        "shuffled": any(run.get("args.shuffle_dataset") for run in runs),
        "grouped by length": any(run.get("args.train_sampling_strategy") == "group_by_length" for run in runs),
    }
    return traits | {trait for trait, holds in conditions.items() if holds}


def _is_within(key: str, block: str) -> bool:
    return key == block or key.startswith(f"{block}.")


def _values_at(block: str, run: Tree) -> Tree:
    return {key: value for key, value in run.items() if _is_within(key, block)}


def _varied_keys(runs: list[Tree]) -> set[str]:
    """The keys whose values differ between the runs. A null counts as not set."""
    keys = {key for run in runs for key in run}
    return {key for key in keys if any(run.get(key) != runs[0].get(key) for run in runs)}


def _rewards_logged_as(metric: str, runs: list[Tree]) -> set[str]:
    """The distinct rewards behind `metric`. TRL logs each of GRPO's rewards as `rewards/NAME/mean`."""
    if not (logged := re.fullmatch(r"(?:eval_)?rewards/(.+)/(?:mean|std)", metric)):
        return set()
    is_named = re.compile(rf"\b{re.escape(logged[1])}[,']").search
    return {str(reward) for run in runs for reward in run["rewards"] if is_named(_without_kwargs(reward))}


def _without_kwargs(reward: Tree | str) -> str:
    return reward if isinstance(reward, str) else str(reward | {"kwargs": None})


def _with_repeat_apart(run: Tree) -> Tree:
    """Gives a mixture's `repeat` a key of its own, since it does not change which rows are held out."""
    if not isinstance(entries := run.get("data.train"), list):
        return run
    repeats = {position: entry["repeat"] for position, entry in enumerate(entries) if "repeat" in entry}
    return run | {"data.train": mixtures.without_repeats(entries), _REPEAT: repeats or None}


def _warning(blocks: list[str], metric: str, reason: str) -> str:
    names = ", ".join(block.removesuffix(".name") for block in blocks)
    return f"The runs differ in {names}, so their {metric} {NOT_COMPARABLE}: {reason}."


def deciding_args(trainer: TrainerInfo, metric: str, runs: list[Tree]) -> set[str]:
    """The names of the `args` that change what `metric` measures, and not only how its rows fall into batches."""
    traits = _traits(trainer, metric, runs)
    keys = [key for rule in _RULES if rule.traits <= traits and rule.reason != _BY_BATCH for key in rule.keys]
    return {key.removeprefix("args.") for key in keys if key.startswith("args.")}


def comparability_warnings(trainer: TrainerInfo, metrics: Iterable[str], runs: list[Tree]) -> Iterator[str]:
    """Each of `runs` has dotted keys, and names its data and functions by their content."""
    varied = _varied_keys(list(map(_with_repeat_apart, runs)))
    varied -= {revision for name, revision in _REVISIONS.items() if name in varied}
    if not trainer.trains:
        varied = {key for key in varied if not any(_is_within(key, block) for block in _PROMPTING)}
    for metric in metrics:
        if metric in _ABOUT_THE_TRAINING:
            continue
        traits = _traits(trainer, metric, runs)
        for rule in [rule for rule in _RULES if rule.traits <= traits]:
            unlike = [block for block in rule.keys if any(_is_within(key, block) for key in varied)]
            if unlike:
                yield _warning(unlike, metric, rule.reason)
        if trainer.takes_rewards and len(_rewards_logged_as(metric, runs)) > 1:
            yield _warning(["rewards"], metric, "different rewards have that name")
