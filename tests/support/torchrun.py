"""Plain TRL under real torchrun. One launch trains many specs, since starting the ranks takes longest."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

from support.fleets import free_port
from support.plain import Outcome, by_step, read_weights, train, without_timings
from support.two_gpus import share_one_gpu_under_torchrun


def torchrun(ranks, module, *arguments, gpus=""):
    """Runs the module on each rank, and returns the output. `gpus` is CUDA_VISIBLE_DEVICES, or None for all."""
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={ranks}"]
    command = [sys.executable, "-m", "torch.distributed.run", *place, "-m", module, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": gpus}
    environment = {name: value for name, value in environment.items() if value is not None}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr[-20000:]
    return result.stdout


def plain_trl_on(ranks, specs, gpus=""):
    """The outcome of each of the specs, which are by name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "specs").write_bytes(cloudpickle.dumps(list(specs.values())))
        torchrun(ranks, "support.torchrun_rank", folder, "cpu" if gpus == "" else "cuda", gpus=gpus)
        return {name: _outcome(Path(folder, str(number))) for number, name in enumerate(specs)}


def _outcome(folder):
    history, evaluation = pickle.loads((folder / "logs").read_bytes())
    return Outcome(read_weights(folder), by_step(history), evaluation and without_timings(evaluation))


def train_all(folder, device):
    """Runs on each rank."""
    share_one_gpu_under_torchrun()
    for number, spec in enumerate(pickle.loads((folder / "specs").read_bytes())):
        logs = train(spec, device, folder / str(number))
        if os.environ["RANK"] == "0":
            (folder / str(number) / "logs").write_bytes(pickle.dumps(logs))
