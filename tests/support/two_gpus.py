"""Two GPUs for a group. On a machine with one, its two slots stand in for them.

NCCL refuses two ranks on one GPU unless it takes them for two machines, and then it connects them over loopback.
"""

import os

import torch

from support.inprocess import patching_workers
from tunefleet_common.system.devices import find_gpus, visible_gpus

_EACH_SLOT_AS_A_GPU = """
import json, os
worker = json.loads(sys.argv[1])
sys.argv[1] = json.dumps(worker | {"device_id": worker["id"], "slots": 1})
os.environ["NCCL_HOSTID"] = worker["id"]
"""


def fleet_options(folder, visible):
    """The options for `up`, and the variables for the fleet. `visible` is CUDA_VISIBLE_DEVICES, or None."""
    variables = {"CUDA_VISIBLE_DEVICES": visible}
    if len(visible_gpus(find_gpus({}), {} if visible is None else variables)) > 1:
        return ["--gpus", "all", "--workers", 2], variables
    return ["--gpus", "all", "--slots", 2], variables | patching_workers(folder, _EACH_SLOT_AS_A_GPU)


def share_one_gpu_under_torchrun():
    if torch.cuda.device_count() == 1:
        os.environ |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{os.environ['RANK']}"}
