"""The keys at which a spec holds models, data and functions. `*` stands for each item of a list."""

from tunefleet_common.spec import trainer_classes
from tunefleet_common.spec.config import NAMED_MODELS

MODEL_KEYS = (*NAMED_MODELS, "rewards.*.model")
DATA_KEYS = ("data.train", "data.eval")
ENTRY_KEYS = tuple(f"{key}.*" for key in DATA_KEYS)
SOURCE_KEYS = (*DATA_KEYS, *(f"{key}.file" for key in ENTRY_KEYS))
"""Where an upload or a Hub data set may stand."""
FUNCTION_KEYS = (
    "data.format",
    *(f"{key}.format" for key in ENTRY_KEYS),
    "rewards.*",
    "metrics.function",
    "trainer_kwargs",
    *trainer_classes.CLASS_KEYS,
    *(f"{key}.factory" for key in MODEL_KEYS),
)
