"""Builds a clone's configuration from its parent's, and checks what a warm clone may change."""

import math
from collections.abc import Iterator

from tunefleet_common.errors import Fault, SpecError, suggest, suggest_block
from tunefleet_common.limits import MAX_CHANGES
from tunefleet_common.spec import key_paths, layers, pasted_trackers, space
from tunefleet_common.spec.by_content import by_content, flat_by_content, without_parameters
from tunefleet_common.spec.catalog import Catalog
from tunefleet_common.spec.config import NAMED_MODELS, RUN_KEYS, RunConfig, Start
from tunefleet_common.spec.long_forms import normalize
from tunefleet_common.spec.pasted_settings import translate_run
from tunefleet_common.spec.selection import loads_best_model
from tunefleet_common.spec.size_limits import require_bounded
from tunefleet_common.spec.sweep_settings import SweepSettings
from tunefleet_common.spec.trainer_classes import CLASS_KEYS

_SAME_SHAPE = {"lora.lora_dropout", "lora.lora_alpha", "lora.alpha_pattern", "lora.use_rslora"}
# Arguments that decide which rows a step holds, or what state the optimizer keeps.
_POSITION_ARGS = {
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "generation_batch_size",
    "steps_per_generation", "num_iterations", "packing", "packing_strategy", "train_sampling_strategy",
    "dataloader_drop_last", "shuffle_dataset", "optim", "optim_args", "optim_target_modules",
}  # fmt: skip
_POSITION_ARGS_BY_TRAINER = {"kto": {"seed", "loss_type", "max_length", "dataset_num_proc"}, "reward": {"max_length"}}
"""Both drop rows that are too long. KTO also shuffles its rows once, and pairs neighbours as it prepares them."""
_POSITION_DATA = {"train", "limit", "format", "columns"}
_DEALING_KEYS = {f"args.accelerator_config.{name}" for name in ("split_batches", "dispatch_batches", "even_batches")}
"""These decide which rows each of several devices gets."""
_LAYOUT_ARGS = {"fsdp", "fsdp_config"}
"""With `devices_per_run`, these decide which part of a state each rank holds."""
_TRLS_EPOCHS = 3


def _written(config: RunConfig) -> space.Tree:
    return config.model_dump(mode="json", exclude_defaults=True, exclude={"trainer", "reproduces"})


def clone_values(parent: RunConfig, changes: space.Tree) -> space.Tree:
    """Merges `changes`, whose keys may be dotted, into the parent's values."""
    if len(changes) > MAX_CHANGES:
        raise SpecError([Fault((), f"a clone can change at most {MAX_CHANGES:,} keys. Give whole blocks instead.")])
    nested = [space.nest(str(key), value) for key, value in changes.items()]
    require_bounded(*nested, with_rows=True)
    before = values = _written(parent)
    for change in nested:
        if (head := next(iter(change))) not in RUN_KEYS:
            hint = (suggest if head in SweepSettings.model_fields else suggest_block)(head, RUN_KEYS)
            raise SpecError([Fault((head,), f"a clone cannot change this. {hint}")])
        values = layers.overlay(values, normalize(change))
    for block in NAMED_MODELS:  # A pinned revision belongs to the name that it was pinned for.
        old, new = before.get(block) or {}, values.get(block)
        for name, revision in (("name", "revision"), ("adapter", "adapter_revision")) if isinstance(new, dict) else ():
            if values[block].get(name) != old.get(name) and values[block].get(revision) == old.get(revision):
                values = values | {block: values[block] | {revision: None}}
        if isinstance(new, dict) and new.get("tokenizer") != old.get("tokenizer") and "tokenizer" in old:
            values = values | {block: _without_tokenizer_revision(values[block], old)}
    return values


def pasted_warnings(parent: RunConfig, changes: space.Tree, catalog: Catalog) -> list[str]:
    """Says how the settings among `changes` that have other names in a spec are read."""
    values = clone_values(parent, changes)
    report_to = key_paths.get(values, ("args", "report_to"))
    asks_for_tracker = report_to and report_to != parent.args.get("report_to")
    warnings = translate_run(parent.trainer, values, catalog).warnings
    return [*warnings, pasted_trackers.NOT_USED] if asks_for_tracker else warnings


def _without_tokenizer_revision(model: space.Tree, parents: space.Tree) -> space.Tree:
    options, pinned = model.get("tokenizer_kwargs"), parents.get("tokenizer_kwargs", {}).get("revision")
    if not isinstance(options, dict) or options.get("revision") != pinned:
        return model
    return model | {"tokenizer_kwargs": {key: value for key, value in options.items() if key != "revision"}}


def warm_faults(parent: RunConfig, clone: RunConfig, start: Start) -> Iterator[Fault]:
    """A fault for each change that keeps the clone from taking over its parent's weights or state."""
    if start == "fresh":
        return
    if not parent.trains:
        yield Fault((), f"the run only evaluates, so it has no {start} of its own. Clone it 'fresh'.")
        return
    if start == "state" and loads_best_model(clone):
        problem = "TRL could go back to a model of the parent's, which the clone lacks. Set this to false."
        yield Fault(("args", "load_best_model_at_end"), f"{problem} Or start the clone from 'weights' or 'fresh'.")
    before, after = space.differences([flat_by_content(parent), flat_by_content(clone)])
    position_args = _POSITION_ARGS | _POSITION_ARGS_BY_TRAINER.get(parent.trainer, set())
    for key in sorted({*before, *after}):
        block, name, *_ = [*key.split("."), ""]
        splits = key == "data.eval" and float in (type(before.get(key)), type(after.get(key)))
        deals = key in _DEALING_KEYS and parent.devices_per_run > 1
        if (block in ("model", "lora") and f"{block}.{name}" not in _SAME_SHAPE) or name == "chat_template_path":
            problem = f"this changes the shape of the weights, so a '{start}' clone cannot have it. Start it 'fresh'."
        elif start == "state" and (block == "devices_per_run" or (block == "args" and name in _LAYOUT_ARGS)):
            problem = (
                "a state has a part for each of its devices, so a 'state' clone must be divided as its parent is. "
                "Start it from 'weights' or 'fresh'."
            )
        elif start == "state" and block in CLASS_KEYS and _code(parent, block) != _code(clone, block):
            problem = "the parent's state is that of its own class. Start the clone from 'weights' or 'fresh'."
        elif start == "state" and (
            splits or deals or name in {"args": position_args, "data": _POSITION_DATA}.get(block, ())
        ):
            problem = (
                "this changes the batches or the optimizer, so the clone could not go on from its parent's state. "
                "Start it from 'weights' or 'fresh'."
            )
        else:
            continue
        yield Fault(tuple(key.split(".")), problem)


def _code(config: RunConfig, key: str) -> object:
    """What identifies the class under `key`, without its keyword arguments."""
    return by_content(without_parameters(_written(config))).get(key)


def _length(config: RunConfig) -> tuple[str, float]:
    steps = config.args.get("max_steps", 0)
    return ("steps", steps) if steps > 0 else ("epochs", config.args.get("num_train_epochs", _TRLS_EPOCHS))


def most_steps(clone: RunConfig, parent: RunConfig, parents_steps: int) -> float:
    """An upper bound on a `state` clone's total steps, as far as that is known before its trainer is built."""
    (unit, size), (parents_unit, parents_size) = _length(clone), _length(parent)
    if (unit, size) == (parents_unit, parents_size):
        return parents_steps
    if unit == "steps":
        return size
    return math.ceil(parents_steps * size / parents_size) if unit == parents_unit and size < parents_size else math.inf
