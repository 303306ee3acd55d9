"""What the adapters share whose trainers compare the model with a reference on given answers: DPO and KTO."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any, cast

from datasets import Dataset

from tunefleet_common.spec.config import RunConfig, digest
from tunefleet_common.system.files import replacing
from tunefleet_gpuworker.process import progress_signal, ranks
from tunefleet_gpuworker.process.random_state import RandomState, get_rng, set_rng
from tunefleet_gpuworker.state.snapshot_files import read_values, write_values
from tunefleet_gpuworker.trainers import compat
from tunefleet_gpuworker.trainers.base import FleetInputs, FleetTrainer


class PreferenceTrainer(FleetTrainer, compat.ReferenceHooks):
    args_skipped_by_check = ("precompute_ref_log_probs",)
    args_for_long_prompts = MappingProxyType({"max_length": None})

    def __init__(self, inputs: FleetInputs, /, **arguments: Any) -> None:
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

    def with_reference_logps(self, rows: Dataset, compute: Callable[[Dataset], Dataset]) -> Dataset:
        """Computes the log-probabilities once for each configuration, and reads them from the data's cache after that.

        TRL keys that cache by the rows and the weights alone, though the batch size, the length limit and the
        precision count too. Computing also draws random numbers, so the generators are cached beside the values.
        """
        numbered = self.numbered_eval_set if self.numbered_eval_set and self.numbered_eval_set[0] is rows else None
        rows, folder = rows.with_format(None), self.inputs.data.folder
        key = digest(compat.fingerprint(rows), self.inputs.run_key)
        compat.set_fingerprint(rows, key)
        of_rank = f"-rank{ranks.own()}" if ranks.own() else ""
        generators_path = folder / f"generators-{key}{of_rank}.safetensors"
        with ranks.entered_by_leader(partial(progress_signal.locked, generators_path.with_suffix(".lock"))):
            is_new = ranks.on_any(not generators_path.exists())
            if is_new and ranks.is_leader():  # A crash may have left values without their generators.
                for stale in folder.glob(f"{self.reference_logps_cache_name(rows)}*"):
                    stale.unlink()
            ranks.wait_for_all()
            result = compute(rows)
            if is_new:
                with replacing(generators_path) as unfinished:
                    write_values(unfinished, {}, get_rng())
        _, generators = read_values(generators_path)
        set_rng(cast(RandomState, generators))
        if numbered:
            self.numbered_eval_set = result, numbered[1]
        return result
