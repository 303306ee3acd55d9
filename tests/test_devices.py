"""GPU discovery and pinning, with a stand-in for nvidia-smi."""

import os

import psutil
import pytest
import torch

from tunefleet_common.devices import Gpu, choose_devices, find_gpus
from tunefleet_common.errors import InputError

GPUS = [Gpu(str(n), f"GPU-{n}{n}{n}{n}-abcd", "Stand-in, 80GB", busy=n == 1) for n in range(4)]


@pytest.fixture
def stand_in(tmp_path):
    """A PATH on which nvidia-smi lists GPUS."""
    listing = "\\n".join(f"{gpu.index}, {gpu.uuid}, {gpu.name}" for gpu in GPUS)
    script = tmp_path / "nvidia-smi"
    script.write_text(
        f'#!/bin/sh\ncase "$1" in\n--query-gpu=index,uuid,name) printf "{listing}\\n";;\n'
        f"--query-compute-apps=gpu_uuid) echo {GPUS[1].uuid};;\n*) exit 2;;\nesac\n"
    )
    script.chmod(0o755)
    return f"{tmp_path}{os.pathsep}{os.environ['PATH']}"


def test_gpus_are_read_from_nvidia_smi(stand_in, monkeypatch):
    monkeypatch.setenv("PATH", stand_in)
    assert find_gpus() == GPUS


def test_there_is_no_gpu_without_nvidia_smi_or_its_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_gpus() == []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA-SMI has failed\nexit 9\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert find_gpus() == []


@pytest.mark.parametrize(
    ("visible", "workers", "gpus", "pins"),
    [
        (None, None, None, ["0", "2", "3"]),
        (None, 2, None, ["0", "2"]),
        (None, None, "1, 3", ["1", "3"]),
        (None, None, "all", ["0", "1", "2", "3"]),
        ("3,2", None, None, ["3", "2"]),
        ("GPU-2222", None, None, ["2"]),
        ("MIG-a,MIG-b", None, None, ["MIG-a", "MIG-b"]),
        ("2,-1,3", None, None, ["2"]),
        ("", 3, None, ["", "", ""]),
    ],
)
def test_devices_are_chosen(visible, workers, gpus, pins):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    devices = choose_devices(GPUS, environment, workers, gpus)
    assert [device.environment(environment)["CUDA_VISIBLE_DEVICES"] for device in devices] == pins


@pytest.mark.parametrize(
    ("found", "visible", "workers", "gpus", "message"),
    [
        (GPUS, None, 4, None, "only 0, 2, 3 can be taken"),
        (GPUS, "0,2", None, "3", "no GPU '3' to take. The visible GPUs are 0, 2"),
        (GPUS, "1", None, None, "Other processes compute on every visible GPU"),
        (GPUS, "7", None, None, "names '7', but the GPUs are 0, 1, 2, 3"),
        ([], None, None, "0", "No GPU is visible"),
        ([], None, 0, None, "1 or more"),
    ],
)
def test_a_choice_that_cannot_be_had_is_refused(found, visible, workers, gpus, message):
    with pytest.raises(InputError, match=message):
        choose_devices(found, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}, workers, gpus)


def test_cpu_workers_divide_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    assert [device.threads for device in choose_devices([], {}, 3, None)] == [4, 4, 4]
    assert [device.threads for device in choose_devices([], {"OMP_NUM_THREADS": "1"}, None, None)] == [1, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in's GPUs must not be real ones")
def test_each_worker_is_pinned_to_its_gpu_and_never_falls_back_to_the_cpu(new_fleet, stand_in, spec):
    fleet = new_fleet(workers=2, PATH=stand_in, CUDA_VISIBLE_DEVICES="1,2,3")
    (run,) = fleet.train(spec)["runs"]
    workers = fleet.wait_for_workers()
    assert [worker["name"].rpartition(".")[2] for worker in workers] == ["gpu2", "gpu3"]
    assert [psutil.Process(worker["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["2", "3"]
    assert "Install a CUDA build of torch" in run["error"]
    for worker in workers:  # Importing the libraries above torch would start CUDA, which a fork cannot inherit.
        parent = psutil.Process(worker["pid"]).parent()
        assert not any("tokenizers" in mapping.path for mapping in parent.memory_maps())
