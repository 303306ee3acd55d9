"""A run's optimizer, schedule and loss scaler, as a snapshot holds them."""

import copy
import ctypes
import warnings
from typing import Any

import torch
from bitsandbytes.functional import GlobalPageManager
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from tunefleet_common.errors import InputError
from tunefleet_gpuworker.state import projectors

Named = dict[str, torch.nn.Parameter]

_ADALOMO_STATE = ("step_num", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col")
"""AdaLOMO keeps these as attributes, and nothing in `state`."""


def _merged(own: dict[str, Any], parents_first: dict[str, Any], parents_now: dict[str, Any]) -> dict[str, Any]:
    """A clone takes each value where its parent has brought it, unless the clone was given another to start with."""
    return own | {key: now for key, now in parents_now.items() if repr(own.get(key)) == repr(parents_first.get(key))}


def _weights_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class OptimizerState:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._as_built: dict[str, Any] = {}

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        return self._trainer.optimizer.optimizer  # Inside Accelerate's wrapper.

    def _updaters(self) -> list[torch.optim.Optimizer]:
        """The optimizers that update the weights. A layerwise optimizer only stands in for one for each weight."""
        optimizer = self._optimizer
        return (
            list(optimizer.optimizer_dict.values()) if isinstance(optimizer, LayerWiseDummyOptimizer) else [optimizer]
        )

    def parameters(self) -> list[torch.nn.Parameter]:
        return [weight for each in self._updaters() for weight in _weights_of(each)]

    def _states(self) -> dict[torch.nn.Parameter, dict[str, Any]]:
        return {parameter: state for each in self._updaters() for parameter, state in each.state.items()}

    def moments(self) -> list[torch.Tensor]:
        return [value for state in self._states().values() for value in state.values() if torch.is_tensor(value)]

    def _settings(self) -> dict[str, Any]:
        groups = [{key: group[key] for key in group if key != "params"} for group in self._optimizer.param_groups]
        return {"groups": groups, "schedule": self._trainer.lr_scheduler.state_dict()}

    def note_as_built(self) -> None:
        """Call it before any step or callback has changed the settings."""
        kinds = {"optimizer": type(self._optimizer).__name__, "scheduler": type(self._trainer.lr_scheduler).__name__}
        self._as_built = copy.deepcopy(self._settings()) | kinds

    def capture(self, parameters: Named) -> dict[str, Any]:
        optimizer = self._optimizer
        moments = {id(parameter): projectors.to_values(state) for parameter, state in self._states().items()}
        attributes = _ADALOMO_STATE if type(optimizer).__name__ == "AdaLomo" else ()
        scaler = self._trainer.accelerator.scaler
        return self._settings() | {
            "moments": {name: moments[id(each)] for name, each in parameters.items() if id(each) in moments},
            "attributes": {name: getattr(optimizer, name) for name in attributes},
            "scaler": scaler and scaler.state_dict(),
            "as_built": self._as_built,
        }

    def members(self, parameters: Named) -> list[list[str]]:
        """The names in each group, which a callback may change."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        return [[names.get(id(each), "") for each in group["params"]] for group in self._optimizer.param_groups]

    def set_members(self, members: list[list[str]], parameters: Named) -> None:
        groups = self._optimizer.param_groups
        if len(members) != len(groups):
            raise InputError(
                "A callback has changed the number of the optimizer's groups, so the run cannot go on from a snapshot. "
                "Make all the groups before training begins, and freeze weights with requires_grad."
            )
        for group, present, saved in zip(groups, self.members(parameters), members, strict=True):
            if present != saved:
                group["params"] = [parameters[name] for name in saved]

    def restore(self, saved: dict[str, Any], parameters: Named) -> None:
        """With `is_changed` in `saved`, the run is a clone whose optimizer or schedule may differ from its parent's."""
        optimizer, scheduler = self._optimizer, self._trainer.lr_scheduler
        if saved.get("is_changed"):
            saved = saved | self._settings_of_clone(saved)
        self._restore_moments(saved["moments"], parameters)
        vars(optimizer).update(saved.get("attributes", {}))
        for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
            group.update(values)
        scheduler.load_state_dict(saved["schedule"])
        if saved.get("is_changed") and isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            # Its own function of the step gives the learning rate. Under fp16, a skipped step is not counted.
            scheduler.last_epoch = (scheduler.last_epoch or self._trainer.state.global_step) - 1
            with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped yet.
                scheduler.step()
        if saved["scaler"] and self._trainer.accelerator.scaler:
            self._trainer.accelerator.scaler.load_state_dict(saved["scaler"])

    def _settings_of_clone(self, saved: dict[str, Any]) -> dict[str, Any]:
        own, parents = self._settings(), saved.get("as_built")
        if parents is None:  # A snapshot of format 1.
            return own
        if (kind := self._as_built["optimizer"]) != parents["optimizer"]:
            raise InputError(
                f"The clone has the optimizer {kind}, and its parent had {parents['optimizer']}. "
                "Start it from 'weights'."
            )
        if parents["scheduler"] != self._as_built["scheduler"] or len(parents["groups"]) != len(own["groups"]):
            return own
        groups = list(map(_merged, own["groups"], parents["groups"], saved["groups"]))
        return {"groups": groups, "schedule": _merged(own["schedule"], parents["schedule"], saved["schedule"])}

    def _restore_moments(self, saved: dict[str, dict[str, Any]], parameters: Named) -> None:
        """`load_state_dict` would cast the moments to their parameter's dtype, and some optimizers keep more bits."""
        updater_of = {id(weight): each for each in self._updaters() for weight in _weights_of(each)}
        for name in [name for name in saved if id(parameters[name]) in updater_of]:  # A clone may train fewer weights.
            optimizer = updater_of[id(parameters[name])]
            moments = optimizer.state[parameters[name]] = projectors.from_values(saved[name], parameters[name].device)
            for key in moments.keys() & {"state1", "state2"} if getattr(optimizer, "is_paged", False) else ():
                # A paged optimizer's moments are in memory that CUDA moves on demand, which only it can allocate.
                is_double = moments[key].shape != parameters[name].shape  # AdEMAMix keeps two averages in one.
                allocate = optimizer._get_state_double_buffer if is_double else optimizer.get_state_buffer
                moments[key] = allocate(parameters[name], moments[key].dtype).copy_(moments[key])

    def move_to_gpu(self) -> None:
        """For moments that were restored from a CPU's snapshot. Only a fused optimizer counts its steps on the GPU."""
        states = self._states()
        for group in [group for each in self._updaters() for group in each.param_groups]:
            for parameter in group["params"]:
                moments = states.get(parameter, {})
                for key, value in moments.items():
                    stays = getattr(value, "is_paged", False) or (key == "step" and not group.get("fused"))
                    if torch.is_tensor(value) and not stays:
                        moments[key] = value.to(parameter.device)

    def free_paged_moments(self) -> None:
        """bitsandbytes takes a paged optimizer's memory from CUDA itself, and never gives it back."""
        paged = {tensor.data_ptr() for tensor in self.moments() if getattr(tensor, "is_paged", False)}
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
