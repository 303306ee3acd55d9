"""A program that prints, as JSON, what NVIDIA's management library says of the driver and its GPUs.

A call to that library can hang for ever, so `nvidia_driver.py` runs this program under a time limit.
"""

import json
from collections.abc import Callable
from typing import Any

import pynvml

_DEAD_GPU = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

GpuFields = dict[str, Any]
"""The fields of a `nvidia_driver.Gpu`. Importing that class would slow this program down."""


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None if the query fails on a GPU that works, as many do under WSL, in containers and with old drivers."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _DEAD_GPU:
            raise
        return None
    except UnicodeDecodeError:  # Some drivers for WSL garble a GPU's name.
        return None


def _describe(handle: Any) -> GpuFields:
    return {
        "uuid": _optional(pynvml.nvmlDeviceGetUUID, handle) or "",
        "name": _optional(pynvml.nvmlDeviceGetName, handle) or "unnamed",
        "busy": bool(_optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)),
    }


def _mig_instances(handle: Any) -> list[GpuFields]:
    places = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    handles = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places]
    instances = [_describe(instance) for instance in handles if instance is not None]
    return [instance | {"index": instance["uuid"]} for instance in instances if instance["uuid"]]


def _read_gpu(index: int) -> list[GpuFields]:
    """The GPU, or under MIG its instances, since CUDA then computes only on an instance."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = ".".join(map(str, _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or ()))
    gpu = _describe(handle) | {"index": str(index), "capability": capability}
    mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)  # The current mode, and the mode after a reset.
    if not mig_modes or mig_modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [gpu]
    if instances := _mig_instances(handle):
        return [instance | {"parent": str(index), "capability": capability} for instance in instances]
    return [gpu | {"fault": "MIG is on, and there is no instance. Create an instance, or turn MIG off."}]


def _read_gpu_or_fault(index: int) -> list[GpuFields]:
    try:
        return _read_gpu(index)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            fix = "Give this user access to its file in /dev."
        else:
            fix = "Restart the machine. `dmesg` may name the cause."
        return [{"index": str(index), "uuid": "", "name": "unnamed", "fault": f"the driver says '{error}'. {fix}"}]


def _read_driver() -> dict[str, Any]:
    pynvml.nvmlInit()
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)  # 12040 stands for 12.4.
    return {
        "version": _optional(pynvml.nvmlSystemGetDriverVersion) or "",
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
        "gpus": [gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _read_gpu_or_fault(index)],
    }


if __name__ == "__main__":
    try:
        answer = _read_driver()
    except pynvml.NVMLError as failure:
        answer = {"error": type(failure).__name__.removeprefix("NVMLError_"), "message": str(failure)}
    print(f"\n{json.dumps(answer)}")
