"""The options that choose a host's workers: `--workers`, `--gpus` and `--slots`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from tunefleet_common.system.devices import Device, choose_devices, find_gpus


@dataclass(frozen=True)
class WorkerOptions:
    """None stands for an option that was not given."""

    workers: int | None = None
    gpus: str | None = None
    slots: int | None = None

    def flags(self) -> list[str]:
        """The given options, as the supervisor's command line takes them."""
        return [f"--{name}={value}" for name, value in asdict(self).items() if value is not None]

    def devices(self, environment: Mapping[str, str], group_size: int) -> list[Device]:
        """The devices to take. With no GPU and no `workers`, there are enough CPU devices for `group_size` ranks."""
        found, slots = find_gpus(environment), 1 if self.slots is None else self.slots
        devices = choose_devices(found, environment, self.workers, self.gpus, slots)
        if self.workers is None and not devices[0].pin and len(devices) < group_size:
            return choose_devices(found, environment, group_size, self.gpus, slots)
        return devices
