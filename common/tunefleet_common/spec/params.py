"""The values that set a sweep's runs apart, as tables and trackers show them."""

import re

from tunefleet_common.spec import space
from tunefleet_common.spec.config import NAMED_MODELS, RunConfig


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
