"""Finds what a run cannot do on several devices: all that plain TRL cannot do under `torchrun`."""

from collections.abc import Iterator

from tunefleet_common.errors import Fault, excerpt
from tunefleet_common.spec import optimizers
from tunefleet_common.spec.batches import splits_batches, train_batch
from tunefleet_common.spec.config import ModelSpec, RunConfig
from tunefleet_common.spec.fsdp import fsdp_faults

_BACKENDS = ("nccl", "gloo")


def group_faults(config: RunConfig) -> Iterator[Fault]:
    if config.is_sharded:
        yield from fsdp_faults(config.args)
    if config.devices_per_run == 1:
        if config.is_sharded:
            problem = "this divides the model among a run's devices, and the run has one."
            yield Fault(("args", "fsdp"), f"{problem} Set devices_per_run to 2 or more, or remove this.")
        return
    yield from _optimizer(config)
    if (backend := config.args.get("ddp_backend")) not in (None, *_BACKENDS):
        problem = f"the fleet's workers talk over {' or '.join(_BACKENDS)}, and not over {excerpt(backend)}."
        yield Fault(("args", "ddp_backend"), f"{problem} Leave it out.")
    if splits_batches(config) and train_batch(config).per_device % config.devices_per_run:
        problem = f"split_batches divides this among {config.devices_per_run} devices. Use a multiple of that."
        yield Fault(("args", "per_device_train_batch_size"), problem)
    if config.is_sharded and _is_int8(config.model):
        key = ("quantization",) if config.model.quantization else ("kwargs", "quantization_config")
        yield Fault(("model", *key), "FSDP2 cannot shard int8 weights. Use nf4, or remove args.fsdp to train with DDP.")
    if config.is_sharded and _precomputes_with_its_own_model(config):
        problem = "TRL would run the whole model on each device for this, before it is sharded."
        yield Fault(("args", "precompute_ref_log_probs"), f"{problem} Remove this or args.fsdp, or name a reference.")


def _precomputes_with_its_own_model(config: RunConfig) -> bool:
    """An adapter's reference is its own base. A quantized base is whole on each device while it loads, in any case."""
    has_adapter = config.lora is not None or bool(config.model.adapter)
    uses_its_base = has_adapter and not (config.reference or config.model.is_quantized)
    return uses_its_base and bool(config.args.get("precompute_ref_log_probs"))


def _is_int8(model: ModelSpec) -> bool:
    options = model.kwargs.get("quantization_config")
    return model.quantization == "int8" or (isinstance(options, dict) and bool(options.get("load_in_8bit")))


def _optimizer(config: RunConfig) -> Iterator[Fault]:
    name = str(config.args.get("optim"))
    refused = optimizers.REFUSED_UNDER_FSDP if config.is_sharded else optimizers.REFUSED_UNDER_DDP
    if name in refused:
        where = "with args.fsdp" if config.is_sharded else "on several devices"
        yield Fault(("args", "optim"), f"{name} cannot train {where}, because {refused[name]}.")
