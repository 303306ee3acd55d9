"""GPU discovery and pinning, with the real pynvml over a stand-in for NVIDIA's library."""

import os
from dataclasses import replace

import psutil
import pynvml
import pytest
import torch

from support.fleets import wait_until, write_spec
from support.nvml import CARDS, Card
from tunefleet.fleet.worker_options import WorkerOptions
from tunefleet_common.errors import FleetError, InputError
from tunefleet_common.system import nvidia_driver
from tunefleet_common.system.devices import Gpu, choose_devices, find_gpus

GPUS = [Gpu(str(index), card.uuid, card.name, card.busy, card.capability) for index, card in enumerate(CARDS)]
LOST = Card("GPU-lost", handle_error=pynvml.NVML_ERROR_GPU_IS_LOST)
CPU_ON_PURPOSE = "set CUDA_VISIBLE_DEVICES to an empty value"
PCI_CARD = "sys/bus/pci/devices/0000:01:00.0"
NVIDIA_CARD = {f"{PCI_CARD}/vendor": "0x10de\n", f"{PCI_CARD}/class": "0x030200\n"}


@pytest.fixture
def find(gpu_machine, tmp_path, monkeypatch):
    """`find_gpus` on a stand-in machine, whose file system holds only `files`."""
    monkeypatch.setattr(nvidia_driver, "ROOT", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "container", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)

    def run(cards=CARDS, init=0, files=None, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return find_gpus(os.environ | gpu_machine(cards, init=init) | variables)

    return run


def pins(found, gpus=None, **environment):
    return [device.pin for device in choose_devices(found, environment, None, gpus)]


def test_gpus_are_read_from_nvml(find):
    assert find() == GPUS


@pytest.mark.parametrize(
    ("init", "files", "message"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, {}, "differ in version, as after an update. Restart the machine"),
        (pynvml.NVML_ERROR_NO_PERMISSION, {}, "no permission .* access to /dev/nvidia"),
        (pynvml.NVML_ERROR_UNKNOWN, {}, "fails with 'Unknown Error'. Restart the container"),
        ("crash", {}, "ended with status -9"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, NVIDIA_CARD, "card at PCI address 0000:01:00.0, but .* modprobe nvidia"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, NVIDIA_CARD, "libnvidia-ml.so.1, is not installed"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, {"dev/nvidia0": "", ".dockerenv": ""}, "/dev/nvidia0, but .* toolkit"),
        (0, NVIDIA_CARD, "driver lists no GPU"),
    ],
)
def test_a_gpu_that_is_there_but_unusable_is_an_error(find, init, files, message):
    with pytest.raises(FleetError, match=f"{message}.*{CPU_ON_PURPOSE}"):
        find([], init, files)


def test_a_hanging_driver_is_an_error_and_leaves_no_process(find, monkeypatch):
    monkeypatch.setattr(nvidia_driver, "ANSWER_SECONDS", 1)
    before = set(psutil.Process().children())
    with pytest.raises(FleetError, match=f"no answer in 1 s.*{CPU_ON_PURPOSE}"):
        find(init="hang")
    assert psutil.wait_procs(set(psutil.Process().children()) - before, timeout=60)[1] == []


@pytest.mark.parametrize("init", [0, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({}, {}),
        (NVIDIA_CARD | {f"{PCI_CARD}/vendor": "0x8086\n"}, {}),
        (NVIDIA_CARD | {f"{PCI_CARD}/class": "0x060400\n"}, {}),
        (NVIDIA_CARD | {".dockerenv": "", "dev/nvidiactl": ""}, {}),
        (NVIDIA_CARD, {"KUBERNETES_SERVICE_HOST": "cluster"}),
    ],
    ids=["no card", "another maker's", "a bridge", "docker", "kubernetes"],
)
def test_a_machine_or_container_without_a_gpu_has_none(find, init, files, variables):
    assert find([], init, files, **variables) == []


def test_a_card_that_is_kept_for_a_virtual_machine_does_not_count(find, tmp_path):
    (tmp_path / PCI_CARD).mkdir(parents=True)
    (tmp_path / PCI_CARD / "driver").symlink_to("../../drivers/vfio-pci")
    assert find([], pynvml.NVML_ERROR_DRIVER_NOT_LOADED, NVIDIA_CARD) == []


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_asking_for_the_cpu_leaves_the_driver_alone(find, visible):
    assert find(init="crash", files=NVIDIA_CARD, CUDA_VISIBLE_DEVICES=visible) == []


@pytest.mark.parametrize("lost", [LOST, Card("GPU-lost", query_error=pynvml.NVML_ERROR_GPU_IS_LOST)])
@pytest.mark.parametrize(("gpus", "visible"), [(None, None), ("all", None), (None, "0,1"), (None, "GPU-lost,GPU-2222")])
def test_a_lost_gpu_is_named_and_the_others_are_used(find, caplog, lost, gpus, visible):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    (device,) = choose_devices(find([lost, CARDS[2]]), environment, None, gpus)
    assert device.pin == "1"
    assert device.environment({})["CUDA_VISIBLE_DEVICES"] == CARDS[2].uuid  # CUDA may now call this GPU 0.
    assert "GPU 0 cannot be used: the driver says 'GPU is lost'. Restart the machine" in caplog.text


def test_a_lost_gpu_is_an_error_if_it_is_asked_for_or_the_only_one(find):
    found = find([LOST, CARDS[2]])
    with pytest.raises(FleetError, match=r"GPU 0 cannot be used.*leave this GPU out of --gpus"):
        pins(found, "0,1")
    with pytest.raises(FleetError, match=f"GPU 0 cannot be used.*{CPU_ON_PURPOSE}"):
        pins(found, CUDA_VISIBLE_DEVICES="0")


def test_a_gpu_is_used_even_if_the_driver_tells_nothing_of_it(find):
    silent = replace(CARDS[1], query_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    garbled = replace(CARDS[2], name=os.fsdecode(b"\xf8\x95"))
    devices = choose_devices(find([silent, garbled]), {}, None, None)
    assert [device.description for device in devices] == ["GPU 0 (unnamed)", "GPU 1 (unnamed)"]
    assert [device.environment({})["CUDA_VISIBLE_DEVICES"] for device in devices] == ["0", garbled.uuid]


def test_each_mig_instance_is_a_device(find, caplog):
    instances = (Card("MIG-a"), Card("MIG-b", busy=True), Card("MIG-c"))
    found = find([Card("GPU-split", instances=instances), CARDS[2], Card("GPU-empty", instances=())])
    assert pins(found) == ["MIG-a", "MIG-c", "1"]
    assert "GPU 2 cannot be used: MIG is on, and there is no instance" in caplog.text
    assert pins(found, "0") == ["MIG-a", "MIG-b", "MIG-c"]
    assert pins(found, "MIG-b,1") == ["MIG-b", "1"]
    assert pins(found, CUDA_VISIBLE_DEVICES="MIG-c") == ["MIG-c"]


@pytest.mark.parametrize("command", ["up", "worker"])
def test_no_fleet_starts_on_a_broken_driver(new_fleet, gpu_machine, command):
    fleet = new_fleet(CUDA_VISIBLE_DEVICES=None, **gpu_machine(init=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "error: The GPUs cannot be used" in fleet.cli(command, expect=1).stderr


@pytest.mark.gpu
def test_the_driver_describes_the_gpu_as_torch_does():
    properties = torch.cuda.get_device_properties(0)
    (gpu,) = [gpu for gpu in find_gpus() if gpu.uuid.endswith(str(properties.uuid))]
    assert (gpu.capability, gpu.fault) == (f"{properties.major}.{properties.minor}", "")


@pytest.mark.parametrize(
    ("visible", "workers", "gpus", "chosen"),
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
def test_devices_are_chosen(visible, workers, gpus, chosen):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    devices = choose_devices(GPUS, environment, workers, gpus)
    assert [device.pin for device in devices] == chosen
    uuids = [GPUS[int(pin)].uuid if pin.isdigit() else pin for pin in chosen]
    assert [device.environment(environment)["CUDA_VISIBLE_DEVICES"] for device in devices] == uuids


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


def test_the_slots_of_all_devices_divide_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    assert [(device.threads, device.slots) for device in choose_devices([], {}, 2, None, slots=3)] == [(2, 3)] * 2
    assert [(device.threads, device.slots) for device in choose_devices(GPUS, {}, None, "2", slots=4)] == [(3, 4)]


@pytest.mark.parametrize("slots", [0, -1, 17])
def test_a_number_of_slots_that_cannot_work_is_refused(slots):
    with pytest.raises(InputError, match="Ask for 1 to 16"):
        WorkerOptions(slots=slots).devices({"CUDA_VISIBLE_DEVICES": ""}, group_size=1)


def test_a_fleet_on_cpus_gets_enough_devices_for_its_largest_group_unless_told_otherwise(gpu_machine):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert len(WorkerOptions(slots=2).devices(no_gpu, group_size=3)) == 3
    assert len(WorkerOptions(workers=1).devices(no_gpu, group_size=3)) == 1
    assert [device.pin for device in WorkerOptions(gpus="2").devices(os.environ | gpu_machine(), 3)] == ["2"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in's GPUs must not be real ones")
def test_each_worker_is_pinned_to_its_gpu_and_takes_no_work_until_that_computes(new_fleet, gpu_machine, spec):
    fleet = new_fleet(workers=2, CUDA_VISIBLE_DEVICES="1,2,3", **gpu_machine())
    sweep = fleet.submit(spec)
    assert "No worker can train" in wait_until(lambda: fleet.sweep(sweep.name)["paused"])
    wait_until(lambda: all(worker["set_aside"] for worker in fleet.status()["workers"]))
    assert [worker["name"].rpartition(".")[2] for worker in fleet.status()["workers"]] == ["gpu2", "gpu3"]
    assert "set aside: torch" in fleet.cli("status").stdout
    assert "cannot compute on GPU" in fleet.cli("up", expect=1).stdout
    (run,) = fleet.sweep(sweep.name)["runs"]
    assert (run["state"], run["retries"], run["chunks"]) == ("waiting", 0, [])
    (supervisor,) = [each for each in fleet.processes() if "tunefleet_gpuworker" in each.cmdline()]
    parents = supervisor.children()
    assert {parent.environ()["CUDA_VISIBLE_DEVICES"] for parent in parents} == {CARDS[2].uuid, CARDS[3].uuid}
    for parent in parents:  # Importing the libraries above torch would start CUDA, which a fork cannot inherit.
        assert not any("tokenizers" in mapping.path for mapping in parent.memory_maps())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in's GPUs must not be real ones")
def test_run_ends_with_an_error_when_no_gpu_of_its_own_fleet_computes(new_fleet, gpu_machine, spec, tmp_path):
    fleet = new_fleet(CUDA_VISIBLE_DEVICES="2", **gpu_machine())
    assert "error: No worker can train. torch" in fleet.cli("run", write_spec(tmp_path, spec), expect=1).stderr
    fleet.assert_nothing_left()
