"""`tunefleet doctor`, on a real Redis and with stand-ins for NVIDIA's library and for a torch that has GPUs."""

import os
import re
import shutil
import socket
import sysconfig
from importlib import metadata
from types import SimpleNamespace

import pynvml
import pytest
from typer.testing import CliRunner

from support.nvml import CARDS, Card
from support.servers import running_redis
from tunefleet.cli import app
from tunefleet.doctor.storage import removes_at_logout
from tunefleet.fleet.local_record import running_fleet
from tunefleet_common.store import formats, layout
from tunefleet_common.system import nvidia_driver

PASSWORD = "hunter2hunter2"
GIB = 1 << 30


@pytest.fixture
def doctor(tmp_path, monkeypatch, gpu_machine):
    """What it prints, as one line, on a machine without a GPU, whose only programs are those in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia_driver, "ROOT", tmp_path)
    which = shutil.which
    monkeypatch.setattr(
        shutil,
        "which",
        lambda name, **options: which(name, **{"path": str(tmp_path)} | options),
    )

    def run(status=0, **variables):
        homes = {"TUNEFLEET_HOME": str(tmp_path / "home"), "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        environment = homes | gpu_machine([]) | variables
        result = CliRunner().invoke(app, ["doctor"], env=environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert PASSWORD not in result.output
        return " ".join(result.stdout.split())

    return run


def test_a_machine_without_gpus_has_only_warnings_and_is_left_as_it_was(doctor, tmp_path):
    said = doctor()
    assert "warning GPUs There is no NVIDIA GPU, so a fleet here trains on the CPU. If this is a container" in said
    assert "ok Redis A local fleet would start" in said
    assert "ok Libraries All" in said
    assert "0 problems" in said
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def gpus(doctor, gpu_machine, tmp_path, monkeypatch):
    """The doctor with four GPUs, and a torch whose build is for `cuda` and whose kernels do `kernel`."""
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path / "include"))

    def run(status=0, cuda="13.0", kernel="return self", **variables):
        (tmp_path / "torch.py").write_text(
            f"import types\n__version__ = '2.13.0'\nversion = types.SimpleNamespace(cuda={cuda!r})\n"
            "cuda = types.SimpleNamespace(is_available=lambda: True)\n"
            f"class ones:\n def __init__(self, *_, device): pass\n def item(self): pass\n def add(self, _): {kernel}\n"
        )
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        variables = gpu_machine() | {"CC": "cc"} | variables
        return doctor(status, PYTHONPATH=path, PYTHONDONTWRITEBYTECODE="1", **variables)

    return run


def test_free_and_busy_gpus_are_told_apart(gpus):
    said = gpus(CUDA_VISIBLE_DEVICES="1,2")
    assert "A fleet would take GPU 2 (Stand-in, 80GB), within CUDA_VISIBLE_DEVICES=1,2." in said
    assert "warning GPUs Something computes on GPU 1" in said
    assert "torch 2.13.0, with CUDA 13.0, computes on GPU 2" in said


def test_nothing_is_computed_on_a_busy_gpu(gpus):
    said = gpus(kernel="raise RuntimeError", CUDA_VISIBLE_DEVICES="1")
    assert "finds none free" in said
    assert "sees GPU 1" in said


def test_a_missing_compiler_is_a_problem(gpus):
    assert "problem GPUs There is no C compiler" in gpus(CC="", status=1)
    assert "no C compiler" not in gpus(CC="cc")


def test_a_missing_python_header_is_a_problem(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"problem GPUs There is no {tmp_path}/Python.h, with which Triton builds" in gpus(status=1)
    (tmp_path / "Python.h").touch()
    assert "Python.h" not in gpus()


def test_a_missing_cpp_compiler_is_a_warning(doctor, tmp_path):
    assert "warning Compiler There is no g++, which args.torch_compile needs" in doctor(CXX=None)
    (tmp_path / "g++").touch(mode=0o755)
    assert f"ok Compiler args.torch_compile would use {tmp_path}/g++" in doctor(CXX=None)
    assert "There is no clang++" in doctor(CXX="clang++")


@pytest.mark.parametrize(
    ("driver_cuda", "capabilities", "advice"),
    [
        (13020, ["9.0"], "CUDA 13.2 and compute capability 9.0, install the build cu130."),
        (12020, ["8.0"], "make setup TORCH_BACKEND=cu126 For the image: put TORCH_BACKEND=cu126 into deploy/.env"),
        (12020, ["8.9"], "--torch-backend cu126 --reinstall-package torch 'torch<2.15,>=2.11'"),
        (13000, ["7.0", "8.6"], "capability 7.0 and 8.6, install the build cu126."),
        (12080, ["12.0"], "install the build cu128, which ends with torch 2.11."),
        (11080, ["8.0"], "supports only CUDA 11.8, which is too old. Update it to version 525 or later."),
        (13000, ["7.0", "10.0"], "No build of torch that tunefleet takes has code for compute capability 7.0 and 10.0"),
        (13000, ["3.7"], "No build of torch that tunefleet takes has code for compute capability 3.7"),
        (13000, [""], "Install a CUDA build of torch that suits the card"),
    ],
)
def test_the_build_of_torch_that_suits_the_driver_and_the_cards_is_named(
    gpus, gpu_machine, driver_cuda, capabilities, advice
):
    cards = [Card(f"GPU-{number}", capability=capability) for number, capability in enumerate(capabilities)]
    assert advice in gpus(1, kernel="raise RuntimeError", **gpu_machine(cards, cuda=driver_cuda))


def test_torch_is_tried_on_each_kind_of_gpu(gpus, gpu_machine):
    cards = [Card("GPU-new"), Card("GPU-new-too"), Card("GPU-old", capability="7.0")]
    kernel = "assert __import__('os').environ['CUDA_VISIBLE_DEVICES'] == 'GPU-new'; return self"
    said = gpus(1, kernel=kernel, **gpu_machine(cards))
    assert "computes on GPU 0" in said
    assert said.count("torch cannot use") == said.count("torch cannot use GPU 2") == 1


@pytest.mark.gpu
def test_torch_computes_on_the_real_gpu(new_fleet):
    fleet = new_fleet(CUDA_VISIBLE_DEVICES=os.environ["CUDA_VISIBLE_DEVICES"])
    assert re.search(r"ok +GPUs +torch .* (computes on|sees) GPU", fleet.cli("doctor").stdout)


@pytest.mark.parametrize(
    ("status", "options", "message"),
    [
        (0, {"CUDA_VISIBLE_DEVICES": ""}, "hides all GPUs"),
        (1, {"CUDA_VISIBLE_DEVICES": "7"}, "problem GPUs CUDA_VISIBLE_DEVICES names '7'"),
        (1, {"cuda": None}, "built without CUDA, so it cannot use GPU 0 (Stand-in, 80GB). With a driver for CUDA"),
        (1, {"kernel": r"raise RuntimeError('no kernel image\nhint')"}, "80GB): RuntimeError: no kernel image With a"),
    ],
)
def test_gpus_that_cannot_be_used_are_explained(gpus, status, options, message):
    assert message in gpus(status, **options)


def test_a_broken_driver_is_a_problem(gpus, gpu_machine):
    said = gpus(1, **gpu_machine(init=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert "problem GPUs The GPUs cannot be used: NVIDIA's loaded driver and its library differ in version" in said


def test_a_lost_gpu_is_a_problem_and_the_others_are_checked(gpus, gpu_machine):
    said = gpus(1, **gpu_machine([Card("GPU-lost", handle_error=pynvml.NVML_ERROR_GPU_IS_LOST), CARDS[2]]))
    assert "problem GPUs GPU 0 cannot be used: the driver says 'GPU is lost'" in said
    assert "computes on GPU 1" in said


@pytest.mark.parametrize(
    ("total", "free", "status", "variables", "messages"),
    [
        (
            64 << 20,
            64 << 20,
            0,
            {},
            ["the budget is 48.0 MiB. That is Docker's default", "--shm-size", "only 56.0 MiB"],
        ),
        (2 * GIB, 2 * GIB, 0, {"TUNEFLEET_SHM_BUDGET": "3GiB"}, ["TUNEFLEET_SHM_BUDGET asks for 3.0 GiB"]),
        (99 * GIB, 1 << 20, 1, {}, ["is on a full disk. Free some space, or set TUNEFLEET_STORE", "left there"]),
    ],
)
def test_too_little_room_is_reported(doctor, monkeypatch, total, free, status, variables, messages):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=free))
    said = doctor(status, **variables)
    assert [message for message in messages if message not in said] == []


def test_folders_of_the_wrong_kind_are_reported(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    said = doctor(1, TUNEFLEET_SHM_DIR=str(tmp_path / "file"), TUNEFLEET_STORE=str(tmp_path / "file" / "store"))
    assert "file cannot be written. Set TUNEFLEET_SHM_DIR" in said
    assert "store, cannot be written" in said
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=tmp_path, fstype="tmpfs")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    said = doctor()
    assert "/dev/shm is on ext4, not a tmpfs" in said
    assert "store is in memory" in said


@pytest.mark.parametrize(
    ("files", "uid", "removes"),
    [
        ({}, 1000, True),
        ({}, 0, False),
        ({"var/lib/systemd/linger/kim": ""}, 1000, False),
        ({"etc/systemd/logind.conf": "#RemoveIPC=no"}, 1000, False),
        ({"etc/systemd/logind.conf": "#RemoveIPC=no\nRemoveIPC=yes"}, 1000, True),
        ({"etc/systemd/logind.conf": "RemoveIPC=yes", "etc/systemd/logind.conf.d/a.conf": "RemoveIPC=no"}, 1000, False),
    ],
)
def test_remove_ipc_is_read_as_logind_reads_it(tmp_path, files, uid, removes):
    assert not removes_at_logout(tmp_path, uid, "kim")
    for name, text in (files | {"run/systemd/system/unit": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert removes_at_logout(tmp_path, uid, "kim") == removes


def test_a_redis_of_the_users_is_checked_and_left_as_it_was(doctor, tmp_path):
    with running_redis(tmp_path, "--maxmemory-policy", "allkeys-lru") as (url, redis):
        redis.config_set("requirepass", PASSWORD)
        right = url.replace("://", f"://:{PASSWORD}@")
        said = doctor(1, TUNEFLEET_REDIS_URL=right)
        assert f"ok Redis {url} answers, version" in said
        assert "warning Redis appendonly is no" in said
        assert "problem Redis maxmemory-policy is allkeys-lru" in said

        redis.config_set("maxmemory-policy", "noeviction")
        redis.config_set("appendonly", "yes")
        assert "appendfsync is everysec" in doctor(TUNEFLEET_REDIS_URL=f"{url}?password={PASSWORD}")
        assert "refuses the login" in doctor(1, TUNEFLEET_REDIS_URL=f"{url}?password={PASSWORD}x")
        assert redis.keys() == []

        redis.config_set("appendonly", "no")
        redis.execute_command("ACL", "SETUSER", "default", "-config", "-info")
        assert "It forbids CONFIG" in doctor(TUNEFLEET_REDIS_URL=right)
        redis.set(formats.RECORDS_KEY, formats.RECORDS + 1)
        assert "Upgrade tunefleet" in doctor(1, TUNEFLEET_REDIS_URL=right)
    assert "cannot be used" in doctor(1, TUNEFLEET_REDIS_URL=right)


@pytest.mark.parametrize("variable", ["TUNEFLEET_REDIS_URL", "TUNEFLEET_URL"])
@pytest.mark.parametrize("url", ["redis://:{}/x@127.0.0.1", "http://127.0.0.1:1/{}@127.0.0.1", "kim:{}@127.0.0.1"])
def test_a_malformed_url_is_not_shown(doctor, variable, url):
    assert f"{variable} is not a URL that can be used" in doctor(1, **{variable: url.format(PASSWORD)})


def test_a_missing_or_old_redis_is_a_problem(doctor, tmp_path, monkeypatch):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho Redis server v=6.0.16 sha=0\n")
    (tmp_path / "redis-server").chmod(0o755)
    assert "version 6.0.16, and tunefleet needs 6.2 or later" in doctor(1, PATH=str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert "needs redis-server or valkey-server on PATH. Install one" in doctor(1)


def test_a_running_fleet_is_checked(doctor, fleet):
    said = doctor(TUNEFLEET_HOME=str(fleet.home))
    assert "It has appendonly yes, appendfsync always and maxmemory-policy noeviction" in said
    assert "takes the token, and has 2 workers" in said
    url, token = running_fleet(fleet.home).url, (fleet.home / "token").read_text()
    assert "has 2 workers" in doctor(TUNEFLEET_URL=url, TUNEFLEET_TOKEN=token)
    assert "refused the token" in doctor(1, TUNEFLEET_URL=url, TUNEFLEET_TOKEN=PASSWORD)
    assert "There is no token" in doctor(1, TUNEFLEET_URL=url)


def test_a_controller_that_is_down_is_a_problem(doctor, closed_port):
    said = doctor(1, TUNEFLEET_URL=f"http://kim:{PASSWORD}@127.0.0.1:{closed_port}", TUNEFLEET_TOKEN="any")
    assert f"Cannot reach the controller at http://127.0.0.1:{closed_port}" in said


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_store_of_a_later_release_is_a_problem(doctor, tmp_path):
    (tmp_path / layout.FORMAT).write_text(str(formats.STORE + 1))
    assert "Upgrade tunefleet" in doctor(1, TUNEFLEET_STORE=str(tmp_path))


def test_libraries_are_held_to_the_distributions_requirements(doctor, monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: ["trl~=0.1.0", "absent-one", "absent-two; extra == 'dev'"])
    said = doctor(1)
    assert "and tunefleet needs ~=0.1.0. Run: pip install 'trl~=0.1.0'" in said
    assert "absent-one is not installed" in said
    assert "absent-two" not in said
