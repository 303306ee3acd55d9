"""What users install."""

import json
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from support import ROOT
from support.engine import output_of
from support.fleets import write_spec
from support.installs import Environment, build

LIGHT = ["client/tunefleet", "common/tunefleet_common"]
WHOLE = [*LIGHT, "controller/tunefleet_controller", "dashboard/tunefleet_dashboard", "gpuworker/tunefleet_gpuworker"]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("builder"))


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_light_client_has_the_whole_packages_name_version_bounds_and_licence():
    whole, light = (tomllib.loads((ROOT / each / "pyproject.toml").read_text()) for each in (".", "client"))
    assert light["build-system"] == whole["build-system"]
    for key in ("name", "version", "license", "requires-python", "scripts"):
        assert light["project"][key] == whole["project"][key]
    assert {*light["project"]["dependencies"], *light["project"]["optional-dependencies"]["parquet"]} < set(
        whole["project"]["dependencies"]
    )
    assert (ROOT / "client/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize(("project", "packages"), [("client", LIGHT), (".", WHOLE)], ids=["light", "whole"])
def test_a_wheel_holds_its_packages_and_the_source_archive_alone_gives_the_same(builder, project, packages, tmp_path):
    files = contents(build(builder, ROOT / project, "wheel", tmp_path / "direct"))
    sources = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *packages, cwd=ROOT)
    expected = {name.partition("/")[2] for name in sources.splitlines() if (ROOT / name).exists()}
    assert {name for name in files if ".dist-info/" not in name} == expected
    assert any(name.endswith("/licenses/LICENSE") for name in files)

    with tarfile.open(build(builder, ROOT / project, "sdist", tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert contents(build(builder, unpacked, "wheel", tmp_path / "rebuilt")) == files


def test_git_holds_no_symbolic_link_which_a_checkout_on_windows_would_break():
    entries = output_of("git", "ls-files", "--stage", cwd=ROOT).splitlines()
    assert entries
    assert [entry for entry in entries if entry.startswith("120000")] == []


@pytest.mark.install  # In `make test`, the selftest runs from an installed wheel.
def test_the_wheel_runs_a_sweep_outside_the_checkout(new_fleet, spec, tmp_path):
    target = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*install, ROOT], check=True)
    assert (target / "tunefleet_dashboard/static/page.html").exists()
    fleet = new_fleet(PYTHONPATH=str(target))
    spec["lora"] = spec["lora"] | {"target_modules": {"choice": [["q_proj"], ["absent"]]}}
    result = fleet.cli("run", write_spec(tmp_path, spec), "--workers", 1, "--json", cwd=tmp_path, expect=1)
    assert [run["state"] for run in json.loads(result.stdout)["runs"]] == ["completed", "failed"]
    # The failed run's traceback shows which copy of the code trained.
    assert f"{target}/tunefleet_gpuworker/" in fleet.cli("logs", spec["name"], 2).stdout
