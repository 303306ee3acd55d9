"""Checks a spec with `trainer: none`, whose runs generate answers to the eval prompts and train nothing."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from tunefleet_common.errors import Fault
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.policies import Cadence, Prune, Racing, Select
from tunefleet_common.spec.seeds import DEFAULT_SEED
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.strict import Strict, digest
from tunefleet_common.spec.validation_errors import validate

_FOR_TRAINING = ("lora", "reference", "teacher", "rewards", "trainer_kwargs", "trainer_class", "config_class")
_TRAINS_NOTHING = "trainer: none trains nothing"


class EvaluationArgs(Strict):
    """The `args` that such a run takes. They have TRL's names and defaults."""

    per_device_eval_batch_size: PositiveInt = 8
    seed: Annotated[int, Field(ge=0, lt=2**32)] = DEFAULT_SEED
    chat_template_kwargs: dict[str, Any] | None = None
    trust_remote_code: bool = False


def with_optional_keys(values: Tree) -> Tree:
    """A run's values with the keys that only a run which trains must give."""
    return values | {"data": {"train": None} | values["data"]} if isinstance(values.get("data"), dict) else values


def run_faults(config: RunConfig) -> Iterator[Fault]:
    for key in _FOR_TRAINING:
        if getattr(config, key) not in (None, []):
            hint = " To evaluate an adapter, set model.adapter." if key == "lora" else ""
            yield Fault((key,), f"{_TRAINS_NOTHING}, so remove this.{hint}")
    known = EvaluationArgs.model_fields
    for key in [key for key in config.args if key not in known]:
        yield Fault(
            ("args", key),
            f"{_TRAINS_NOTHING}, and takes only {', '.join(known)}. Those of generate() go under metrics.generation.",
        )
    wrong: list[Fault] = []
    validate(EvaluationArgs, {key: config.args[key] for key in config.args if key in known}, wrong, [])
    yield from (Fault(("args", *fault.path), fault.message) for fault in wrong)
    if config.devices_per_run > 1:
        yield Fault(("devices_per_run",), "with trainer: none, a run has one device. Quantize a model that is larger.")
    if config.data.eval is None:
        yield Fault(("data", "eval"), "trainer: none answers the prompts of these rows. Give a file.")
    elif isinstance(config.data.eval, float) and config.data.train is None:
        yield Fault(("data", "eval"), "a share is taken from data.train. Give that too, or give a file here.")
    if config.metrics is None:
        yield Fault(("metrics",), "trainer: none scores generated text. Give a function, or {builtin: [exact_match]}.")
    elif config.metrics.answers_per_row != 1:
        yield Fault(("metrics", "generation", "num_return_sequences"), "trainer: none keeps one answer a prompt.")


def sweep_faults(runs: list[RunConfig], prune: Prune | None, select: Select, cadence: Cadence) -> Iterator[Fault]:
    if runs[0].trainer_info.trains:
        if isinstance(prune, Racing):
            yield Fault(
                ("prune",), "racing is for trainer: none. To end weak runs early, use auto, halving or plateau."
            )
        return
    if prune and not isinstance(prune, Racing):
        yield Fault(("prune",), f"{_TRAINS_NOTHING}. Leave this out for racing, or set it to null to keep every run.")
    for key, is_set in (("select", select != "last"), ("cadence", cadence != Cadence())):
        if is_set:
            yield Fault((key,), f"{_TRAINS_NOTHING}, so remove this.")
    if len({digest(run.data.formats) for run in runs if isinstance(run.data.eval, float)}) > 1:
        problem = "a share is chosen by the prompts' text, so runs with another format would get other rows."
        yield Fault(("data", "eval"), f"{problem} Give a file.")
