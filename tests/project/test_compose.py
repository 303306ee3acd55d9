"""The compose files without an engine: as compose reads them, and as local processes. tests/docker/ runs them."""

import os
import pty
import re
import shutil
import subprocess
import tempfile
from contextlib import suppress

import httpx2
import pytest

from support import compose
from support.fleets import wait_until, write_spec
from support.gates import gated, wait_at
from support.plain import assert_same

ROOT = compose.DEPLOY.parent


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_accepts_the_files_and_they_keep_their_promises(files):
    services = compose.configuration(*files)["services"]
    assert set(services) == {"redis", "controller", "worker", "mlflow", "flower"}
    for service in services.values():
        assert (service["restart"], "healthcheck" in service) == ("unless-stopped", True)
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert not re.search("PASSWORD|TOKEN", str(service.get("environment")))
    build, worker = services["controller"]["build"], services["worker"]
    assert (build["context"], (ROOT / build["dockerfile"]).is_file()) == (str(ROOT), True)
    assert ("capabilities': ['gpu']" in str(worker), "all" in worker["command"]) == (len(files) == 2,) * 2


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"], ["compose.worker.yaml"]])
def test_slots_reach_the_workers_command(files):
    settings = {"REDIS_PASSWORD": "x", "REDIS_ADDRESS": "127.0.0.1", "TUNEFLEET_STORE": "s3://bucket"}
    for given, slots in (({}, "1"), ({"SLOTS": "3"}, "3")):
        worker = compose.configuration(*files, **settings, **given)["services"]["worker"]
        assert worker["command"][-2:] == ["--slots", slots]


def test_the_build_sees_only_what_it_needs_and_the_image_does_not_run_as_root():
    lines = [line.split() for line in (compose.DEPLOY / "Dockerfile").read_text().splitlines() if line]
    context = set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    copied = {name for line in lines if line[0] == "COPY" for name in line[1:-1]}
    assert context == copied | {path.parts[-3] for path in ROOT.glob("*/tunefleet*/__init__.py")} | {
        "README.md",
        "LICENSE",
    }
    assert all((ROOT / name).exists() for name in context)
    assert ["USER", "tunefleet"] in lines


def test_one_service_builds_the_image_that_all_use_and_a_further_host_builds_the_same():
    settings = {"REDIS_PASSWORD": "x", "REDIS_ADDRESS": "127.0.0.1", "TUNEFLEET_STORE": "s3://bucket"}
    settings |= {"TORCH_BACKEND": "cu126", "TORCH_VERSION": "2.12.0", "CA_BUNDLE": "/ca.crt", "PIP_CONF": "/pip.conf"}
    builds = []
    for file in ("compose.yaml", "compose.worker.yaml"):
        project = compose.configuration(file, **settings)
        ours = [service for name, service in project["services"].items() if name != "redis"]
        assert {(service["image"], service["pull_policy"]) for service in ours} == {("tunefleet", "never")}
        assert {secret["file"] for secret in project["secrets"].values()} == {"/ca.crt", "/pip.conf"}
        builds += [service["build"] for service in ours if "build" in service]
    first_host, further_host = builds
    assert first_host == further_host
    assert first_host["args"] == {"BASE_IMAGE": "python:3.11-slim", "TORCH_BACKEND": "cu126", "TORCH_VERSION": "2.12.0"}


def make_with_stand_ins(folder, target, nvidia_status):
    """Returns how make ended, and the arguments of its first call of docker."""
    scripts = {"docker": f'echo "$@" >>{folder}/calls; echo Started'}
    if nvidia_status is not None:
        scripts["nvidia-smi"] = f"exit {nvidia_status}"
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    for name in ("make", "grep", "timeout", "echo"):
        (folder / name).symlink_to(shutil.which(name))
    (folder / "calls").touch()
    ended = subprocess.run(
        ["make", target], cwd=ROOT, env={"PATH": str(folder)}, capture_output=True, text=True, check=False
    )
    return ended, (folder / "calls").read_text().partition("\n")[0]


@pytest.mark.parametrize(("nvidia_status", "files"), [(0, 2), (None, 1)])
def test_make_up_adds_the_gpus_where_there_are_any(tmp_path, nvidia_status, files):
    ended, call = make_with_stand_ins(tmp_path, "up", nvidia_status)
    assert (ended.returncode, call.count(" -f deploy/compose")) == (0, files)


def test_make_up_starts_no_cpu_fleet_when_the_driver_is_broken(tmp_path):
    ended, call = make_with_stand_ins(tmp_path, "up", nvidia_status=9)
    assert (ended.returncode, call, "nvidia-smi failed" in ended.stderr) == (2, "", True)


def test_make_down_works_when_the_driver_is_broken(tmp_path):
    ended, call = make_with_stand_ins(tmp_path, "down", nvidia_status=9)
    assert (ended.returncode, call) == (0, "compose -f deploy/compose.yaml down")


def on_a_terminal(client, *arguments):
    ours, theirs = pty.openpty()
    process = client.spawn(*arguments, stderr=theirs, env=client.env | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while block := terminal.read(65536):
            screen += block
    assert process.wait() == 0, screen
    return screen.decode()


def test_each_services_own_command_serves_a_client_that_shares_no_folder(spec, expected, fields, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path must stay under 108 bytes.
        variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline"}
        project = compose.Project(compose.configuration("compose.yaml"), short, **variables)
        project.services["worker"]["command"] += ["--workers", "1"]
        shutil.copytree(fields, project.volume("home") / "cache" / "fields")
        try:
            project.up()
            token = project.execute("controller", ["cat", "/data/home/token"], stdout=subprocess.PIPE, text=True)
            client = compose.laptop(tmp_path, project.ports["controller"], token.communicate()[0])
            (tmp_path / "mine.py").write_text("def same(row): return {}")
            data = spec["data"] | {"format": "mine.py:same"}
            path = write_spec(tmp_path, spec | {"name": "remote", "data": data, "trackers": ["tensorboard", "wandb"]})
            screen = on_a_terminal(client, "run", path)
            assert ("Uploading" in screen, "tunefleet export remote --to DIR" in screen) == (True, True)
            assert "Downloading" in on_a_terminal(client, "export", "remote", "--to", tmp_path / "best")
            assert_same(tmp_path / "best", client.sweep("remote")["runs"][0]["history"], expected(spec))
            assert not client.home.exists()
            for name in project.services:
                project.wait_for_health(name)
            assert "No GPU is visible" in project.log("worker")
            flower = f"http://127.0.0.1:{project.ports['flower']}/api/tasks"
            assert (
                "remote"
                in httpx2.get(
                    flower, auth=("tunefleet", client.env["TUNEFLEET_TOKEN"]), trust_env=False, timeout=60
                ).text
            )
            for files in ("tensorboard/*/*/events.*", "wandb/offline-run-*/*.wandb"):
                wait_until(lambda files=files: list(project.volume("home").glob(files)))

            sweep = client.submit(gated(spec, gate := tmp_path / "gate", step=3) | {"chunks": 1})
            wait_at(gate)
            project.processes["worker"].terminate()
            ask = compose.ASK_IF_STOPPING
            wait_until(lambda: b"1" in project.execute("redis", ask, stdout=subprocess.PIPE).communicate()[0])
            gate.unlink()
            assert project.processes["worker"].wait(120) == 0
            wait_until(lambda: (sweep.runs[1].state, sweep.runs[1].step) == ("waiting", 3))
        finally:
            project.down()
        assert len(list(project.volume("store").glob("sweeps/*/runs/1/checkpoints/*-step3.*"))) == 1
        assert list(project.volume("shm").iterdir()) == []
