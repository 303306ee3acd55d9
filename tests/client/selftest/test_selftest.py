"""`tunefleet selftest`, as a command, and the judges that must be able to fail."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch
from safetensors.torch import save_file

from support import ALL_CASES, ROOT
from support.fleets import Fleet, found, wait_until
from support.nvml import CARDS, Card
from tunefleet.fleet.local_record import socket_folder
from tunefleet.selftest import comparison, failures, verdicts
from tunefleet.selftest.checks import Checks
from tunefleet.selftest.failures import CheckFailed
from tunefleet.selftest.fleet import TrainedSweep
from tunefleet_common.system.devices import Device
from tunefleet_common.system.processes import is_running

SECRET = "hunter2hunter2"
FEW_CASES = """
import os, sys
if "tunefleet.selftest.job" in sys.orig_argv:
    from tunefleet.selftest import cases
    cases.METHODS, cases.PRECISIONS = ["lora"], {"fp32": "float32"}
    cases.TRAINERS = {name: cases.TRAINERS[name] for name in ("sft", "dpo", "grpo")}
"""
ONLY_SFT_IN_EVERY_WAY = """
import sys
if "tunefleet.selftest.job" in sys.orig_argv:
    from tunefleet.selftest import cases
    cases._TRIED_IN_EVERY_WAY = ["sft"]
"""
NO_PYTHON_HEADER = """
import os, sysconfig

os.environ["CC"], get_path = "cc", sysconfig.get_path
sysconfig.get_path = lambda name, *rest, **named: "/nowhere" if name == "include" else get_path(name, *rest, **named)
"""

SABOTAGE = """
    honest_sweep, honest_function = cases.sweep_of, cases.function

    def sweep_of(name, specs, chunks):
        if name == "dpo killed":
            specs[0]["args"] = specs[0]["args"] | {"learning_rate": 5.001e-3}
        return honest_sweep(name, specs, chunks)

    def function(name):
        return "sitecustomize:crash" if name == "distinct_letters" else honest_function(name)

    cases.sweep_of, cases.function = sweep_of, function

    from tunefleet.selftest import checks
    checks.Checks.slots = lambda _: []  # This would take a further fleet.

def crash(**_):
    os.kill(os.getpid(), 9)
"""
"""The fleet trains one DPO run a little differently, and GRPO crashes the process of plain TRL."""


class User:
    """Has settings that would break any fleet which heeded them, and folders that must stay empty."""

    def __init__(self, root):
        self.root = root
        self.empty = {name: root / name.lower() for name in ("HOME", "TMPDIR", "HF_HOME", "TUNEFLEET_SHM_DIR")}
        for folder in self.empty.values():
            folder.mkdir()
        (root / ".env").write_text(f"TUNEFLEET_STORE={root / 'home' / 'store'}\nTUNEFLEET_SHM_BUDGET=much\n")
        self.variables = {name: str(folder) for name, folder in self.empty.items()} | {
            "TUNEFLEET_REDIS_URL": f"unix://{root}/absent.sock?password={SECRET}",
            "HF_TOKEN": SECRET,
            "HF_HUB_OFFLINE": "1",
            "CI": "true",
            "SELFTEST_USER": str(root),
        }

    def shell(self, site_code="", **variables):
        """Runs commands. Each Python process first runs `site_code`."""
        (self.root / "site").mkdir(exist_ok=True)
        (self.root / "site" / "sitecustomize.py").write_text(site_code)
        path = os.pathsep.join(filter(None, [str(self.root / "site"), os.environ.get("PYTHONPATH")]))
        variables = self.variables | {"PYTHONPATH": path} | variables
        return Fleet(self.root / "home" / "fleet", None, shm=self.empty["TUNEFLEET_SHM_DIR"], **variables)

    def selftest(self, *options, status=0, **shell_options):
        result = self.shell(**shell_options).cli("selftest", *options, expect=status, cwd=self.root, seconds=1800)
        assert SECRET not in result.stdout + result.stderr
        self.assert_nothing_left()
        return result.stdout

    def processes(self):
        """Redis overwrites its environment, so it is known by its folder."""
        everyone = psutil.process_iter(["environ", "cwd"])
        return [
            process
            for process in everyone
            if (process.info["environ"] or {}).get("SELFTEST_USER") == str(self.root)
            or (process.info["cwd"] or "").startswith(str(self.root))
        ]

    def assert_nothing_left(self):
        assert [process.cmdline() for process in self.processes() if is_running(process)] == []
        assert [path for folder in self.empty.values() for path in folder.iterdir()] == []


@pytest.fixture
def user():
    with tempfile.TemporaryDirectory() as root:
        yield User(Path(root))


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def passing(precisions, in_every_way=("sft", "dpo", "grpo")):
    names = ["torch", "out of memory", "device-side assert", "slots, run 1", "slots, run 2"]
    for trainer in in_every_way:
        cases = [f"{trainer} {method} {each}" for method in ("lora", "qlora", "full") for each in precisions]
        names += [f"{case}, {ordeal}" for case in cases for ordeal in ("killed", "rebuilt")]
        names.append(f"{trainer} killed in a chunk")
    ways = [way for way in ("lora fp32", "qlora bf16", "full fp16") if way.split()[1] in precisions]
    for trainer in {"dpo", "grpo", "kto", "rloo", "reward", "distillation"} - set(in_every_way):
        names += [f"{trainer} {way}, {ordeal}" for way in ways for ordeal in ("killed", "rebuilt")]
        names.append(f"{trainer} killed in a chunk")
    return dict.fromkeys(names, "passed")


def test_all_checks_pass_offline_from_an_installed_wheel(user):
    wheel = user.root / "wheel"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", wheel]
    subprocess.run([*install, ROOT], check=True)
    expected = passing(["fp32", "bf16"])
    if not ALL_CASES:
        (wheel / "sitecustomize.py").write_text(ONLY_SFT_IN_EVERY_WAY)
        expected = passing(["fp32", "bf16"], in_every_way=["sft"])
    report = json.loads(user.selftest("--json", PYTHONPATH=str(wheel)))
    groups = {"ddp, a rank killed": "passed", "fsdp2, a rank killed": "skipped"}
    assert statuses(report) == expected | {"fp16": "skipped"} | groups
    assert report["passed"]
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert [timing["name"] for timing in report["timings"]] == [
        "step",
        "switch to a live run",
        "switch to a rebuilt run",
    ]
    assert all(timing["seconds"] and timing["plain_seconds"] for timing in report["timings"])


@pytest.mark.gpu
def test_all_checks_pass_on_the_gpu(user):
    report = json.loads(user.selftest("--json", "--gpus=all", CUDA_VISIBLE_DEVICES=os.environ["CUDA_VISIBLE_DEVICES"]))
    assert statuses(report).items() >= passing(["fp32", "fp16"]).items()
    assert all(check["device"].startswith("GPU") for check in report["checks"])
    assert report["driver"] and report["gpus"]


def test_a_failed_check_makes_the_status_1_and_the_others_still_run(user):
    report = json.loads(user.selftest("--json", "--workers=1", status=1, site_code=FEW_CASES + SABOTAGE))
    failed = {check["name"]: check["detail"] for check in report["checks"] if check["status"] == "failed"}
    assert failed.keys() == {"dpo lora fp32, killed", "grpo lora fp32"}
    assert "the logs differ at step 1: learning_rate" in failed["dpo lora fp32, killed"]
    assert "the weights differ" in failed["dpo lora fp32, killed"]
    assert failed["grpo lora fp32"] == "plain TRL itself fails: its process crashed or hung"
    later = ["sft lora fp32, killed", "out of memory", "device-side assert", "dpo lora fp32, rebuilt"]
    assert [statuses(report)[name] for name in later] == ["passed"] * 4
    assert statuses(report)["ddp, a rank killed"] == "skipped"
    assert not report["passed"]


def test_ctrl_c_leaves_nothing_behind(user):
    selftest = user.shell(FEW_CASES).spawn("selftest", cwd=user.root)
    try:
        (record,) = wait_until(lambda: found(user.empty["TMPDIR"], "*/homes/*/fleet.json"), seconds=600)
        daemon = psutil.Process(json.loads(record.read_text())["pid"])
        outside = [Path(daemon.environ()["TUNEFLEET_SHM_DIR"]), socket_folder(record.parent)]
        assert all(any(folder.iterdir()) for folder in outside)
        assert daemon in user.processes()
    finally:
        selftest.send_signal(signal.SIGINT)
        _, complaints = selftest.communicate(timeout=120)
    assert (selftest.returncode, "Traceback" in complaints) == (130, False)
    assert [folder for folder in outside if folder.exists()] == []
    user.assert_nothing_left()


def test_a_broken_driver_is_a_failed_check_in_a_whole_report(user, gpu_machine):
    machine = gpu_machine(init=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    said = " ".join(user.selftest(status=1, CUDA_VISIBLE_DEVICES=None, **machine).split())
    assert said.startswith("Versions tunefleet")
    assert "failed GPUs driver The GPUs cannot be used: NVIDIA's loaded driver and its library differ" in said
    assert "0 passed, 1 failed, 0 skipped" in said


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in's GPUs must not be real ones")
def test_gpus_that_cannot_be_used_fail_and_the_cpu_is_not_tested_instead(user, gpu_machine):
    machine = gpu_machine([Card("GPU-lost", handle_error=pynvml.NVML_ERROR_GPU_IS_LOST), *CARDS[1:3]])
    said = user.selftest("--json", status=1, CUDA_VISIBLE_DEVICES=None, site_code=NO_PYTHON_HEADER, **machine)
    report = json.loads(said)
    assert (report["driver"], report["devices"]) == ("580.65.06", ["GPU 2 (Stand-in, 80GB)"])
    assert [(check["device"], check["name"], check["status"]) for check in report["checks"]] == [
        ("GPUs", "driver", "failed"),
        ("GPUs", "compiler", "failed"),
        ("GPU 2", "torch", "failed"),
        ("GPU 2", "training", "skipped"),
    ]
    assert CARDS[2].uuid not in said


def test_a_gpu_that_is_not_there_is_bad_input(user):
    assert user.selftest("--gpus=3", status=2) == ""


def test_no_assert_is_provoked_on_a_gpu_that_is_shared_through_mps(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    (tmp_path / "control").touch()
    (check,) = Checks("GPU 0", SimpleNamespace(devices=[Device("0", "GPU 0", 1)]), None).device_assert()
    assert (check.status, "Multi-Process Service" in check.detail) == ("skipped", True)


@pytest.mark.parametrize(("pins", "reason"), [(["0"], "needs 2 devices"), (["MIG-a", "MIG-b"], "MIG instances")])
def test_groups_are_skipped_with_the_reason_where_the_devices_cannot_form_one(pins, reason):
    checks = Checks("GPU", SimpleNamespace(devices=[Device(pin, "GPU", 1) for pin in pins]), None).groups()
    assert [(check.status, reason in check.detail) for check in checks] == [("skipped", True)] * 2


def test_a_group_or_a_slot_that_was_not_used_fails_the_check():
    run = SimpleNamespace(chunks=[SimpleNamespace(worker="a", group=group) for group in (["a", "b"], [])])
    with pytest.raises(CheckFailed, match="not every chunk was trained by 2 workers"):
        verdicts.require_groups(run, 2)
    with pytest.raises(CheckFailed, match="on 1 of the device's 2 slots"):
        verdicts.require_all_slots(TrainedSweep([run], {}, []), 2)


def test_a_wait_ends_once_there_is_no_progress(monkeypatch):
    monkeypatch.setattr(failures, "LIMIT_SECONDS", 0)
    assert not failures.wait_until(lambda: False)


def test_weights_are_compared_to_the_bit(tmp_path):
    for name, value in (("plain", 0.0), ("same", 0.0), ("other", -0.0)):
        (tmp_path / name).mkdir()
        save_file({"weight": torch.tensor([value], dtype=torch.bfloat16)}, tmp_path / name / "model.safetensors")
    assert comparison.weight_difference(tmp_path / "same", tmp_path / "plain") is None
    assert "differ in 1 of 1 tensors" in comparison.weight_difference(tmp_path / "other", tmp_path / "plain")
    assert comparison.weight_difference(tmp_path / "absent", tmp_path / "absent") is not None


def run_with_chunks_at(run_id, *times):
    chunks = [SimpleNamespace(first_step_at=time, last_step_at=time + 0.5) for time in times]
    return SimpleNamespace(id=run_id, chunks=chunks, retries=1, error=None)


@pytest.mark.parametrize(
    ("builds", "other_times", "message"),
    [(1, [1, 3], "never rebuilt"), (3, [1, 3], "never went on as a parked loop"), (2, [1, 5], "never went on")],
)
def test_a_switch_or_a_rebuild_that_did_not_happen_fails_the_check(builds, other_times, message):
    runs = [run_with_chunks_at(1, 0, 2, 4), run_with_chunks_at(2, *other_times)]
    sweep = TrainedSweep(runs, {1: "***** Running training *****\n" * builds}, [])
    with pytest.raises(CheckFailed, match=message):
        verdicts.require_live_switches(runs[0], sweep)


def test_a_fault_that_was_missed_or_misjudged_fails_the_check():
    run = run_with_chunks_at(1, 0, 2)
    sweep = TrainedSweep([run], {1: 'selftest note: {"pid": 7, "at": 9}\n' * 2}, ["exception"])
    with pytest.raises(CheckFailed, match="did not go on in a new process"):
        verdicts.require_new_process(run, sweep)
    with pytest.raises(CheckFailed, match="not under way"):
        verdicts.require_under_way(run, moment=9)
    with pytest.raises(CheckFailed, match=r"as \['exception'\], and not as \['memory'\]"):
        verdicts.require_causes(sweep, ["memory"])
