"""What training has changed in the model and its optimizer."""

import ctypes
import math
import warnings
from typing import Any

import torch
from bitsandbytes.functional import GlobalPageManager

from tunefleet_gpuworker.blueprint import may_change

_Buffers = list[tuple[str, torch.nn.Module]]


def _modules_with_buffers(model: torch.nn.Module) -> _Buffers:
    return [(prefix, module) for prefix, module in model.named_modules() if module._buffers]


def _buffers(modules: _Buffers) -> dict[str, torch.Tensor]:
    """Buffers that belong in a saved model, such as running statistics, which change without a gradient."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set and may_change(buffer)
    }


def copy_weights(model: torch.nn.Module, saved_weights: dict[str, torch.Tensor]) -> None:
    present = dict(model.named_parameters()) | _buffers(_modules_with_buffers(model))
    with torch.no_grad():
        for name, tensor in saved_weights.items():
            present[name].copy_(tensor)


def flops_per_token(model: Any) -> int:
    """Each weight costs 2 forwards, 2 backwards, and 2 more if it is trained. Looking up an embedding costs nothing."""
    looked_up = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    free = set(map(id, looked_up)) - {id(getattr(model.get_output_embeddings(), "weight", None))}
    return sum(
        math.prod(getattr(getattr(weight, "quant_state", None), "shape", weight.shape))
        * (6 if weight.requires_grad else 4)
        for weight in model.parameters()
        if id(weight) not in free
    )


class Learned:
    """It walks the model once, since a walk through an adapted model takes as long as copying what it has learned."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimized: list[int] = []
        self._parameters: dict[str, torch.nn.Parameter] = {}
        self._modules = _modules_with_buffers(trainer.model)

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        return self._trainer.optimizer.optimizer  # Inside Accelerate's wrapper.

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]:
        optimized = [id(parameter) for group in self._optimizer.param_groups for parameter in group["params"]]
        if optimized != self._optimized:  # A callback may change them.
            self._optimized, wanted = optimized, set(optimized)
            self._parameters = {
                name: each for name, each in self._trainer.model.named_parameters() if id(each) in wanted
            }
        return self._parameters

    def weights(self) -> dict[str, torch.Tensor]:
        return self.parameters | _buffers(self._modules)

    @torch.no_grad()
    def is_finite(self) -> bool:
        """A norm is much quicker than a look at each value, but it can also overflow."""
        weights = list(self.parameters.values())
        return bool(torch.stack(torch._foreach_norm(weights)).isfinite().all()) or all(
            weight.isfinite().all() for weight in weights
        )

    def capture(self) -> dict[str, Any]:
        optimizer, parameters, scaler = self._optimizer, self.parameters, self._trainer.accelerator.scaler
        moments = {id(parameter): state for parameter, state in optimizer.state.items()}
        return {
            "moments": {name: moments[id(each)] for name, each in parameters.items() if id(each) in moments},
            "groups": [{key: group[key] for key in group if key != "params"} for group in optimizer.param_groups],
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "schedule": self._trainer.lr_scheduler.state_dict(),
            "scaler": scaler and scaler.state_dict(),
        }

    def restore(self, saved_weights: dict[str, torch.Tensor], saved: dict[str, Any]) -> None:
        """With no `groups` in `saved`, the run keeps its own learning rate, betas and schedule."""
        trainer, optimizer, parameters = self._trainer, self._optimizer, self.parameters
        copy_weights(trainer.model, saved_weights)
        # `load_state_dict` would cast the moments to their parameter's dtype, which some optimizers keep them above.
        for name, moments in saved["moments"].items():
            optimizer.state[parameters[name]] = moments
            for key in moments.keys() & {"state1", "state2"} if getattr(optimizer, "is_paged", False) else ():
                # A paged optimizer's moments are in memory that CUDA moves on demand, which only it can allocate.
                is_double = moments[key].shape != parameters[name].shape  # AdEMAMix keeps two averages in one.
                allocate = optimizer._get_state_double_buffer if is_double else optimizer.get_state_buffer
                moments[key] = allocate(parameters[name], moments[key].dtype).copy_(moments[key])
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

    def move_to_gpu(self) -> None:
        """For moments that were restored from a CPU's snapshot. Only a fused optimizer counts its steps on the GPU."""
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                moments = self._optimizer.state.get(parameter, {})
                for key, value in moments.items():
                    stays = getattr(value, "is_paged", False) or (key == "step" and not group.get("fused"))
                    if torch.is_tensor(value) and not stays:
                        moments[key] = value.to(parameter.device)

    def _moments(self) -> list[torch.Tensor]:
        return [value for state in self._optimizer.state.values() for value in state.values() if torch.is_tensor(value)]

    def updated_tensors(self) -> list[torch.Tensor]:
        """Those that the optimizer's step changes."""
        return [*self.parameters.values(), *self._moments()]

    def tensors(self) -> list[torch.Tensor]:
        """All that the run holds in memory between steps."""
        others = [getattr(self._trainer, "ref_model", None), *getattr(self._trainer, "reward_funcs", [])]
        models = [self._trainer.model, *(each for each in others if isinstance(each, torch.nn.Module))]
        return [*(parameter for model in models for parameter in model.parameters()), *self._moments()]

    def free_paged_moments(self) -> None:
        """bitsandbytes takes a paged optimizer's memory from CUDA itself, and never gives it back."""
        paged = {tensor.data_ptr() for tensor in self._moments() if getattr(tensor, "is_paged", False)}
        if not paged:
            return
        self._optimizer.state.clear()
        manager = GlobalPageManager.get_instance()
        manager.paged_tensors = [tensor for tensor in manager.paged_tensors if tensor.data_ptr() not in paged]
        # These calls fail only after a fault of the device, which ends the process anyway.
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuCtxSynchronize()
        for address in paged:
            driver.cuMemFree_v2(ctypes.c_void_p(address))
