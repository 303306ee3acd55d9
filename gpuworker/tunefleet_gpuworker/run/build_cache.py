"""What one build of a trainer leaves for the next. Runs of a sweep share it if they would make the same."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import peft

from tunefleet_common.spec.config import RunConfig, digest
from tunefleet_gpuworker.models.shared_weights import Blueprint
from tunefleet_gpuworker.state.pins import Pins

_MOST = 16


@dataclass
class Shortcut:
    model_key: str = ""
    prepared: dict[str, Any] = field(default_factory=dict)
    """The tokenized rows, by their set's name. `datasets` finds them on disk only by hashing the tokenizer."""
    adapted: dict[str, Blueprint] = field(default_factory=dict)
    """For each `lora`, the model as PEFT leaves it, on the shared base and with no values in its adapter."""

    @contextmanager
    def adapting(self, config: RunConfig, restored: Collection[str], shared: Collection[int]) -> Iterator[None]:
        """Spares TRL its call to PEFT, for a run whose `restored` weights replace all that PEFT would make.

        `shared` holds the addresses of the base's weights.
        """

        def get_peft_model(*arguments: Any, **keywords: Any) -> Any:
            if blueprint := self.adapted.get(key := digest(config.lora)):
                return blueprint.build()
            model = peft.get_peft_model(*arguments, **keywords)
            weights = dict(model.named_parameters())
            if all(
                name in restored if each.requires_grad else each.data_ptr() in shared for name, each in weights.items()
            ):
                self.adapted[key] = Blueprint.hollow(model)
            return model

        with mock.patch(f"trl.trainer.{config.trainer}_trainer.get_peft_model", get_peft_model):
            yield


class Shortcuts:
    def __init__(self) -> None:
        self._kept: dict[str, Shortcut] = {}

    def of(self, sweep: str, config: RunConfig, pins: Pins) -> Shortcut:
        args = {key: value for key, value in config.args.items() if key != "seed" or config.args.get("shuffle_dataset")}
        start = config.model_copy(update={"args": args, "lora": None}).start_key
        key = digest(sweep, pins.dtype, pins.swaps_layers, pins.adds_dropped_tokens, start)
        shortcut = self._kept[key] = self._kept.pop(key, Shortcut(config.model.key))
        if len(self._kept) > _MOST:
            del self._kept[next(iter(self._kept))]
        return shortcut

    def keep_only(self, models: Collection[str]) -> None:
        self._kept = {key: each for key, each in self._kept.items() if each.model_key in models}

    def forget_models(self) -> None:
        """An adapted model holds on to its base's weights."""
        for shortcut in self._kept.values():
            shortcut.adapted.clear()
