"""What training has changed in the model and its optimizer."""

import warnings
from typing import Any

import torch

from tunefleet_gpuworker.blueprint import may_change


def _optimizer(trainer: Any) -> torch.optim.Optimizer:
    return trainer.optimizer.optimizer  # Inside Accelerate's wrapper.


def _parameters(trainer: Any) -> dict[str, torch.nn.Parameter]:
    optimized = {id(parameter) for group in _optimizer(trainer).param_groups for parameter in group["params"]}
    return {name: parameter for name, parameter in trainer.model.named_parameters() if id(parameter) in optimized}


def _buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Buffers that belong in a saved model, such as running statistics, which change without a gradient."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set and may_change(buffer)
    }


def weights(trainer: Any) -> dict[str, torch.Tensor]:
    return _parameters(trainer) | _buffers(trainer.model)


def capture(trainer: Any) -> dict[str, Any]:
    optimizer, parameters, scaler = _optimizer(trainer), _parameters(trainer), trainer.accelerator.scaler
    return {
        "moments": {name: optimizer.state[p] for name, p in parameters.items() if p in optimizer.state},
        "groups": [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups],
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "schedule": trainer.lr_scheduler.state_dict(),
        "scaler": scaler and scaler.state_dict(),
    }


def copy_weights(model: torch.nn.Module, saved_weights: dict[str, torch.Tensor]) -> None:
    present = dict(model.named_parameters()) | _buffers(model)
    with torch.no_grad():
        for name, tensor in saved_weights.items():
            present[name].copy_(tensor)


def restore(trainer: Any, saved_weights: dict[str, torch.Tensor], saved: dict[str, Any]) -> None:
    """With no `groups` in `saved`, the run keeps its own learning rate, betas and schedule."""
    optimizer, parameters = _optimizer(trainer), _parameters(trainer)
    copy_weights(trainer.model, saved_weights)
    # `load_state_dict` would cast the moments to their parameter's dtype, which some optimizers keep them above.
    for name, moments in saved["moments"].items():
        optimizer.state[parameters[name]] = moments
        for key in moments.keys() & {"state1", "state2"} if getattr(optimizer, "is_paged", False) else ():
            # A paged optimizer's moments are in memory that CUDA moves on demand, which only it can allocate.
            moments[key] = optimizer.get_state_buffer(parameters[name], moments[key].dtype).copy_(moments[key])
    for name in saved["frozen"]:
        parameters[name].requires_grad_(False)
    if saved["groups"] is not None:
        for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
            group.update(values)
        trainer.lr_scheduler.load_state_dict(saved["schedule"])
    elif isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.LambdaLR):
        trainer.lr_scheduler.last_epoch = trainer.state.global_step - 1
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped yet.
            trainer.lr_scheduler.step()
    if saved["scaler"]:
        trainer.accelerator.scaler.load_state_dict(saved["scaler"])


def tensors(trainer: Any) -> list[torch.Tensor]:
    """All that the run holds in memory between steps."""
    moments = [value for state in _optimizer(trainer).state.values() for value in state.values()]
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", [])]
    models = [trainer.model, *(each for each in others if isinstance(each, torch.nn.Module))]
    return [*(parameter for model in models for parameter in model.parameters()), *filter(torch.is_tensor, moments)]


def paged_bytes(trainer: Any) -> int:
    """bitsandbytes never frees a paged optimizer's memory, so this much is lost when the run is closed."""
    return sum(tensor.nbytes for tensor in tensors(trainer) if getattr(tensor, "is_paged", False))
