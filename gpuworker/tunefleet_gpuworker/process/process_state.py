"""Captures and restores the process-wide state of a run, so that runs can take turns in one process."""

import copy
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import transformers
from bitsandbytes.optim import GlobalOptimManager

from tunefleet_gpuworker.process import user_modules
from tunefleet_gpuworker.process.random_state import RandomState, get_rng, set_rng
from tunefleet_gpuworker.trainers import compat

_ACCELERATE = compat.accelerate_states()
_BACKENDS = (torch.backends, torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)
# bitsandbytes notes here, by their position in the optimizer, which parameters keep 32-bit moments.
_OVERRIDES = GlobalOptimManager.get_instance()


@dataclass(frozen=True)
class ProcessState:
    rng: RandomState
    accelerate: list[dict[str, Any]]
    threads: int
    deterministic: tuple[bool, bool]
    cudnn: tuple[bool, bool]
    fp32_precisions: list[str]
    default_dtype: torch.dtype
    optimizer_overrides: dict[str, Any]
    verbosity: int
    environment: dict[str, str]
    import_path: list[str]
    uploaded_modules: dict[str, ModuleType]

    @classmethod
    def capture(cls) -> "ProcessState":
        return cls(
            rng=get_rng(),
            accelerate=[dict(shared) for shared in _ACCELERATE],
            threads=torch.get_num_threads(),
            deterministic=(
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            cudnn=(torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
            fp32_precisions=[backend.fp32_precision for backend in _BACKENDS],
            default_dtype=torch.get_default_dtype(),
            optimizer_overrides={name: copy.copy(value) for name, value in vars(_OVERRIDES).items()},
            verbosity=transformers.logging.get_verbosity(),
            environment=dict(os.environ),
            import_path=list(sys.path),
            uploaded_modules=user_modules.loaded(),
        )

    def install(self) -> None:
        set_rng(self.rng)
        for shared, values in zip(_ACCELERATE, self.accelerate, strict=True):
            shared.clear()  # Each instance's __dict__ is this very dict, so it is refilled and not replaced.
            shared.update(values)
        torch.set_num_threads(self.threads)
        torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = self.cudnn
        for backend, precision in zip(_BACKENDS, self.fp32_precisions, strict=True):
            if backend.fp32_precision != precision:  # A backend that inherits its parent's precision keeps inheriting.
                backend.fp32_precision = precision
        torch.set_default_dtype(self.default_dtype)
        vars(_OVERRIDES).update({name: copy.copy(value) for name, value in self.optimizer_overrides.items()})
        # Transformers remembers that it has set the precision, and would not set it for the next run.
        transformers.utils.import_utils.enable_tf32.cache_clear()
        transformers.logging.set_verbosity(self.verbosity)
        for name in user_modules.loaded():
            del sys.modules[name]
        sys.modules.update(self.uploaded_modules)
        sys.path[:] = self.import_path
        if (present := dict(os.environ)) != self.environment:
            for name in present.keys() - self.environment.keys():
                del os.environ[name]
            os.environ.update(self.environment)
