"""Captures and restores a run's optimizer, learning-rate schedule and loss scaler."""

import copy
import ctypes
import warnings
from collections.abc import Mapping

import torch
from bitsandbytes.functional import GlobalPageManager
from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from tunefleet_common.errors import InputError
from tunefleet_gpuworker.state import galore_projectors, shards
from tunefleet_gpuworker.state.training_state import OptimizerAsBuilt, OptimizerState, StateDict

Named = dict[str, torch.nn.Parameter]

_ADALOMO_STATE = ("step_num", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col")
"""AdaLOMO keeps these as attributes, and nothing in `state`."""


def _merged(own: StateDict, parents_first: StateDict, parents_now: StateDict) -> StateDict:
    """A clone's settings: each is the parent's current value, unless the clone starts with another than the parent."""
    return own | {key: now for key, now in parents_now.items() if repr(own.get(key)) == repr(parents_first.get(key))}


def _weights_of(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class RunOptimizer:
    """Captures and restores the optimizer of one trainer."""

    _as_built: OptimizerAsBuilt

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        return self._trainer.optimizer.optimizer  # Inside Accelerate's wrapper.

    def _updaters(self) -> list[torch.optim.Optimizer]:
        """The optimizers that update the weights. A layerwise optimizer is a stand-in for one optimizer per weight."""
        optimizer = self._optimizer
        return (
            list(optimizer.optimizer_dict.values()) if isinstance(optimizer, LayerWiseDummyOptimizer) else [optimizer]
        )

    def parameters(self) -> list[torch.nn.Parameter]:
        return [weight for each in self._updaters() for weight in _weights_of(each)]

    def _states(self) -> dict[torch.nn.Parameter, StateDict]:
        return {parameter: state for each in self._updaters() for parameter, state in each.state.items()}

    def moments(self) -> list[torch.Tensor]:
        values = [value for state in self._states().values() for value in state.values()]
        return [shards.local(value) for value in values if torch.is_tensor(value)]

    def _groups(self) -> list[StateDict]:
        return [{key: group[key] for key in group if key != "params"} for group in self._optimizer.param_groups]

    def note_as_built(self) -> None:
        """Records the initial settings. Call this before any step or callback has changed them."""
        self._as_built = OptimizerAsBuilt(
            optimizer=type(self._optimizer).__name__,
            scheduler=type(self._trainer.lr_scheduler).__name__,
            groups=copy.deepcopy(self._groups()),
            schedule=copy.deepcopy(self._trainer.lr_scheduler.state_dict()),
        )

    def capture(self, parameters: Named) -> OptimizerState:
        optimizer = self._optimizer
        moments = {id(parameter): galore_projectors.to_values(state) for parameter, state in self._states().items()}
        attributes = _ADALOMO_STATE if type(optimizer).__name__ == "AdaLomo" else ()
        scaler = self._trainer.accelerator.scaler
        return OptimizerState(
            moments={name: moments[id(each)] for name, each in parameters.items() if id(each) in moments},
            groups=self._groups(),
            schedule=self._trainer.lr_scheduler.state_dict(),
            scaler=scaler and scaler.state_dict(),
            attributes={name: getattr(optimizer, name) for name in attributes},
            as_built=self._as_built,
        )

    def members(self, parameters: Named) -> list[list[str]]:
        """The parameters' names in each group. A callback may change the groups."""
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

    def restore(self, saved: OptimizerState, parameters: Named) -> None:
        optimizer, scheduler = self._optimizer, self._trainer.lr_scheduler
        groups, schedule = self._settings_of_clone(saved) if saved.is_changed else (saved.groups, saved.schedule)
        self._restore_moments(saved.moments, parameters)
        vars(optimizer).update(saved.attributes)
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)
        scheduler.load_state_dict(schedule)
        if saved.is_changed and isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            # Recompute the learning rate with the clone's own schedule. Under fp16, a skipped step is not counted.
            scheduler.last_epoch = (scheduler.last_epoch or self._trainer.state.global_step) - 1
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped yet.
                scheduler.step()
        if saved.scaler and self._trainer.accelerator.scaler:
            self._trainer.accelerator.scaler.load_state_dict(saved.scaler)

    def _settings_of_clone(self, saved: OptimizerState) -> tuple[list[StateDict], StateDict]:
        """The parameter groups and the schedule with which a changed clone goes on."""
        groups, schedule, parents = self._groups(), self._trainer.lr_scheduler.state_dict(), saved.as_built
        if parents is None:
            return groups, schedule
        if (kind := self._as_built["optimizer"]) != parents["optimizer"]:
            raise InputError(
                f"The clone has the optimizer {kind}, and its parent had {parents['optimizer']}. "
                "Start it from 'weights'."
            )
        if parents["scheduler"] != self._as_built["scheduler"] or len(parents["groups"]) != len(groups):
            return groups, schedule
        merged_groups = list(map(_merged, groups, parents["groups"], saved.groups))
        return merged_groups, _merged(schedule, parents["schedule"], saved.schedule)

    def _restore_moments(self, saved: Mapping[str, StateDict], parameters: Named) -> None:
        """Avoids `load_state_dict`, which casts moments to their parameter's dtype. Some optimizers keep more bits."""
        updater_of = {id(weight): each for each in self._updaters() for weight in _weights_of(each)}
        for name in [name for name in saved if id(parameters[name]) in updater_of]:  # A clone may train fewer weights.
            optimizer = updater_of[id(parameters[name])]
            values = shards.restored(saved[name], [parameters[name]])
            moments = optimizer.state[parameters[name]] = galore_projectors.from_values(values, parameters[name].device)
            for key in moments.keys() & {"state1", "state2"} if getattr(optimizer, "is_paged", False) else ():
                # A paged optimizer's moments are in CUDA managed memory, which only the optimizer can allocate.
                is_double = moments[key].shape != parameters[name].shape  # AdEMAMix keeps two averages in one tensor.
                allocate = optimizer._get_state_double_buffer if is_double else optimizer.get_state_buffer
                moments[key] = allocate(parameters[name], moments[key].dtype).copy_(moments[key])

    def move_to_gpu(self) -> None:
        """Moves moments that came from a CPU's snapshot. Only a fused optimizer keeps its step count on the GPU."""
        states = self._states()
        for group in [group for each in self._updaters() for group in each.param_groups]:
            for parameter in group["params"]:
                moments = states.get(parameter, {})
                for key, value in moments.items():
                    stays = getattr(value, "is_paged", False) or (key == "step" and not group.get("fused"))
                    if torch.is_tensor(value) and not stays:
                        moments[key] = value.to(parameter.device)

    def free_paged_moments(self) -> None:
        """Frees a paged optimizer's memory, which bitsandbytes allocates directly from CUDA and never frees."""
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
