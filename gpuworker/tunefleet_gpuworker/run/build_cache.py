"""Caches tokenized rows and the model's structure between trainer builds, for the runs of a sweep that are alike."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import peft
from datasets import Dataset

from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.strict import digest
from tunefleet_gpuworker.models.shared_weights import ModelTemplate
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.registry import ADAPTERS

_MOST_ENTRIES = 16


@dataclass
class CachedBuild:
    model_key: str = ""
    tokenized_rows: dict[str, Dataset] = field(default_factory=dict)
    """By "train" or "eval". `datasets` has these rows on disk too, but must hash the tokenizer to find them."""
    peft_models: dict[str, ModelTemplate] = field(default_factory=dict)
    """For each `lora`, the model as PEFT leaves it, on the shared base and with no values in its adapter."""

    @contextmanager
    def reusing_peft_model(
        self, config: RunConfig, restored: Collection[str], base_addresses: Collection[int]
    ) -> Iterator[None]:
        """Skips TRL's call to PEFT, if the `restored` weights replace all the weights that PEFT would make."""

        def get_peft_model(*arguments: Any, **keywords: Any) -> peft.PeftModel:
            if template := self.peft_models.get(key := digest(config.lora)):
                return template.build()
            model = peft.get_peft_model(*arguments, **keywords)
            if all(
                name in restored if weight.requires_grad else weight.data_ptr() in base_addresses
                for name, weight in model.named_parameters()
            ):
                self.peft_models[key] = ModelTemplate.hollow(model)
            return model

        with compat.replacing_peft(ADAPTERS[config.trainer].trl_class, get_peft_model):
            yield


class BuildCache:
    def __init__(self) -> None:
        self._entries: dict[str, CachedBuild] = {}
        """The least recently used comes first."""

    def entry_for(self, sweep: str, config: RunConfig, pins: Pins) -> CachedBuild:
        is_shuffled = config.args.get("shuffle_dataset") or config.trainer_info.pairs_rows_within_batches
        args = {key: value for key, value in config.args.items() if key != "seed" or is_shuffled}
        start = config.model_copy(update={"args": args, "lora": None}).start_key
        key = digest(sweep, pins.dtype, pins.swaps_layers, pins.adds_dropped_tokens, pins.repairs_chats, start)
        entry = self._entries[key] = self._entries.pop(key, CachedBuild(config.model.key))
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]
        return entry

    def keep_only(self, models: Collection[str]) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if entry.model_key in models}

    def forget_models(self) -> None:
        """Drops the cached PEFT models, which keep their bases' weights in memory."""
        for entry in self._entries.values():
            entry.peft_models.clear()
