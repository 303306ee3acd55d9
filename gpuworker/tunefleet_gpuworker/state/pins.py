"""The settings that a run takes from its first worker and keeps on every other, because they affect the results."""

from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version

import torch

from tunefleet_common.protocol.messages import Platform
from tunefleet_common.spec.config import RunConfig
from tunefleet_common.spec.functions import PYTHON
from tunefleet_gpuworker.process import hub_kernels, ranks

_LIBRARIES = ("tunefleet", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "bitsandbytes")


@dataclass(frozen=True)
class Pins:
    dtype: str
    bf16: bool
    threads: int
    swaps_layers: bool = hub_kernels.SWAPS_LAYERS
    """Whether Transformers may swap layers for kernels from the Hub."""
    kernels: hub_kernels.Commits = field(default_factory=dict)
    adds_dropped_tokens: bool = False
    """Whether the run adds the `additional_special_tokens` that Transformers drops. False in older snapshots."""
    repairs_chats: bool = False
    """Whether the run fits its messages to the chat template, leaves turns of weight 0 out of the loss, and stops at
    the template's end of turn when it generates for `metrics`. False in older snapshots."""

    @classmethod
    def of(cls, config: RunConfig) -> "Pins":
        """The pins of a run that starts on this worker. Call this on every rank: all get rank 0's pins."""
        on_gpu = torch.cuda.is_available()
        own = cls(
            dtype=config.model.dtype or ("auto" if on_gpu and config.is_base_frozen else "float32"),
            bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
            threads=torch.get_num_threads(),
            adds_dropped_tokens=True,
            repairs_chats=True,
        )
        if config.reproduces:
            recorded = config.reproduces.pins.model_dump(exclude_none=True)
            recorded["bf16"] = own.bf16 and recorded.get("bf16", True)  # This device may lack it.
            own = replace(own, **recorded)
        return ranks.from_leader(own)

    def with_loaded_kernels(self) -> "Pins":
        """Adds the commits of all loaded kernels. The libraries cache kernels per process, so any may be this run's."""
        return replace(self, kernels=hub_kernels.loaded() | self.kernels)


def platform() -> Platform:
    """The torch version and the device, which cannot be pinned and so are only recorded."""
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return Platform(torch=str(torch.__version__), device=device)


@cache
def environment() -> dict[str, str]:
    """All that is recorded with a model about this worker: its libraries' versions, and its kind of device."""
    here = platform()
    device = here.device if torch.cuda.is_available() else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {"device": device, "python": PYTHON, "torch": here.torch} | {name: version(name) for name in _LIBRARIES}
