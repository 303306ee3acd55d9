"""Caches the reference's log-probabilities that DPO and KTO compute before training, for all runs that get the same.

TRL keys its cache by the rows and the weights alone, though the batch size, the length limit and the precision count
too. Computing also draws random numbers, so a run that finds the values must still move its generators on.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import torch
import xxhash
from datasets import Dataset
from torch.utils.data import DataLoader, TensorDataset

from tunefleet_common.spec.config import OPTIMIZATION_ARGS, RunConfig
from tunefleet_common.spec.strict import digest
from tunefleet_common.system.files import replacing, write_atomically
from tunefleet_gpuworker.process import progress_signal, ranks
from tunefleet_gpuworker.process.random_state import RandomState, get_rng, is_same_rng, set_rng
from tunefleet_gpuworker.state.snapshot_files import read_values, write_values
from tunefleet_gpuworker.trainers import compat

_LOSS_ARGS = {
    "beta", "desirable_weight", "discopop_tau", "f_alpha_divergence_coef", "f_divergence_type", "label_smoothing",
    "loss_type", "loss_weights", "undesirable_weight",
}  # fmt: skip
_ADAPTER_SHAPE = {"r", "lora_alpha", "lora_dropout", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora"}
"""The new adapter is switched off for the reference."""


def deciding_config(config: RunConfig) -> RunConfig:
    """`config` without its seed, and without what is known to leave the values alone. Users' code may read anything."""
    if config.customizes_trainer:
        return config
    args = {key: value for key, value in config.args.items() if key not in {*OPTIMIZATION_ARGS, *_LOSS_ARGS, "seed"}}
    lora = config.lora and {key: value for key, value in config.lora.items() if key not in _ADAPTER_SHAPE}
    return config.model_copy(update={"args": args, "lora": lora})


def weights_hash(reference: torch.nn.Module, kept_at: Path, is_rebuild: bool) -> str:
    """A hash of the reference without a new adapter. A rebuild takes the one that the run's first build has kept."""
    if is_rebuild and kept_at.exists():
        return kept_at.read_text()
    weights = reference.state_dict().items()
    found = compat.hash_weights({name: each for name, each in weights if not _is_of_new_adapter(name)})
    if ranks.is_leader():
        write_atomically(kept_at, found.encode())
    return found


def _is_of_new_adapter(name: str) -> bool:
    """TRL copies a starting adapter under the name "ref"."""
    return ".lora_" in name and "default" in name.split(".")


def with_cached_values(
    trainer: compat.ReferenceHooks, rows: Dataset, compute: Callable[[Dataset], Dataset], folder: Path, key: str
) -> Dataset:
    """`key` is equal for runs that get the same values, but perhaps for their seed. Call this on every rank.

    Whether the seed matters, as it does with dropout, is seen from what the first computation draws.
    """
    content = ranks.from_leader(_rows_hash(rows, folder) if ranks.is_leader() else None)
    key, before = digest(content, key), get_rng()
    for_any_seed = folder / f"reference-{key}.txt"  # Names the values, if they hold for any seed.
    with ranks.entered_by_leader(partial(progress_signal.locked, for_any_seed.with_suffix(".lock"))):
        if name := ranks.from_leader(for_any_seed.exists() and for_any_seed.read_text()):
            compat.set_fingerprint(rows, name)
            result = compute(rows)
            set_rng(_after_a_loader(before))
            return result
        compat.set_fingerprint(rows, name := digest(key, trainer.args.seed))
        result, after = _with_generators(trainer, rows, compute, folder)
        if not ranks.on_any(not is_same_rng(after, _after_a_loader(before))) and ranks.is_leader():
            write_atomically(for_any_seed, name.encode())
    set_rng(after)
    return result


def _rows_hash(rows: Dataset, folder: Path) -> str:
    """By content. The rows' own fingerprint changes with any argument, since TRL's filters close over all of them."""
    if not (kept_at := folder / f"rows-{compat.fingerprint(rows)}.txt").exists():
        content = xxhash.xxh3_128(str(rows.column_names).encode())
        for table in rows.with_format("arrow").iter(batch_size=1000):
            progress_signal.beat()
            for batch in table.combine_chunks().to_batches():
                content.update(batch.serialize())
        write_atomically(kept_at, content.hexdigest().encode())
    return kept_at.read_text()


def _after_a_loader(state: RandomState) -> RandomState:
    """Any pass over a DataLoader draws a seed for its workers."""
    set_rng(state)
    iter(DataLoader(TensorDataset(torch.zeros(1))))
    return get_rng()


def _with_generators(
    trainer: compat.ReferenceHooks, rows: Dataset, compute: Callable[[Dataset], Dataset], folder: Path
) -> tuple[Dataset, RandomState]:
    """Also returns the generators as the computation left them, which may have been in an earlier build."""
    of_rank = f"-rank{ranks.own()}" if ranks.own() else ""
    generators_path = folder / f"generators-{compat.fingerprint(rows)}{of_rank}.safetensors"
    is_new = ranks.on_any(not generators_path.exists())
    if is_new and ranks.is_leader():  # A crash may have left values without their generators.
        for stale in folder.glob(f"{trainer.reference_logps_cache_name(rows)}*"):
            stale.unlink()
    ranks.wait_for_all()
    result = compute(rows)
    if is_new:
        with replacing(generators_path) as unfinished:
            write_values(unfinished, {}, get_rng())
    return result, cast(RandomState, read_values(generators_path)[1])
