"""What the adapters share whose trainers compare the model with a reference on given answers: DPO and KTO."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

from datasets import Dataset

from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.strict import digest
from tunefleet_gpuworker.trainers import compat, reference_logps
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer


class PreferenceTrainer(FleetTrainer, compat.ReferenceHooks):
    args_skipped_by_check = ("precompute_ref_log_probs",)
    args_for_long_prompts = MappingProxyType({"max_length": None})

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
        kept_at = inputs.data.folder / f"weights-{inputs.run_key}.txt"
        hash_reference = partial(reference_logps.weights_hash, kept_at=kept_at, is_rebuild=inputs.is_rebuild)
        with compat.replacing_model_hash(self.trl_class, hash_reference):
            super().__init__(inputs, **arguments)
        if self.is_fsdp_enabled and self.args.precompute_ref_log_probs:
            self.ref_model = None  # TRL frees only a reference that it has loaded itself.

    @classmethod
    def loss_types(cls) -> list[str]:
        """TRL names the valid types only in the field's help."""
        (field,) = (field for field in dataclasses.fields(cls.config_class) if field.name == "loss_type")
        return re.findall(r"`'(\w+)'`", field.metadata["help"])

    @classmethod
    def needs_reference(cls, config: RunConfig) -> bool:
        """Under FSDP, TRL precomputes with a reference, because the model itself is sharded only later."""
        return config.is_sharded or not config.args.get("precompute_ref_log_probs")

    @classmethod
    def reads_model_while_built(cls, config: RunConfig) -> bool:
        return bool(config.args.get("precompute_ref_log_probs"))

    def with_reference_logps(self, rows: Dataset, batch_size: int, compute: Callable[[Dataset], Dataset]) -> Dataset:
        numbered = self.numbered_eval_set if self.numbered_eval_set and self.numbered_eval_set[0] is rows else None
        folder, key = self.inputs.data.folder, digest(self.inputs.reference_key, batch_size)
        result = reference_logps.with_cached_values(self, rows.with_format(None), compute, folder, key)
        if numbered:
            self.numbered_eval_set = result, numbered[1]
        return result
